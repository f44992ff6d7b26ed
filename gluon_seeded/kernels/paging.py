"""A weight whose base is `Paged`, as a series of small weights whose bases are in memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np

from .block import FLOAT32, Block
from .interface import TILE, Paged, Weight, spans

PAGE = 8 * TILE
"""The most values that are read at once, unless a row has more."""
Value = TypeVar("Value")
_remembered: dict[int, dict[Any, Any]] = {}


class Part(NamedTuple):
    """A `Weight`, for the kernels alone."""

    base: Any
    rows: int
    cols: int
    positions: np.ndarray | None
    delta: np.ndarray

    def entries_before(self, position: np.ndarray) -> np.ndarray:
        return position if self.positions is None else np.searchsorted(self.positions, position)


def is_paged(w: Weight) -> bool:
    return hasattr(w.base, "block")


def part(w: Any, rows: slice) -> Any:
    """These rows."""
    start, stop = rows.start * w.cols, rows.stop * w.cols
    entries, positions = slice(*w.entries_before(np.array([start, stop]))), w.positions
    if positions is not None:
        positions = positions[entries] - positions.dtype.type(start)
    base = w.base.block(start, stop - start)
    return Part(base, rows.stop - rows.start, w.cols, positions, w.delta[entries])


def pages(w: Any, rows: slice) -> Iterator[tuple[slice, Any]]:
    for span in spans(rows.start, rows.stop, PAGE // w.cols):
        yield span, part(w, span)


def turned(w: Weight) -> Any:
    """W.T, for a base that is stored so."""
    base: Paged = w.base  # type: ignore[assignment]
    if w.positions is None:
        return Part(base.turned, w.cols, w.rows, None, w.delta.reshape(w.rows, w.cols).T.ravel())

    def sort(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = positions % w.cols * w.rows + positions // w.cols
        order = np.argsort(places).astype(np.int32)
        return places[order].astype(positions.dtype), order

    places, order = _for(w.positions, (w.rows, w.cols), sort)
    return Part(base.turned, w.cols, w.rows, places, w.delta.take(order))


def entries(w: Weight) -> Any:
    """A column of the tracked values. Their base is read once for each set of positions."""

    def gather(positions: np.ndarray) -> Block:
        w.base.gather(positions, values := np.empty(len(positions), np.float32))
        return Block(FLOAT32, values)

    base: Paged = w.base  # type: ignore[assignment]
    under = base.block(0, len(w.delta)) if w.positions is None else _for(w.positions, base, gather)
    return Part(under, len(w.delta), 1, None, w.delta)


def _for(positions: np.ndarray, key: Any, compute: Callable[[np.ndarray], Value]) -> Value:
    """A result that is kept for as long as the array of positions lives."""
    if id(positions) not in _remembered:
        _remembered[id(positions)] = {}
        weakref.finalize(positions, _remembered.pop, id(positions))
    known = _remembered[id(positions)]
    if key not in known:
        known[key] = compute(positions)
    return known[key]
