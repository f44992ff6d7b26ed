"""Dense values for weights that store only some, within the budget that they share."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core import Matrix, edits

_weights: weakref.WeakSet = weakref.WeakSet()


def enrol(weight: Any) -> None:
    """A pool is a plain dict that its weights share, so that copies and pickles keep it."""
    vars(weight).setdefault("purse", {"owed": 0})
    _weights.add(weight)


def unite(weights: Iterable[Any]) -> None:
    """Let these weights lend each other entries, as selection does."""
    purse = {"owed": 0}
    for weight in weights:
        if weight.pool == "shared":
            weight.purse = purse


def holding(weight: Any, values: np.ndarray) -> Matrix:
    """A matrix of these values, with at least as many entries as the weight has now."""
    w = weight.slice.read()
    needed = edits.describing(w, values)
    missing = np.setdiff1d(needed.indices, w.indices, True)
    # An earlier state may need entries that selection has since given to another weight.
    mates = _mates(weight)
    room = len(w.delta) + sum(
        len(m.slice) - 1 for m in mates if m is not weight and weight in mates
    )
    if len(missing) and (w.pinned or len(needed.delta) > min(room, 0.99 * w.size - 2)):
        raise ValueError(
            f"{weight.name} stores {len(w.delta):,} values{' at pinned positions' * w.pinned}, and "
            f"these dense values differ from its seeded ones in {len(needed.delta):,}. For "
            "pretrained values, give gs.convert a base=. For newly drawn ones, track it in full "
            "with budget=1.0. For a target network, use gs.copy_weights or gs.Average."
        )
    idle = np.setdiff1d(w.indices, needed.indices, True)
    return edits.at_positions(needed, np.union1d(needed.indices, idle[len(missing) :]))


def repay(weight: Any, borrowed: int) -> None:
    """Keep the pool's total, by dropping entries that hold nothing. Later ones may follow."""
    purse = weight.purse
    purse["owed"] += borrowed
    for mate in _mates(weight) if purse["owed"] else []:
        w = mate.slice.read()
        idle = np.flatnonzero(w.delta == 0)[: min(purse["owed"], len(w.delta) - 1)]
        if len(idle):
            mate.slice.assign(edits.at_positions(w, np.delete(w.indices, idle)))
            purse["owed"] -= len(idle)


def close_accounts(weight: Any) -> None:
    """Training goes on, so no other weight is about to give entries back."""
    owed, weight.purse["owed"] = weight.purse["owed"], 0
    if not owed:
        return
    warnings.warn(
        f"The dense values given to the pool of {weight.name} have raised its budget by {owed:,}. "
        "gs.set_budget can lower it.",
        stacklevel=2,
    )


def _mates(weight: Any) -> list[Any]:
    ready = [w for w in _weights if w.purse is weight.purse and w.is_ready and len(w.slice)]
    partial = [w for w in ready if w.slice.matrix.positions is not None]
    return sorted((w for w in partial if not w.slice.matrix.pinned), key=lambda w: w.name)
