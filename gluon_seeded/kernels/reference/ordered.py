"""The loops over vectors in the order of a weight's entries."""

from __future__ import annotations

import numpy as np

from ..interface import TILE, spans


def gather(values: np.ndarray, positions: np.ndarray, start: int, out: np.ndarray) -> None:
    """out += values[positions - start]"""
    for span in spans(0, len(out), TILE // 4):
        out[span] += values.take(positions[span].astype(np.int64) - start)


def choose(values: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """out = values[mask]"""
    out[:] = values.compress(mask)


def interleave(first: np.ndarray, second: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """out[~mask], out[mask] = first, second. Neither is empty."""
    out[np.flatnonzero(~mask)], out[np.flatnonzero(mask)] = first, second


def locate(held: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> None:
    """out = how many of `held` are below each of `wanted`. Both are sorted."""
    out[:] = held.searchsorted(wanted)
