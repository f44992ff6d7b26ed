"""A weight's values."""

from __future__ import annotations

import numpy as np

from ..interface import TILE, Weight, count_below, spans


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
