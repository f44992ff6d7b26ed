"""Max pooling, which saves a byte for each output where the stock operator saves its input."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..tape import Call, Gradients, Op, Shape, Sources, Value
from .window import TABLE, Window, pixel_table


def max_pool(
    shape: Shape, kernel: Shape, stride: Shape, pad: Shape, ceil: bool, batch_last: bool
) -> Op | None:
    """Like `nd.Pooling`, with channels first. None leaves this shape to that operator."""
    window, taps = Window(kernel, stride, pad, (1,) * len(kernel), 1, False), math.prod(kernel)
    if len(shape) != 2 + len(kernel) or min(window.grid_of(shape[2:])) < 1:
        return None
    grid = window.grid_of(tuple(n + ceil * (s - 1) for n, s in zip(shape[2:], stride)))
    axes = zip(shape[2:], grid, kernel, stride, pad)
    sees_only_padding = any(p >= k or (places - 1) * s - p >= n for n, places, k, s, p in axes)
    if sees_only_padding or taps > 255 or taps * math.prod(grid) > TABLE:
        return None
    return _MaxPool((*shape[:2], *grid), pixel_table(window, shape[2:], grid), batch_last)


class _MaxPool(Op):
    def __init__(self, out: Shape, table: np.ndarray, batch_last: bool) -> None:
        self.shapes, self.batch_last, self._table = [out], batch_last, table
        self._planes = (out[1], -1, out[0]) if batch_last else (out[0] * out[1], -1, 1)

    def forward(self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]) -> None:
        x, y = inputs[0].array.reshape(self._planes), outputs[0].reshape(self._planes)
        call.save(winners=kernels.max_pool(self._table, x, y))

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        if (dx := gradients[0]) is not None:
            dy = heads[0].reshape(self._planes)
            kernels.unpool(self._table, call.saved.winners, dy, dx.reshape(self._planes))
        return []
