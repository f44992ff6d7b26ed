"""The matrix product in any context: fused on the host, and tile by tile on other devices."""

from __future__ import annotations

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .. import kernels
from .._mx import arrays
from ..core import Matrix
from ..kernels.reference import tiles


def matmul(
    ctx: mx.Context,
    w: Matrix,
    x: np.ndarray,
    groups: int = 1,
    transposed: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """W @ x, or W.T @ x, as `kernels.matmul` defines them. The result may or may not be `out`."""
    if arrays.is_host(ctx):
        return kernels.matmul(w, x, groups, transposed, out)
    with autograd.pause():
        operand = arrays.from_numpy(x, ctx)
        total = nd.zeros((groups * w.cols if transposed else w.rows, x.shape[1]), ctx)
        for rows, features in tiles(w, 0, w.rows, groups):
            source, target = (rows, features) if transposed else (features, rows)
            tile = arrays.from_numpy(kernels.rows(w, rows), ctx)
            total[target] += nd.dot(tile, operand[source], transpose_a=transposed)
            total.wait_to_read()  # or all the tiles would queue up at once
        return total.asnumpy()
