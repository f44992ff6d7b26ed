"""A weight's values, and the optimizer's work on its tracked entries."""

from __future__ import annotations

import numpy as np

from ..interface import TILE, Adam, Weight, count_below, spans


def fill(w: Weight, start: int, out: np.ndarray) -> None:
    """out = W.flat[start : start + len(out)]"""
    w.base.fill(start, out)
    entries = slice(*count_below(w.positions, np.array([start, start + len(out)])))
    if w.positions is None:
        out += w.delta[entries]
    else:
        out[w.positions[entries].astype(np.int64) - start] += w.delta[entries]


def take_rows(w: Weight, ids: np.ndarray, out: np.ndarray) -> None:
    """out = W[ids]"""
    for part in spans(0, len(ids), TILE // w.cols):
        flat = out[part].reshape(-1)
        positions = (ids[part, None] * w.cols + np.arange(w.cols)).reshape(-1)
        w.base.gather(positions, flat)
        entries, places = w.entries_in_rows(ids[part])
        flat[places] += w.delta[entries]


def tracked_values(w: Weight, out: np.ndarray) -> None:
    """out = W.flat[positions]"""
    if w.positions is None:
        w.base.fill(0, out)
    else:
        w.base.gather(w.positions, out)
    out += w.delta


def commit(
    w: Weight, updated: np.ndarray, ages: np.ndarray, gains: np.ndarray, keep: float
) -> None:
    """delta = keep * delta + gains[age] * (updated - W.flat[positions]); then count the update.

    Ages past the end of `gains` take its last value. No gains at all means 1.
    """
    change = np.empty_like(updated)
    tracked_values(w, change)
    np.subtract(updated, change, out=change)
    if len(gains):
        change *= gains.take(ages, mode="clip")
    w.delta[:] *= np.float32(keep)
    w.delta[:] += change
    ages += ages < np.iinfo(ages.dtype).max


def adam(
    values: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, numbers: Adam
) -> None:
    """`nd.adam_update`, in place, and rounded as it rounds."""
    lr, wd, scale, limit, beta1, beta2, epsilon = np.array(numbers, np.float32)
    one, gradient = np.float32(1), (gradient * scale + values * wd).clip(-limit, limit)
    mean[:] = beta1 * mean + (one - beta1) * gradient
    square[:] = beta2 * square + (one - beta2) * gradient * gradient
    values -= lr * mean / (np.sqrt(square) + epsilon)


def accumulate(
    gradient: np.ndarray, scale: float, squares: np.ndarray, keep: float, sums: np.ndarray | None
) -> None:
    """squares = keep * squares + (scale * gradient)^2, and sums += scale * gradient"""
    scaled = gradient * np.float32(scale)
    if sums is not None:
        sums += scaled
    squares *= np.float32(keep)
    squares += np.square(scaled, out=scaled)
