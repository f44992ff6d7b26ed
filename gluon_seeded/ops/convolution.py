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
from .window import TABLE, Shape, Unfolding, Window, pixel_table, unfolding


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
    is_depthwise = rows == window.groups > 1 and cols == taps and math.prod(space) * taps <= TABLE

    def forward(given: Operands) -> Backward:
        ctx, (w, *shifts), _, x, y = given
        kind = _Depthwise if is_depthwise and arrays.is_host(ctx) else _Plain
        layer, gate = (_Transposed if transposed else kind)(ctx, window), y if relu else None
        layer.forward(w, x, kernels.vector(shifts[0]) if shifts else None, relu, y)

        def backward(
            matrices: Sequence[Matrix], dy: np.ndarray, dx: np.ndarray | None, _: object
        ) -> list[Source]:
            dy = dy if gate is None else kernels.passed(dy, gate)
            source = layer.backward(matrices[0], dy, dx)
            return [source] if bias is None else [source, Whole(np.einsum("ncp->c", _planes(dy)))]

        return backward

    channels = window.groups * cols // taps if transposed else rows
    return Stage(
        (shape[0], channels, *space), forward, [weight] if bias is None else [weight, bias]
    )


class _Plain:
    """One call, with what it keeps from forward for backward."""

    def __init__(self, ctx: mx.Context, window: Window) -> None:
        self._ctx, self._window = ctx, window

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        plan = self._plan = unfolding(self._window, x.shape, y.shape[2:])
        self._x = plan.unfolded(plan.stage(x))
        self._gather(plan, w, self._x, y, bias, relu)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        heads = self._plan.by_channel(self._plan.turned(dy))
        if dx is not None:
            self._spread(self._plan, w, heads, dx)
        return Outer(heads, self._x, self._window.groups, borrowed=not self._plan.batch_last)

    def _gather(
        self,
        plan: Unfolding,
        w: Matrix,
        image: np.ndarray,
        grid: np.ndarray,
        bias: np.ndarray | None = None,
        relu: bool = False,
    ) -> None:
        room, groups = plan.room(grid), self._window.groups
        device.matmul(self._ctx, w, image, plan.by_channel(room), groups, bias=bias, relu=relu)
        plan.finish(room, grid)

    def _spread(self, plan: Unfolding, w: Matrix, grid: np.ndarray, image: np.ndarray) -> None:
        room = np.empty(plan.staged, np.float32) if plan.is_padded else plan.room(image)
        if not plan.is_covered:
            room[...] = 0
        groups = self._window.groups
        device.matmul(self._ctx, w, grid, plan.unfolded(room), groups, True, taps=plan.taps)
        plan.finish(room[plan.inside] if plan.is_padded else room, image)


class _Transposed(_Plain):
    """Each of the two is the other's input gradient."""

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        plan = self._plan = unfolding(self._window, y.shape, x.shape[2:])
        self._x = plan.by_channel(plan.turned(x))
        self._spread(plan, w, self._x, y)
        if bias is not None:
            _planes(y)[...] += bias[:, None]
        if relu:
            np.maximum(y, 0, out=y)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        staged = self._plan.stage(dy)
        heads = self._plan.unfolded(dy.copy() if staged is dy else staged)
        if dx is not None:
            self._gather(self._plan, w, heads, dx)
        return Outer(self._x, heads, self._window.groups)


class _Depthwise(_Plain):
    """A few taps for each channel are too little work to repay unfolding."""

    def forward(
        self, w: Matrix, x: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray
    ) -> None:
        self._x, self._table = _planes(x), pixel_table(self._window, x.shape[2:], y.shape[2:])
        filters = kernels.rows(w, slice(0, w.rows))
        kernels.depthwise(filters, self._table, self._x, _planes(y), bias, relu)

    def backward(self, w: Matrix, dy: np.ndarray, dx: np.ndarray | None) -> Source:
        filters, dx = kernels.rows(w, slice(0, w.rows)), None if dx is None else _planes(dx)
        return Whole(kernels.depthwise_backward(filters, self._table, self._x, _planes(dy), dx))


def _planes(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:2], math.prod(images.shape[2:]))
