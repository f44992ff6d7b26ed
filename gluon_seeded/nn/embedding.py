from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, parameter
from ..weight import SeededWeight
from .layer import SeededLayer


class Embedding(SeededLayer, gluon.nn.Embedding):
    """`gluon.nn.Embedding` that generates only the rows looked up, and keeps its own budget.

    >>> table = Embedding(100_000_000, 64, budget=1000)
    >>> table.initialize()
    >>> table(nd.array([99_999_999, 7], dtype="int64")).shape
    (2, 64)
    """

    takes_floats = False

    @staticmethod
    def unsupported(layer: gluon.Block) -> str | None:
        if parameter.has_sparse_gradient(layer.weight):
            return (
                "sparse_grad=True asks for lazy updates of rows, which slices do not have; "
                "leave it out, since a seeded table's gradient is already small"
            )
        return None

    def adopt(self, weights: Mapping[gluon.Parameter, SeededWeight]) -> None:
        super().adopt(weights)
        self.weight.pool = "rows"

    def hybrid_forward(self, F: Any, x: nd.NDArray, weight: SeededWeight) -> nd.NDArray:
        ids = self._exact_ids(arrays.read(x), weight.shape[0])
        return arrays.flavoured(ops.embedding(ids, weight.slice, x.ctx))

    def _exact_ids(self, ids: np.ndarray, rows: int) -> np.ndarray:
        def refuse(wrong: np.ndarray, why: str) -> None:
            if wrong.any():
                raise ValueError(f"{self.name}: id {ids[wrong][0]} {why}")

        if ids.dtype.kind == "f":
            refuse(ids != np.floor(ids), "is not a whole number")
            limit = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
            refuse(abs(ids) >= limit, f"is too large to be exact in {ids.dtype}; use int64 ids")
        exact = ids.astype(np.int64)
        refuse((exact < 0) | (exact >= rows), f"is out of range for a table of {rows} rows")
        return exact
