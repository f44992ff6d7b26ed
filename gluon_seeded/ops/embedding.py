"""y = W[ids]"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import mxnet as mx
from mxnet import nd

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Source
from ..weight.call import Call
from ..weight.storage import Slice


def embedding(ids: np.ndarray, weight: Slice, ctx: mx.Context) -> nd.NDArray:
    """Generate only the rows looked up. `ids` is int64 and in range, and is ours to keep."""
    call = Call(ctx, weight)
    (w,) = call.matrices
    width = w.cols
    kernels.take_rows(w, ids.reshape(-1), call.output(*ids.shape, width).reshape(-1, width))

    def backward(_: Sequence[Matrix], dy: np.ndarray, __: graph.Gradients) -> list[Source]:
        return [_Rows(ids.reshape(-1), dy.reshape(-1, width))]

    return call.finish([], backward, ids.ndim == 1)


class _Rows(Source):
    """The gradient of the rows that were looked up."""

    rows: np.ndarray

    def __init__(self, ids: np.ndarray, dy: np.ndarray) -> None:
        order = np.argsort(ids, kind="stable")
        self.rows, starts = np.unique(ids[order], return_index=True)
        self._sums = np.add.reduceat(dy[order], starts) if len(ids) else dy.copy()

    def sample(self, w: Matrix, out: np.ndarray) -> None:
        entries, places = w.entries_in_rows(self.rows)
        out[entries] += self._sums.reshape(-1)[places]

    def add_to(self, w: Matrix, rows: np.ndarray, tile: np.ndarray) -> None:
        ours = slice(*np.searchsorted(self.rows, [rows[0], rows[-1] + 1]))
        tile[np.searchsorted(rows, self.rows[ours])] += self._sums[ours]
