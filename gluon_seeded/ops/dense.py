"""y = x @ W.T + b"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from ..core import Matrix
from ..core.sources import Source, Whole
from ..weight.call import Call
from ..weight.storage import Slice
from . import device
from .sparse_input import Columns, SparseOuter


def dense(
    x: nd.NDArray,
    weight: Slice,
    bias: Slice | None,
    flatten: bool,
    relu: bool = False,
    matrix: bool = False,
) -> nd.NDArray:
    """Like `nd.FullyConnected`. With `relu` it saves an operator each way, and its input.

    `matrix` is that of `Call.finish`.
    """
    call = Call(x.ctx, weight, bias)
    ctx, w = call.ctx, call.matrices[0]
    columns = Columns.of(x)
    inputs = columns.values if columns else feature_major(arrays.read(x), w.cols)
    outputs = columns.times(w) if columns else device.matmul(ctx, w, inputs)
    y = call.output(*x.shape[: 1 if flatten else -1], w.rows)
    batch_major(outputs, y)
    if bias is not None:
        y += kernels.rows(call.matrices[1], slice(0, w.rows))[:, 0]
    passed = np.maximum(y, 0, out=y) > 0 if relu else None

    def backward(matrices: Sequence[Matrix], dy: np.ndarray, dxs: graph.Gradients) -> list[Source]:
        w = matrices[0]
        dy = dy if passed is None else dy * passed
        heads = feature_major(dy, w.rows)
        if dxs[0] is not None:
            batch_major(device.matmul(ctx, w, heads, transposed=True), dxs[0])
        source = SparseOuter(heads, columns) if columns else Outer(heads, inputs)
        return [source] if len(matrices) == 1 else [source, Whole(dy.reshape(-1, w.rows).sum(0))]

    return call.finish([x], backward, matrix)


def feature_major(values: np.ndarray, features: int) -> np.ndarray:
    """A (features, batch) copy: the kernels' layout, and a snapshot for backward."""
    return kernels.transpose(values.reshape(-1, features))


def batch_major(values: np.ndarray, out: np.ndarray) -> None:
    """Undo `feature_major`, into `out`."""
    kernels.transpose(values, out.reshape(values.shape[::-1]))


class Outer(Source):
    """The gradient `dy @ x.T`, as its two feature-major factors."""

    def __init__(self, dy: np.ndarray, x: np.ndarray) -> None:
        self._dy, self._x = dy, x

    def sample(self, w: Matrix, out: np.ndarray) -> None:
        kernels.sampled(w, self._dy, self._x, out)

    def add_to(self, w: Matrix, rows: np.ndarray, tile: np.ndarray) -> None:
        kernels.outer(w, self._dy, self._x, int(rows[0]), tile)
