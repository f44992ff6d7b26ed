"""Which positions are tracked when training starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import MAX_ARRAY
from ..kernels import position_dtype


def split_budget(
    total: int, shapes: Sequence[Sequence[int]], least: Sequence[int] | None = None
) -> list[int]:
    """Share `total` values between weights, in proportion to the sum of each one's axes.

    This is the Erdős-Rényi split of sparse training: small weights get the larger density. Each
    gets at least one value, or its `least`, and no more than it has.

    >>> split_budget(1000, [(300, 784), (100, 300), (10, 100)])
    [679, 251, 70]
    """
    counts = list(least or [1] * len(shapes))
    while (left := total - sum(counts)) > 0:
        room = {
            i: math.prod(s) - counts[i] for i, s in enumerate(shapes) if math.prod(s) > counts[i]
        }
        claims = sum(sum(shapes[i]) for i in room)
        shares = {i: min(room[i], left * sum(shapes[i]) // claims) for i in room}
        for i, share in (shares if any(shares.values()) else {max(room): 1}).items():
            counts[i] += share
    return counts


class Pins:
    """A NumPy index, turned into flat positions without building anything of the weight's size.

    >>> Pins(np.s_[[0, 2], 1:]).positions((3, 3))
    array([1, 2, 7, 8], dtype=uint32)
    """

    def __init__(self, index: Any) -> None:
        # One item for each axis: a slice, or coordinates. A mask also fixes its axes' extents.
        self._items: list[tuple[Any, int | None]] = []
        for item in index if isinstance(index, tuple) else (index,):
            if isinstance(item, slice) or item is Ellipsis:
                self._items.append((item, None))
            elif item is not None:
                array = np.asarray(item.asnumpy() if hasattr(item, "asnumpy") else item)
                if array.dtype == bool and array.ndim:
                    self._items += zip(array.nonzero(), array.shape)
                elif array.dtype.kind in "iu":
                    self._items.append((array.astype(np.int64), None))
                else:
                    raise TypeError(f"must be a NumPy index or a boolean mask, not {item!r}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pins) or len(self._items) != len(other._items):
            return False
        return all(np.array_equal(a, b) for (a, _), (b, _) in zip(self._items, other._items))

    def positions(self, shape: Sequence[int]) -> np.ndarray:
        """The sorted, distinct positions. An index that does not fit raises ValueError."""
        coordinates, ranges = np.zeros((), np.int64), []
        for axis, (item, mask_extent) in enumerate(self._per_axis(len(shape))):
            extent, stride = shape[axis], math.prod(shape[axis + 1 :])
            if isinstance(item, slice):
                ranges.append((range(extent)[item], stride))
                continue
            if mask_extent not in (None, extent):
                raise ValueError(f"is a mask of extent {mask_extent} on axis {axis}")
            outside = item[(item < -extent) | (item >= extent)]
            if outside.size:
                raise ValueError(f"has index {outside[0]} on axis {axis}")
            coordinates = coordinates + item % extent * stride
        count = coordinates.size * math.prod(len(steps) for steps, _ in ranges)
        if not 0 < count <= MAX_ARRAY:
            raise ValueError(f"selects {count} positions, and must select from 1 to 2^31 - 1")
        for steps, stride in ranges:
            offsets = np.arange(steps.start, steps.stop, steps.step) * stride
            coordinates = np.add.outer(coordinates, offsets)
        return np.unique(coordinates).astype(position_dtype(math.prod(shape)))

    def _per_axis(self, ndim: int) -> list[tuple[Any, int | None]]:
        items = [pair for pair in self._items if pair[0] is not Ellipsis]
        if len(items) > ndim or len(self._items) - len(items) > 1:
            raise ValueError("has too many indices")
        gap = next((i for i, pair in enumerate(self._items) if pair[0] is Ellipsis), len(items))
        return items[:gap] + [(slice(None), None)] * (ndim - len(items)) + items[gap:]
