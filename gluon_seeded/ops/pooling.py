"""Max pooling. Stock pooling is several times slower outside MKLDNN's own layout."""

from __future__ import annotations

import math

import numpy as np

from .. import kernels
from ..core.sources import Source
from .stages import Backward, Operands, Stage
from .window import TABLE, Shape, Window, pixel_table


def max_pool(
    shape: Shape, kernel: Shape, stride: Shape, pad: Shape, batch_last: bool
) -> Stage | None:
    """Like `nd.Pooling`, with channels first. None leaves this shape to that operator."""
    window, taps = Window(kernel, stride, pad, (1,) * len(kernel), 1, False), math.prod(kernel)
    grid = window.grid_of(shape[2:])
    fits = (
        len(shape) == 2 + len(kernel) and min(grid) > 0 and all(p < k for p, k in zip(pad, kernel))
    )
    if not fits or taps > 255 or taps * math.prod(grid) > TABLE:
        return None
    table = pixel_table(window, shape[2:], grid)
    flat = (shape[1], -1, shape[0]) if batch_last else (shape[0] * shape[1], -1, 1)

    def forward(given: Operands) -> Backward:
        winners = kernels.max_pool(table, given.x.reshape(flat), given.y.reshape(flat))

        def backward(_: object, dy: np.ndarray, dx: np.ndarray | None, __: object) -> list[Source]:
            if dx is not None:
                kernels.unpool(table, winners, dy.reshape(flat), dx.reshape(flat))
            return []

        return backward

    return Stage((*shape[:2], *grid), forward, batch_last=batch_last)
