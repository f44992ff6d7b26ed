"""Convolutions and their transposes: products with an unfolded view, or a loop for each channel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import mxnet as mx

from .. import kernels
from .._mx import arrays
from ..core import Matrix
from ..core.sources import Outer, Source, Whole
from ..weight.storage import Slice
from . import device
from .stages import Backward, Operands, Stage
from .window import TABLE, Shape, Unfolding, Window, pixel_table, planes, unfolding


def convolution(
    shape: Shape,
    weight: Slice,
    bias: Slice | None,
    window: Window,
    space: Shape,
    transposed: bool,
    relu: bool = False,
) -> Stage:
    """Like `nd.Convolution` or `nd.Deconvolution`, with channels first. `space` is the output's."""
    rows, cols, taps = weight.matrix.rows, weight.matrix.cols, math.prod(window.kernel)
    out = shape[0], window.groups * cols // taps if transposed else rows, *space
    plan = unfolding(window, *((out, shape[2:]) if transposed else (shape, space)))
    is_depthwise = rows == window.groups > 1 and cols == taps and math.prod(space) * taps <= TABLE
    is_direct = is_depthwise and not transposed and all(map(arrays.is_host, weight.contexts))
    kind = _Depthwise if is_direct else _Transposed if transposed else _Plain
    batch_last = plan.batch_last and not is_direct

    def forward(given: Operands) -> Backward:
        ctx, (w, *shifts), _, x, y = given
        layer, gate = kind(ctx, window, plan), y if relu else None
        layer.forward(w, x, kernels.vector(shifts[0]) if shifts else None, relu, y)

        def backward(
            matrices: Sequence[Matrix], dy: np.ndarray, dx: np.ndarray | None, _: object
        ) -> list[Source]:
            dy = dy if gate is None else kernels.passed(dy, gate)
            sources = [layer.backward(matrices[0], dy, dx)]
            if bias is not None:
                sources.append(Whole(np.einsum("ncp->c", dy.reshape(planes(out, batch_last)))))
            return sources

        return backward

    weights = [weight] if bias is None else [weight, bias]
    return Stage(out, forward, weights, batch_last=batch_last)


class _Plain:
    """One call, with what it keeps from forward for backward."""

    def __init__(self, ctx: mx.Context, window: Window, plan: Unfolding) -> None:
        self._ctx, self._window, self._plan = ctx, window, plan

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        self._x = self._plan.unfolded(self._plan.stage(x))
        self._gather(w, self._x, y, bias, relu)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        heads = self._plan.by_channel(dy)
        if dx is not None:
            self._spread(w, heads, dx)
        return Outer(heads, self._x, self._window.groups, borrowed=not self._plan.batch_last)

    def _gather(
        self,
        w: Matrix,
        image: np.ndarray,
        grid: np.ndarray,
        bias: np.ndarray | None = None,
        relu: bool = False,
    ) -> None:
        out, groups = self._plan.by_channel(grid), self._window.groups
        device.matmul(self._ctx, w, image, out, groups, bias=bias, relu=relu)

    def _spread(self, w: Matrix, grid: np.ndarray, image: np.ndarray) -> None:
        plan, groups = self._plan, self._window.groups
        room = np.empty(plan.staged, np.float32) if plan.is_padded else image
        if not plan.is_covered:
            room[...] = 0
        device.matmul(self._ctx, w, grid, plan.unfolded(room), groups, True, taps=plan.taps)
        if plan.is_padded:
            image[...] = room[plan.inside]


class _Transposed(_Plain):
    """Each of the two is the other's input gradient."""

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        self._x = self._plan.by_channel(x)
        self._spread(w, self._x, y)
        if bias is not None:
            self._plan.by_channel(y).T[...] += bias
        if relu:
            np.maximum(y, 0, out=y)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        staged = self._plan.stage(dy)
        heads = self._plan.unfolded(dy.copy() if staged is dy else staged)
        if dx is not None:
            self._gather(w, heads, dx)
        return Outer(self._x, heads, self._window.groups)


class _Depthwise(_Plain):
    """A few taps for each channel are too little work to repay unfolding."""

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        self._x, self._table = _flat(x), pixel_table(self._window, x.shape[2:], y.shape[2:])
        filters = kernels.rows(w, slice(0, w.rows))
        kernels.depthwise(filters, self._table, self._x, _flat(y), bias, relu)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        filters, dx = kernels.rows(w, slice(0, w.rows)), None if dx is None else _flat(dx)
        return Whole(kernels.depthwise_backward(filters, self._table, self._x, _flat(dy), dx))


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(planes(images.shape))
