"""y = x @ W.T + b"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Outer, Source, Whole
from ..kernels.paging import is_paged
from ..weight.call import Call
from ..weight.storage import Slice
from . import device
from .sparse_input import Columns, SparseOuter


def dense(
    x: nd.NDArray,
    shape: tuple[int, ...],
    weight: Slice,
    bias: Slice | None,
    flatten: bool,
    relu: bool = False,
    matrix: bool = False,
) -> nd.NDArray:
    """Like `nd.FullyConnected`. With `relu` it saves an operator each way, and its input.

    `shape` is the input's, and `matrix` is that of `Call.finish`.
    """
    call = Call(x.ctx, weight, bias)
    ctx, w = call.ctx, call.matrices[0]
    columns = None if is_paged(w) else Columns.of(x)
    shift = None if bias is None else kernels.vector(call.matrices[1])
    y = call.output(*shape[: 1 if flatten else -1], w.rows)
    if columns:
        call.note(x, shape)
        y[...] = columns.times(w).T + (0 if shift is None else shift)
        np.maximum(y, 0 if relu else -np.inf, out=y)
    else:
        inputs = by_feature(call.input(x, shape), w.cols)
        device.matmul(ctx, w, inputs, by_feature(y, w.rows), bias=shift, relu=relu)
    gate = y if relu else None

    def backward(matrices: Sequence[Matrix], dy: np.ndarray, dxs: graph.Gradients) -> list[Source]:
        w = matrices[0]
        heads = by_feature(dy if gate is None else kernels.passed(dy, gate), w.rows)
        if dxs[0] is not None:
            device.matmul(ctx, w, heads, by_feature(dxs[0], w.cols), transposed=True)
        if columns:
            source: Source = SparseOuter(heads.copy(), columns)
        else:
            source = Outer(heads, inputs, borrowed=gate is None)
        return [source] if bias is None else [source, Whole(np.einsum("fn->f", heads))]

    return call.finish(backward, matrix)


def by_feature(values: np.ndarray, features: int) -> np.ndarray:
    """The (features, batch) view that the kernels take."""
    return values.reshape(-1, features).T
