"""The kernels in NumPy: the definition of the C ones, and the fallback without a compiler.

Activations are feature-major, (features, batch). With `groups`, the rows of W form that many
equal blocks, and block g meets rows `g * cols` to `(g + 1) * cols` of the input.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .interface import TILE, Weight, spans

_PRODUCT_TILE = 8 * TILE  # BLAS repacks the activations for each tile, so these are larger


def fill(w: Weight, start: int, out: np.ndarray) -> None:
    """out = W.flat[start : start + len(out)]"""
    w.base.fill(start, out)
    entries = slice(*w.entries_before(np.array([start, start + len(out)])))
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


def matmul(w: Weight, x: np.ndarray, out: np.ndarray, groups: int, transposed: bool) -> None:
    """out = W @ x, or W.T @ x"""
    buffer = np.empty(min(w.rows * w.cols, max(_PRODUCT_TILE, w.cols)), np.float32)
    if transposed:
        out[:] = 0
    for rows, features in tiles(w, 0, w.rows, groups):
        flat = buffer[: (rows.stop - rows.start) * w.cols]
        fill(w, rows.start * w.cols, flat)
        tile = flat.reshape(-1, w.cols)
        if transposed:
            out[features] += tile.T @ x[rows]
        else:
            np.matmul(tile, x[features], out=out[rows])


def sparse_matmul(w: Weight, x: np.ndarray, out: np.ndarray, groups: int, transposed: bool) -> None:
    """`matmul` for a base of zero"""
    assert w.positions is not None
    out[:] = 0
    for part in spans(0, len(w.delta), TILE // max(1, x.shape[1])):
        rows, features = _coordinates(w, w.positions[part], groups)
        sources, targets = (rows, features) if transposed else (features, rows)
        order = np.argsort(targets, kind="stable")
        distinct, starts = np.unique(targets[order], return_index=True)
        out[distinct] += np.add.reduceat(x[sources[order]] * w.delta[part][order, None], starts)


def _coordinates(w: Weight, positions: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Each position's row, and the input feature that it meets."""
    rows, cols = np.divmod(positions.astype(np.int64), w.cols)
    return rows, cols + rows // (w.rows // groups) * w.cols if groups > 1 else cols


def sampled(w: Weight, dy: np.ndarray, x: np.ndarray, out: np.ndarray, groups: int) -> None:
    """out += (dy @ x.T).flat[positions]"""
    if w.positions is None:
        outer(w, dy, x, 0, out.reshape(w.rows, w.cols), groups)
        return
    for part in spans(0, len(out), TILE // max(1, x.shape[1])):
        rows, cols = _coordinates(w, w.positions[part], groups)
        out[part] += np.einsum("kn,kn->k", dy.take(rows, 0), x.take(cols, 0))


def outer(
    w: Weight, dy: np.ndarray, x: np.ndarray, start: int, out: np.ndarray, groups: int
) -> None:
    """out += (dy @ x.T)[start : start + len(out)]"""
    for rows, features in tiles(w, start, start + len(out), groups):
        out[rows.start - start : rows.stop - start] += dy[rows] @ x[features].T


def transpose(x: np.ndarray, out: np.ndarray) -> None:
    """out = x.T"""
    out[:] = x.T


def tiles(w: Weight, start: int, stop: int, groups: int) -> Iterator[tuple[slice, slice]]:
    """Runs of rows that lie within one group, each with that group's input features."""
    height = w.rows // groups
    for group in range(start // height, -(-stop // height)):
        first, last = max(start, group * height), min(stop, (group + 1) * height)
        for rows in spans(first, last, _PRODUCT_TILE // w.cols):
            yield rows, slice(group * w.cols, (group + 1) * w.cols)
