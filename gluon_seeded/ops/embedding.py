"""y = W[ids]"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import mxnet as mx
from mxnet import nd

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Rows, Source
from ..weight.call import Call
from ..weight.storage import Slice


def embedding(ids: np.ndarray, weight: Slice, ctx: mx.Context) -> nd.NDArray:
    """Generate only the rows looked up. `ids` is int64 and in range, and is ours to keep."""
    call = Call(ctx, weight)
    (w,) = call.matrices
    width = w.cols
    kernels.take_rows(w, ids.reshape(-1), call.output(*ids.shape, width).reshape(-1, width))

    def backward(_: Sequence[Matrix], dy: np.ndarray, __: graph.Gradients) -> list[Source]:
        return [Rows(ids.reshape(-1), dy.reshape(-1, width))]

    return call.finish(backward, matrix=True)
