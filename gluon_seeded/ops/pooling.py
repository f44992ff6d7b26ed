"""Max pooling. Stock pooling is several times slower outside MKLDNN's own layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mxnet import autograd, nd

from .. import kernels
from .._mx import arrays, graph
from .window import TABLE, Shape, Window, pixel_table

_WORTHWHILE = 1 << 16  # fewer values do not repay a node of ours


def max_pool(x: nd.NDArray, kernel: Shape, stride: Shape, pad: Shape) -> nd.NDArray | None:
    """Like `nd.Pooling`, with channels first. None leaves this input to that operator."""
    window = Window(kernel, stride, pad, (1,) * len(kernel), 1, False)
    shape, taps = x.shape, math.prod(kernel)
    grid = window.grid_of(shape[2:])
    is_ours = (
        len(shape) == 2 + len(window.kernel) and x.dtype is np.float32 and arrays.is_host(x.ctx)
    )
    fits = min(grid, default=0) > 0 and taps < 256 and taps * math.prod(grid) <= TABLE
    fits &= all(p < k for p, k in zip(pad, kernel))
    if not (is_ours and fits) or math.prod(shape) < _WORTHWHILE:
        return None
    table, planes = pixel_table(window, shape[2:], grid), math.prod(shape[:2])
    result, y = arrays.allocate((*shape[:2], *grid), x.ctx)
    winners = kernels.max_pool(
        table, arrays.floats(x, shape).reshape(planes, -1), y.reshape(planes, -1)
    )

    def backward(heads: Sequence[np.ndarray], gradients: graph.Gradients) -> None:
        if gradients[0] is not None:
            kernels.unpool(
                table, winners, heads[0].reshape(planes, -1), gradients[0].reshape(planes, -1)
            )

    if autograd.is_recording():
        graph.record([x], [result], backward, [y.shape, shape])
    return result
