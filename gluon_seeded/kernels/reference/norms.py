"""Batch, layer and RMS normalization."""

from __future__ import annotations

import numpy as np

from ..interface import NORM_ROWS


def batch_norm(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """`normalize`, by each channel's own mean and variance, which go in `moments`."""
    moments[:] = x.mean((0, 2)), x.var((0, 2))
    normalize(x, gamma, beta, epsilon, bounds, moments, out)


def normalize(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Normalize x[:, c, :] for each c, by the mean and variance in `moments`.

    Results below the lower bound become 0, and those above the upper one become that.
    """
    np.multiply(_standardized(x, moments, epsilon), gamma[:, None], out=out)
    out += beta[:, None]
    out[out < bounds[0]] = 0
    np.minimum(out, bounds[1], out=out)


def batch_norm_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill `dx`, and `slopes` with the gradients of gamma and beta."""
    unit = _standardized(x, moments, epsilon)
    unbounded = unit * gamma[:, None] + beta[:, None]
    dy = np.where((unbounded < bounds[0]) | (unbounded > bounds[1]), np.float32(0), dy)
    slopes[:] = (dy * unit).sum((0, 2)), dy.sum((0, 2))
    if dx is not None:
        slope, shift = slopes[:, :, None] / np.float32(x.size / len(gamma))
        dx[...] = (dy - shift - unit * slope) * (gamma / np.sqrt(moments[1] + epsilon))[:, None]


def layer_norm(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Normalize each row, whose mean and variance go in `moments`."""
    moments[:] = x.mean(1), x.var(1)
    out[...] = _standardized(x, moments, epsilon) * gamma + beta


def layer_norm_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    epsilon: float,
    moments: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill `dx`, and `slopes` with the gradients of gamma and beta for each block of rows."""
    unit, starts = _standardized(x, moments, epsilon), np.arange(0, len(x), NORM_ROWS)
    slopes[:, 0], slopes[:, 1] = np.add.reduceat(dy * unit, starts), np.add.reduceat(dy, starts)
    if dx is not None:
        head = dy * gamma
        slope, shift = (head * unit).mean(1, keepdims=True), head.mean(1, keepdims=True)
        dx[...] = (head - shift - unit * slope) / np.sqrt(moments[1] + epsilon)[:, None]


def rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    """Divide each row by its root mean square."""
    out[...] = x / _root_mean_square(x, epsilon) * gamma


def rms_norm_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    epsilon: float,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill `dx`, and `slopes` with the gradient of gamma for each block of rows."""
    unit = x / (size := _root_mean_square(x, epsilon))
    slopes[:] = np.add.reduceat(dy * unit, np.arange(0, len(x), NORM_ROWS))
    if dx is not None:
        head = dy * gamma
        dx[...] = (head - unit * (head * unit).mean(1, keepdims=True)) / size


def _root_mean_square(x: np.ndarray, epsilon: float) -> np.ndarray:
    return np.sqrt((x * x).mean(1, keepdims=True) + epsilon)


def _standardized(x: np.ndarray, moments: np.ndarray, epsilon: float) -> np.ndarray:
    return (x - moments[0, :, None]) / np.sqrt(moments[1, :, None] + epsilon)
