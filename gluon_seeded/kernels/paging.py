"""A weight whose base is `Paged`, as a series of small weights whose bases are in memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np

from .block import FLOAT32, Block
from .interface import TILE, Paged, Weight, count_below, spans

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


def is_paged(w: Weight) -> bool:
    return hasattr(w.base, "block")


def part(w: Any, span: slice) -> Any:
    """These rows."""
    start, stop = span.start * w.cols, span.stop * w.cols
    entries, positions = slice(*count_below(w.positions, np.array([start, stop]))), w.positions
    if positions is not None:
        positions = positions[entries] - positions.dtype.type(start)
    base = w.base.block(start, stop - start)
    return Part(base, span.stop - span.start, w.cols, positions, w.delta[entries])


def pages(w: Any, span: slice) -> Iterator[tuple[slice, Any]]:
    for page in spans(span.start, span.stop, PAGE // w.cols):
        yield page, part(w, page)


def rows(loops: ModuleType, w: Weight, span: slice, out: np.ndarray) -> None:
    for page, piece in pages(w, span):
        loops.fill(piece, 0, out[page.start - span.start : page.stop - span.start].reshape(-1))


def take_rows(loops: ModuleType, w: Any, ids: np.ndarray, out: np.ndarray) -> None:
    """Rows that are near each other are read together."""
    order, gap = np.argsort(ids), np.inf if w.base.turned else max(1, TILE // 16 // w.cols)
    is_far = (np.diff(ids[order]) > gap) | (np.diff(ids[order] * w.cols // PAGE) > 0)
    for run in np.split(order, np.flatnonzero(is_far) + 1) if len(ids) else []:
        first, last = int(ids[run[0]]), int(ids[run[-1]])
        rows(
            loops,
            w,
            slice(first, last + 1),
            near := np.empty((last + 1 - first, w.cols), np.float32),
        )
        out[run] = near[ids[run] - first]


def matmul(
    loops: ModuleType,
    w: Any,
    x: np.ndarray,
    out: np.ndarray,
    groups: int,
    transposed: bool,
    bias: np.ndarray | None,
    relu: bool,
    taps: int,
) -> None:
    if w.base.turned:
        w, transposed = turned(w), not transposed
    if groups > 1 or w.rows * w.cols <= PAGE:
        loops.matmul(part(w, slice(0, w.rows)), x, out, groups, transposed, bias, relu, taps)
        return
    spare = np.empty_like(out) if transposed and not taps else out
    for page, piece in pages(w, slice(0, w.rows)):
        if not transposed:
            shift = None if bias is None else bias[page]
            loops.matmul(piece, x, out[page], 1, False, shift, relu, 0)
        elif taps or not page.start:
            loops.matmul(piece, x[page], out, 1, True, bias, False, taps)
        else:
            loops.matmul(piece, x[page], spare, 1, True, None, False, 0)
            out += spare
    if transposed and relu:
        np.maximum(out, 0, out=out)


def bare(w: Weight) -> Any:
    """Any weight as a gradient's kernel takes it, which does not read the base."""
    return Part((0, 0, 0), w.rows, w.cols, w.positions, w.delta) if is_paged(w) else w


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
    """Any weight as the optimizer's kernels take it. Its base is read once for each selection."""
    if not is_paged(w):
        return w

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
