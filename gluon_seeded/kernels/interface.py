"""What the kernels ask of their arguments, and the sizes that they work in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

TILE = 1 << 17
"""How many values of a weight, or of its dense gradient, exist at once."""
NORM_ROWS = 32
"""Layer normalization sums its slopes by blocks of so many rows, whatever the count of threads."""


class Adam(NamedTuple):
    """The numbers of one update, as `nd.adam_update` takes them. No clipping is an infinite one."""

    lr: float
    wd: float
    rescale_grad: float
    clip_gradient: float
    beta1: float
    beta2: float
    epsilon: float


class Base(Protocol):
    """The values under a weight's deltas. Its twin is an entry of the table in c/bases.h."""

    @property
    def level(self) -> float | None:
        """The value at every position, if they are all the same."""

    def fill(self, start: int, out: np.ndarray) -> None:
        """Write the values at consecutive flat positions, from `start`, to the vector `out`."""

    def gather(self, positions: np.ndarray, out: np.ndarray) -> None:
        """Write the values at a vector of flat positions to `out`."""


class Paged(Base, Protocol):
    """A base that is slow to reach, so that the kernels are given it a block at a time."""

    @property
    def turned(self) -> Paged | None:
        """The base of the weight's transpose, if that is the one whose rows are consecutive."""

    def block(self, start: int, count: int) -> Base:
        """So many values from a flat position on, in memory."""


class Weight(Protocol):
    """What the kernels read of a `core.Matrix`."""

    @property
    def base(self) -> Base: ...
    @property
    def rows(self) -> int: ...
    @property
    def cols(self) -> int: ...
    @property
    def positions(self) -> np.ndarray | None: ...
    @property
    def delta(self) -> np.ndarray: ...
    def entries_in_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


def position_dtype(size: int) -> type:
    """The narrowest type that the kernels take for positions in a weight of this size."""
    return np.uint32 if size <= 2**32 else np.int64


def count_below(positions: np.ndarray | None, limits: np.ndarray) -> np.ndarray:
    """How many of a `Weight`'s positions lie below each limit."""
    limits = np.asarray(limits, np.int64)
    if positions is None:
        return limits
    # Searching for another dtype would convert the whole array; the end may not fit in it.
    last = (np.maximum(limits, 1) - 1).astype(positions.dtype)
    return positions.searchsorted(last, "right") * (limits > 0)


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    """Cut start..stop into slices of `step`, or of one if that is less."""
    step = max(1, step)
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))
