"""Depthwise convolution and max pooling, from a table of the pixels in each window."""

from __future__ import annotations

import numpy as np


def depthwise(
    filters: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    bias: np.ndarray | None,
    relu: bool,
) -> None:
    """out[n, c, p] = bias[c] + the sum over t of filters[c, t] * x[n, c, table[p, t]]

    The pixel past the last is zero.
    """
    padded = np.pad(x, ((0, 0), (0, 0), (0, 1)))
    out[...] = 0 if bias is None else bias[:, None]
    for weights, pixels in zip(filters.T, table.T):
        out += weights[:, None] * padded.take(pixels, 2)
    if relu:
        np.maximum(out, 0, out=out)


def depthwise_backward(
    filters: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill the gradients of `x` and `filters`. A tap meets no real pixel twice, so += is safe."""
    padded = np.pad(x, ((0, 0), (0, 0), (0, 1)))
    total = np.zeros_like(padded)
    for tap, pixels in enumerate(table.T):
        slopes[:, tap] = np.einsum("ncp,ncp->c", dy, padded.take(pixels, 2))
        total[:, :, pixels] += filters[:, tap, None] * dy
    if dx is not None:
        dx[...] = total[:, :, :-1]


def max_pool(table: np.ndarray, x: np.ndarray, out: np.ndarray, winners: np.ndarray) -> None:
    """out[n, p, j] = the largest x[n, table[p, t], j], and winners[n, p, j] = the first such t"""
    padded = np.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=-np.inf)
    out[...], winners[...] = padded.take(table[:, 0], 1), 0
    for tap in range(1, table.shape[1]):
        values = padded.take(table[:, tap], 1)
        winners[(values > out) | np.isnan(values)] = tap
        np.maximum(out, values, out=out)


def unpool(table: np.ndarray, winners: np.ndarray, dy: np.ndarray, dx: np.ndarray) -> None:
    """dx = the gradient of `max_pool`'s input"""
    total = np.zeros((len(dx), dx.shape[1] + 1, dx.shape[2]), np.float32)
    for tap, pixels in enumerate(table.T):
        total[:, pixels] += np.where(winners == tap, dy, 0)
    dx[...] = total[:, :-1]
