"""y = x @ W.T + b"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mxnet import nd

from .. import kernels
from ..core import Matrix
from ..core.sources import Outer, Source, Whole
from ..kernels.paging import is_paged
from ..weight.storage import Slice
from . import device
from .sparse_input import Columns, SparseOuter
from .stages import Backward, Operands, Stage, run
from .window import Shape


def dense(
    x: nd.NDArray,
    shape: Shape,
    weight: Slice,
    bias: Slice | None,
    flatten: bool,
    relu: bool = False,
    matrix: bool = False,
) -> nd.NDArray:
    """Like `nd.FullyConnected`. With `relu` it saves an operator each way, and its input.

    `shape` is the input's, and `matrix` is that of `Call.finish`.
    """
    columns = None if is_paged(weight.matrix) else Columns.of(x)
    stage = dense_stage(shape, weight, bias, flatten, relu, columns)
    return run(x, shape, [stage], matrix, read=not columns)


def dense_stage(
    shape: Shape,
    weight: Slice,
    bias: Slice | None,
    flatten: bool,
    relu: bool,
    columns: Columns | None = None,
) -> Stage:
    """`columns` stand in for an input that is sparse."""

    def forward(given: Operands) -> Backward:
        ctx, (w, *shifts), _, x, y = given
        shift, gate = kernels.vector(shifts[0]) if shifts else None, y if relu else None
        if columns:
            y[...] = columns.times(w).T + (0 if shift is None else shift)
            np.maximum(y, 0 if relu else -np.inf, out=y)
        else:
            device.matmul(
                ctx, w, by_feature(x, w.cols), by_feature(y, w.rows), bias=shift, relu=relu
            )

        def backward(
            matrices: Sequence[Matrix], dy: np.ndarray, dx: np.ndarray | None, _: object
        ) -> list[Source]:
            w = matrices[0]
            heads = by_feature(dy if gate is None else kernels.passed(dy, gate), w.rows)
            if dx is not None:
                device.matmul(ctx, w, heads, by_feature(dx, w.cols), transposed=True)
            if columns:
                source: Source = SparseOuter(heads.copy(), columns)
            else:
                source = Outer(heads, by_feature(x, w.cols), borrowed=gate is None)
            return [source] if bias is None else [source, Whole(np.einsum("fn->f", heads))]

        return backward

    weights = [weight] if bias is None else [weight, bias]
    return Stage((*shape[: 1 if flatten else -1], weight.matrix.rows), forward, weights)


def by_feature(values: np.ndarray, features: int) -> np.ndarray:
    """The (features, batch) view that the kernels take."""
    return values.reshape(-1, features).T
