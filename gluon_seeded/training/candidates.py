"""What the steps since the last selection have shown of untracked positions, and its reader."""

from __future__ import annotations

from typing import Any, Callable, Union

import numpy as np

from ..core import Matrix
from ..core.columns import PART, Column
from ..core.gaps import Gaps
from ..core.sources import Rows
from ..kernels import spans
from .nominees import Nominated
from .seen_rows import SeenRows

Candidates = Union[Nominated, SeenRows]
_SHAPE = "its gradients of untracked positions have the wrong shape"
_RANGE = "its untracked positions are out of range, or out of order"


def restored(
    w: Matrix, item: dict[str, Any], get: Callable[[Any], np.ndarray]
) -> Candidates | None:
    """Check what `describe` put in a weight's item of a file. Anything else raises ValueError."""
    if "nominees" in item:
        saved = item["nominees"]
        gaps, far, sums, squares = (get(saved[key]) for key in ("gaps", "far", "sums", "squares"))
        return _nominated(w, Gaps(gaps.copy(), far.copy()), sums, squares, saved["steps"])
    if "evidence" not in item:
        return None
    numbers, *values = map(get, item["evidence"])
    if numbers.dtype != np.int64 or numbers.ndim != 1 or len(values) not in (1, 3):
        raise ValueError(_SHAPE)
    if len(values) == 1:
        return _seen_rows(w, numbers, values[0])
    if not (numbers[1:] > numbers[:-1]).all():  # nominees, before format 4
        raise ValueError(_RANGE)
    return _nominated(w, Gaps.of(numbers), values[0], values[1], int(values[2][0]))


def _nominated(
    w: Matrix, positions: Gaps, sums: np.ndarray, squares: np.ndarray, steps: object
) -> Nominated:
    if not positions.is_sound(w.size):
        raise ValueError(_RANGE)
    formats = (np.float32, np.float32), (np.int8, np.uint16)
    if (sums.dtype, squares.dtype) not in formats or {sums.shape, squares.shape} != {
        (positions.size,)
    }:
        raise ValueError(_SHAPE)
    if type(steps) is not int or steps < 0:
        raise ValueError("its nominees' count of steps is invalid")
    first, second = (Column.of(values) for values in (sums, squares))
    return Nominated(
        positions, first.converted(first.format), second.converted(second.format), steps
    )


def _seen_rows(w: Matrix, rows: np.ndarray, sums: np.ndarray) -> SeenRows:
    if sums.dtype not in (np.float32, np.uint16) or sums.shape != (len(rows), w.cols):
        raise ValueError(_SHAPE)
    if not ((rows >= 0) & (rows < w.rows)).all():
        raise ValueError(_RANGE)
    seen = SeenRows(w.cols, Column.of(sums).format)
    for span in spans(0, len(rows), PART // w.cols):
        # Before format 4, a row was listed once for each step.
        part = Rows(rows[span], Column.of(sums[span].reshape(-1)).read().reshape(-1, w.cols))
        seen.merge(part.rows, part.sums, 0, len(rows))
    return seen
