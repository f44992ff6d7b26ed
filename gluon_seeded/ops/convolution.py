"""Convolutions and their transposes, as the fused product over an unfolded image."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

import mxnet as mx
from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from ..core import Matrix
from ..core.sources import Source, Whole
from ..weight.call import Call
from ..weight.storage import Slice
from . import device
from .dense import batch_major, feature_major
from .window import Shape, Window


def convolution(
    x: nd.NDArray,
    weight: Slice,
    bias: Slice | None,
    window: Window,
    space: Shape,
    transposed: bool,
) -> nd.NDArray:
    """Like `nd.Convolution` or `nd.Deconvolution`. `x` has channels first; `space` is the output's.

    Each of the two is the other's input gradient, so they differ only in which way they start.
    """
    call = Call(x.ctx, weight, bias)
    ctx = call.ctx
    there, back = (_spread, _gather) if transposed else (_gather, _spread)
    inputs = _batch_last(arrays.read(x))
    outputs = there(ctx, call.matrices[0], window, inputs, space)
    if bias is not None:
        outputs.reshape(len(outputs), -1)[:] += kernels.rows(
            call.matrices[1], slice(0, len(outputs))
        )
    _batch_first(outputs, call.output(len(x), len(outputs), *space))

    def backward(matrices: Sequence[Matrix], dy: np.ndarray, dxs: graph.Gradients) -> list[Source]:
        heads = _batch_last(dy)
        if dxs[0] is not None:
            _batch_first(back(ctx, matrices[0], window, heads, inputs.shape[1:-1]), dxs[0])
        source = _Unfolded(window, *((inputs, heads) if transposed else (heads, inputs)))
        if len(matrices) == 1:
            return [source]
        return [source, Whole(heads.reshape(len(heads), -1).sum(1))]

    return call.finish([x], backward)


def _gather(
    ctx: mx.Context, w: Matrix, window: Window, image: np.ndarray, grid: Shape
) -> np.ndarray:
    out = np.empty((w.rows, *grid, image.shape[-1]), np.float32)
    for band in window.bands(image, grid):
        product = device.matmul(ctx, w, window.unfold(image, grid, band), window.groups)
        out[:, band] = product.reshape(out[:, band].shape)
    return out


def _spread(
    ctx: mx.Context, w: Matrix, window: Window, grid: np.ndarray, space: Shape
) -> np.ndarray:
    channels = window.groups * w.cols // math.prod(window.kernel)
    image = np.zeros((channels, *space, grid.shape[-1]), np.float32)
    for band in window.bands(image, grid.shape[1:-1]):
        room = window.scratch(image, grid.shape[1:-1], band)
        product = device.matmul(ctx, w, _columns(grid, band), window.groups, True, room)
        window.fold(product, image, grid.shape[1:-1], band)
    return image


class _Unfolded(Source):
    """The gradient `grid @ unfold(image).T`. The image is unfolded again when it is needed."""

    def __init__(self, window: Window, grid: np.ndarray, image: np.ndarray) -> None:
        self._window, self._grid, self._image = window, grid, image

    def sample(self, w: Matrix, out: np.ndarray) -> None:
        for left, right in self._factors():
            kernels.sampled(w, left, right, out, self._window.groups)

    def add_to(self, w: Matrix, rows: np.ndarray, tile: np.ndarray) -> None:
        for left, right in self._factors():
            kernels.outer(w, left, right, int(rows[0]), tile, self._window.groups)

    def _factors(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        space = self._grid.shape[1:-1]
        for band in self._window.bands(self._image, space):
            yield _columns(self._grid, band), self._window.unfold(self._image, space, band)


def _columns(grid: np.ndarray, band: slice) -> np.ndarray:
    return np.ascontiguousarray(grid[:, band]).reshape(len(grid), -1)


def _batch_last(values: np.ndarray) -> np.ndarray:
    return feature_major(values, math.prod(values.shape[1:])).reshape(
        *values.shape[1:], len(values)
    )


def _batch_first(values: np.ndarray, out: np.ndarray) -> None:
    batch_major(values.reshape(math.prod(values.shape[:-1]), len(out)), out)
