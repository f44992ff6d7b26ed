"""From a rule's swaps, which are not trusted, to the new order of each weight's entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .rule import Selection, Swap, Tracked


class Move(NamedTuple):
    """One weight's new positions, and how arrays in the old order map onto them."""

    positions: np.ndarray
    kept: np.ndarray
    """A mask over the old entries."""
    is_old: np.ndarray
    """A mask over the new entries."""
    delta: np.ndarray | float
    """The newcomers' deltas."""

    def apply(self, old: np.ndarray, fresh: Any, out: np.ndarray) -> None:
        """Carry over the values of the entries that stay, and give the newcomers `fresh`."""
        out[self.is_old] = old[self.kept]
        out[~self.is_old] = fresh


def plan(rule: object, pool: Sequence[Tracked], swaps: Sequence[Swap]) -> list[Move]:
    """Check that the swaps keep every promise about positions, and work out the moves."""
    try:
        if len(swaps) != len(pool):
            raise ValueError(f"{len(swaps)} swaps for {len(pool)} weights")
        moves = [_move(weight, swap) for weight, swap in zip(pool, swaps)]
        change = sum(len(move.is_old) - len(move.kept) for move in moves)
        if change:
            raise ValueError(f"swaps that change the budget by {change:+d}")
    except ValueError as error:
        raise ValueError(f"{type(rule).__name__}.select returned {error}") from None
    return moves


def nominations(rule: Selection, step: int, pool: Sequence[Tracked]) -> list[np.ndarray]:
    """What the rule nominates in each weight, checked."""
    chosen = rule.nominate(step, pool)
    try:
        return [
            _indices(positions, weight.shape[0] * weight.shape[1], f"positions in {weight.name}")
            for weight, positions in zip(pool, [] if chosen is None else chosen)
        ]
    except ValueError as error:
        raise ValueError(f"{type(rule).__name__}.nominate returned {error}") from None


def _move(weight: Tracked, swap: Swap) -> Move:
    drop = _indices(swap.drop, len(weight.positions), f"entries to drop from {weight.name}")
    size = weight.shape[0] * weight.shape[1]
    grow = _indices(swap.grow, size, f"positions to grow in {weight.name}")
    kept = np.ones(len(weight.positions), bool)
    kept[drop] = False
    staying = weight.positions[kept]
    if len(staying) + len(drop) != len(kept):
        raise ValueError(f"the same entry of {weight.name} twice")

    order = slice(None) if (grow[1:] > grow[:-1]).all() else np.argsort(grow)
    grow = grow[order].astype(staying.dtype, copy=False)
    places = np.searchsorted(staying, grow)
    places += np.arange(len(grow), dtype=np.int32)
    is_old = np.ones(len(staying) + len(grow), bool)
    is_old[places] = False
    positions = np.empty(len(is_old), staying.dtype)
    positions[is_old], positions[~is_old] = staying, grow
    if not len(positions):
        raise ValueError(f"a swap that leaves {weight.name} without any entry")
    if (positions[1:] == positions[:-1]).any():
        raise ValueError(f"a position of {weight.name} that is already tracked, or is given twice")

    if swap.delta is None:
        return Move(positions, kept, is_old, 0.0)
    delta = np.asarray(swap.delta, np.float32)
    if delta.shape != grow.shape or not np.isfinite(delta).all():
        raise ValueError(f"first deltas for {weight.name} that are not one finite value each")
    return Move(positions, kept, is_old, delta[order])


def _indices(values: Any, limit: int, what: str) -> np.ndarray:
    array = np.asarray(values)
    if not array.size:
        return np.empty(0, np.int64)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= limit:
        raise ValueError(f"{what} that are not a vector of integers in [0, {limit})")
    return array
