from __future__ import annotations

from typing import Any

import numpy as np

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, deconvolution, layers, pooling
from ..weight import SeededWeight
from .layer import SeededLayer, on_weights


class _Convolution(SeededLayer):
    @on_weights(inputs=1)
    def hybrid_forward(
        self, F: Any, x: nd.NDArray, weight: SeededWeight, bias: SeededWeight | None = None
    ) -> nd.NDArray:
        self._check_input(x)
        filters, layout, groups, sizes, extra = layers.convolution(self)
        window, transposed = ops.Window(*sizes, groups, layout.endswith("C")), extra is not None
        kernel = window.kernel
        ndim = x.ndim
        if ndim != len(layout):
            raise ValueError(f"{self.name}: the layout is {layout}, but the input is {x.shape}")
        image = x.as_nd_ndarray()
        if window.channels_last:
            image = image.transpose((0, ndim - 1, *range(1, ndim - 1)))

        channels, space = (shape := image.shape)[1], shape[2:]
        if channels % groups or filters % groups:
            raise ValueError(
                f"{self.name}: {groups} groups do not divide the {channels} channels of an input "
                f"of shape {x.shape} and the layer's {filters}"
            )
        space = window.grid_of(space) if extra is None else window.image_of(space, extra)
        if min(space) < 1:
            raise ValueError(f"{self.name}: an input of shape {x.shape} is too small for {kernel}")
        rows, inner = (channels, filters) if transposed else (filters, channels)
        columns = (*kernel, inner // groups) if window.channels_last else (inner // groups, *kernel)
        self._fit(weight, (rows, *columns), x)
        if bias is not None and not bias.is_ready:
            bias.complete_shape((filters,))

        relu = layers.is_unwatched_relu(self.act)
        shift = bias and bias.slice
        y = ops.convolution(image, weight.slice, shift, window, space, transposed, relu)
        if window.channels_last:
            y = y.transpose((0, *range(2, ndim), 1))
        return arrays.flavoured(y) if relu else self._activate(y)


class Conv1D(_Convolution, gluon.nn.Conv1D):
    """`gluon.nn.Conv1D` with a seeded weight."""


class Conv2D(_Convolution, gluon.nn.Conv2D):
    """`gluon.nn.Conv2D` with a seeded weight."""


class Conv3D(_Convolution, gluon.nn.Conv3D):
    """`gluon.nn.Conv3D` with a seeded weight."""


class Conv1DTranspose(_Convolution, gluon.nn.Conv1DTranspose):
    """`gluon.nn.Conv1DTranspose` with a seeded weight."""


class Conv2DTranspose(_Convolution, gluon.nn.Conv2DTranspose):
    """`gluon.nn.Conv2DTranspose` with a seeded weight."""


class Conv3DTranspose(_Convolution, gluon.nn.Conv3DTranspose):
    """`gluon.nn.Conv3DTranspose` with a seeded weight."""


def _deconvolution(data: nd.NDArray, weight: SeededWeight, **options: Any) -> nd.NDArray:
    """`nd.Deconvolution`, for a user's own Block."""
    x, kernel = data.as_nd_ndarray(), weight.shape[2:]
    stride, pad, dilate, extra = (
        tuple(np.broadcast_to(options.get(name) or default, len(kernel)).tolist())
        for name, default in (("stride", 1), ("pad", 0), ("dilate", 1), ("adj", 0))
    )
    if x.ndim != len(weight.shape) or x.shape[1] != weight.shape[0]:
        raise ValueError(f"{weight.name} has shape {weight.shape}, and its input {x.shape}")
    window = ops.Window(kernel, stride, pad, dilate, options.get("num_group") or 1, False)
    space = window.image_of(x.shape[2:], extra)
    if any(target := options.get("target_shape") or ()):
        whole = window._replace(pad=(0,) * len(kernel)).image_of(x.shape[2:], (0,) * len(kernel))
        window = window._replace(pad=tuple((n - t + 1) // 2 for n, t in zip(whole, target)))
        space = tuple(target)
    y = ops.convolution(x, weight.slice, None, window, space, transposed=True)
    if options.get("bias") is not None and options.get("no_bias") is not True:
        y = nd.broadcast_add(y, options["bias"].as_nd_ndarray().reshape(1, -1, *[1] * len(kernel)))
    return arrays.flavoured(y)


deconvolution.redirect(_deconvolution)
pooling.redirect(ops.max_pool)
