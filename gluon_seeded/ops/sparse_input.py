"""The product of a weight with a CSR input, which generates only the columns that the input has."""

from __future__ import annotations

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import arrays
from ..core import Matrix
from ..core.sources import Source
from ..kernels import TILE, spans

_WORTHWHILE = 16  # a value that is generated alone costs about this many in a run


class Columns:
    """A CSR matrix as the columns in which it has values, and a feature-major copy of those."""

    def __init__(self, numbers: np.ndarray, values: np.ndarray) -> None:
        self.numbers, self.values = numbers, values

    @classmethod
    def of(cls, x: nd.NDArray) -> Columns | None:
        """None if the input is better made dense."""
        if not isinstance(x, nd.sparse.CSRNDArray):
            return None
        data, indices, starts = (arrays.read(part) for part in (x.data, x.indices, x.indptr))
        numbers, places = np.unique(indices[: len(data)], return_inverse=True)
        if not 0 < len(numbers) * _WORTHWHILE < x.shape[1]:
            return None
        values = np.zeros((len(numbers), x.shape[0]), np.float32)
        values[places, np.repeat(np.arange(x.shape[0]), np.diff(starts))] = data
        return cls(numbers, values)

    def times(self, w: Matrix) -> np.ndarray:
        """W @ x"""
        out = np.empty((w.rows, self.values.shape[1]), np.float32)
        for rows in spans(0, w.rows, TILE // len(self.numbers)):
            positions = np.arange(rows.start, rows.stop)[:, None] * w.cols + self.numbers
            tile = kernels.take_rows(w._replace(shape=(w.size, 1)), positions.reshape(-1))
            out[rows] = tile.reshape(positions.shape) @ self.values
        return out


class SparseOuter(Source):
    """The gradient `dy @ x.T`, which is zero outside the input's columns."""

    def __init__(self, dy: np.ndarray, x: Columns) -> None:
        self._dy, self._x = dy, x

    def sample(self, w: Matrix, out: np.ndarray) -> None:
        rows, cols = np.divmod(w.indices, w.cols)
        places = np.searchsorted(self._x.numbers, cols)
        hits = np.flatnonzero(self._x.numbers.take(places, mode="clip") == cols)
        for part in (hits[span] for span in spans(0, len(hits), TILE // self._dy.shape[1])):
            out[part] += np.einsum("kn,kn->k", self._dy[rows[part]], self._x.values[places[part]])

    def add_to(self, w: Matrix, rows: np.ndarray, tile: np.ndarray) -> None:
        tile[:, self._x.numbers] += self._dy[rows] @ self._x.values.T
