"""The matrix product in any context: fused on the host, and tile by tile on other devices."""

from __future__ import annotations

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .. import kernels
from .._mx import arrays
from ..core import Matrix
from ..kernels import reference


def matmul(
    ctx: mx.Context,
    w: Matrix,
    x: np.ndarray,
    out: np.ndarray,
    groups: int = 1,
    transposed: bool = False,
    bias: np.ndarray | None = None,
    relu: bool = False,
    taps: int = 0,
) -> None:
    """`kernels.matmul`"""
    if arrays.is_host(ctx):
        kernels.matmul(w, x, out, groups, transposed, bias, relu, taps)
        return

    def multiply(band: np.ndarray, product: np.ndarray) -> None:
        operand, total = arrays.from_numpy(band, ctx), nd.zeros(product.shape, ctx)
        for rows, features in reference.tiles(w, 0, w.rows, groups):
            source, target = (rows, features) if transposed else (features, rows)
            tile = arrays.from_numpy(kernels.rows(w, rows), ctx)
            total[target] += nd.dot(tile, operand[source], transpose_a=transposed)
            total.wait_to_read()  # or all the tiles would queue up at once
        product[...] = total.asnumpy()

    with autograd.pause():
        reference.in_bands(multiply, w, x, out, groups, transposed, bias, relu, taps)
