from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers, parameter
from ..core import MAX_ARRAY, Matrix, edits
from ..core.matrix import shape_problem
from ..interrupts import uninterrupted
from ..weight import SeededWeight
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
        count stays. A Dense layer that is tied to the table grows with it, and so does its bias.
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
            if matrix is None:
                parameter.set_shape(weight, (int(rows), *weight.shape[1:]))
            else:
                weight.restore(matrix)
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
    shape, settings = (rows, *weight.shape[1:]), weight.settings
    if problem := shape_problem(shape):
        raise ValueError(f"{weight.name}: the shape {shape} {problem}")
    if not weight.is_ready:
        return None
    w = weight.slice.read()
    is_share = not isinstance(settings.budget, int) and not w.pinned
    count = round(len(w.delta) * rows / w.rows) if is_share or w.positions is None else len(w.delta)
    if count > MAX_ARRAY:
        raise ValueError(f"{weight.name}: a budget of {count} values is past the limit of 2^31 - 1")
    return edits.grown(edits.with_rows(w, rows), count, start=w.size)
