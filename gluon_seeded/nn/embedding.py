from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers, parameter
from ..core import MAX_ARRAY, Matrix, edits
from ..core.interrupts import uninterrupted
from ..core.matrix import shape_problem
from ..selection.start import Pins
from ..weight import SeededWeight
from ..weight.allowance import Allowance
from .layer import SeededLayer, on_weights, users_of


class Embedding(SeededLayer, gluon.nn.Embedding):
    """`gluon.nn.Embedding` that generates only the rows looked up, and keeps its own budget.

    >>> table = Embedding(100_000_000, 64, budget=1000)
    >>> table.initialize()
    >>> table(nd.array([99_999_999, 7], dtype="int64")).shape
    (2, 64)
    """

    @staticmethod
    def is_elastic(layer: gluon.Block) -> bool:
        return parameter.has_sparse_gradient(layer.weight)

    def adopt(self, weights: Mapping[gluon.Parameter, SeededWeight]) -> None:
        super().adopt(weights)
        self.weight.pool = "rows"

    @on_weights(inputs=1)
    def hybrid_forward(self, F: Any, x: nd.NDArray, weight: SeededWeight) -> nd.NDArray:
        self._check_input(x, floating=False)
        ids = self._exact_ids(arrays.read(x), weight.shape[0])
        return arrays.flavoured(ops.embedding(ids, weight.slice, x.ctx))

    @uninterrupted
    def resize(self, rows: int) -> None:
        """Grow the vocabulary to `rows`. The old rows keep their values, bit for bit.

        New rows start from seeded values. A budget that is a share grows with the table, and a
        count stays, and training moves some of it to the new rows. A Dense layer that is tied to
        the table grows with it, and so does its bias.
        """
        old = self.weight.shape[0]
        if isinstance(rows, bool) or not isinstance(rows, Integral) or rows < old:
            raise ValueError(
                f"{self.name} can only grow, to a whole number of rows from {old} on, not {rows!r}"
            )
        sharers = users_of(self.weight)
        weights = {
            p
            for layer in sharers
            for p in layer.params.values()
            if isinstance(p, SeededWeight) and p.shape[0] == old
        }
        parameter.refuse_if_showing(weights, "resize a table")
        grown = {weight: _with_rows(weight, int(rows)) for weight in weights}
        for weight, matrix in grown.items():
            _set_rows(weight, int(rows), matrix)
        for layer in sharers:
            layers.set_rows(layer, int(rows))

    def _exact_ids(self, ids: np.ndarray, rows: int) -> np.ndarray:
        def refuse(wrong: np.ndarray, why: str) -> None:
            if wrong.any():
                raise ValueError(f"{self.name}: id {ids[wrong][0]} {why}")

        if ids.dtype.kind == "f":
            refuse(ids != np.floor(ids), "is not a whole number")
            limit = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
            refuse(abs(ids) >= limit, f"is too large to be exact in {ids.dtype}; use int64 ids")
        exact = ids.astype(np.int64)
        refuse(exact >= rows, f"is out of range for a table of {rows} rows")
        return np.maximum(exact, 0, out=exact)  # as in Gluon, a padding id such as -1 reads row 0


def _with_rows(weight: SeededWeight, rows: int) -> Matrix | None:
    shape = (rows, *weight.shape[1:])
    if problem := shape_problem(shape):
        raise ValueError(f"{weight.name}: the shape {shape} {problem}")
    if not weight.is_ready:
        return None
    w = weight.slice.read()
    count = round(len(w.delta) * rows / w.rows) if _grows(weight) else len(w.delta)
    if count > MAX_ARRAY:
        raise ValueError(f"{weight.name}: a budget of {count} values is past the limit of 2^31 - 1")
    taller = edits.grown_in_rows(edits.with_rows(w, rows), count, w.rows)
    if w.pinned:
        return _with_pins(taller, weight.settings.track, w.size)
    if taller.positions is None:
        return taller
    # Only entries that hold nothing can move without changing the old rows.
    return edits.moved_to_rows(taller, w.rows, np.where(taller.delta == 0, 0, np.inf))


def _with_pins(w: Matrix, track: Pins | None, start: int) -> Matrix:
    """Also track what the user's index selects in the new rows."""
    try:
        pins = w.indices if track is None else track.positions(w.shape).astype(np.int64)
    except ValueError:  # a mask of the old shape
        return w
    return edits.at_positions(w, np.union1d(w.indices, pins[pins >= start]))


def _grows(weight: SeededWeight) -> bool:
    """Whether its budget is in proportion to its size."""
    is_share = weight.settings.is_share or not isinstance(weight.settings.budget, int)
    if not weight.is_ready:
        return is_share
    w = weight.slice.matrix
    is_full = w.positions is None and not weight.allowance.surplus
    return is_full or (is_share and not w.pinned)


def _set_rows(weight: SeededWeight, rows: int, matrix: Matrix | None) -> None:
    old, before, settings = weight.shape[0], weight.allowance, weight.settings
    factor = rows / old if _grows(weight) else 1
    if settings.is_share and isinstance(settings.budget, int):
        weight.settings = replace(settings, budget=round(settings.budget * rows / old))
    if matrix is None:
        parameter.set_shape(weight, (rows, *weight.shape[1:]))
        return
    weight.restore(matrix)
    if not matrix.pinned:
        has_surplus = before.surplus or not before.is_certain
        budget = round(before.budget * factor) if has_surplus else len(matrix.delta)
        first = before.first_new_row or (old if edits.shortfall(matrix, old) else None)
        weight.allowance = Allowance(budget, len(matrix.delta) - budget, before.is_certain, first)
