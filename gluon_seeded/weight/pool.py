"""Dense values for weights that store only some, within the budget that they share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ..core import Base, Matrix, edits
from . import thawing


class Member(thawing.Weight, Protocol):
    """What a pool needs of a `SeededWeight`."""

    pool: str
    peers: Pool


_by_token: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


class Pool:
    """Weights that give each other entries, as selection does. It keeps none of them alive."""

    def __init__(self, token: dict[str, int] | None = None) -> None:
        self.token = {"owed": 0} if token is None else token
        """Stands for the pool in a pickle or a copy, which thus takes no other weight along."""
        self._members: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        self._unsearched: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        """Those that may have idle entries. Searching all for each weight would be quadratic."""
        _by_token[id(self.token)] = self

    @classmethod
    def of(cls, token: dict[str, int]) -> Pool:
        return _by_token.get(id(token)) or cls(token)

    def add(self, weight: Member) -> None:
        weight.peers = self
        self._members[weight] = self._unsearched[weight] = None

    def can_spare(self, count: int, taker: Member) -> bool:
        """Whether the others have this many entries, beyond the one that each must keep."""
        for other in self._members if self._trades(taker) else ():
            if count <= 0:
                break
            if other is not taker and self._trades(other):
                count -= len(other.slice) - 1
        return count <= 0

    def release(self, count: int, taker: Member) -> None:
        """Drop as many idle entries as `taker` has just gained. Later values may free the rest."""
        self.token["owed"] += count
        self._unsearched[taker] = None
        while self.token["owed"] > 0 and self._unsearched:
            weight, _ = self._unsearched.popitem()
            if not self._trades(weight):
                continue
            w = weight.slice.read()
            idle = np.flatnonzero(w.delta == 0)[: min(self.token["owed"], len(w.delta) - 1)]
            if len(idle):
                weight.slice.assign(edits.at_positions(w, np.delete(w.indices, idle)))
                self.token["owed"] -= len(idle)
                self._unsearched[weight] = None

    def close(self) -> int:
        """Stop waiting for idle entries, before a step. Returns how far the total has grown."""
        owed, self.token["owed"] = self.token["owed"], 0
        if len(self._unsearched) < len(self._members):
            self._unsearched.update(self._members)
        return owed

    def _trades(self, weight: Member) -> bool:
        if weight.peers is not self or not weight.is_ready or not len(weight.slice):
            return False
        return weight.slice.matrix.positions is not None and not weight.slice.matrix.pinned


def unite(weights: Iterable[Member]) -> None:
    """Put in one pool those of these weights that share their budget."""
    shared, weights = Pool(), list(weights)
    thawing.plan(weights)
    for weight in weights:
        if weight.pool == "shared":
            shared.add(weight)


def holding(weight: Member, values: np.ndarray, base: Base | None = None) -> Matrix:
    """A matrix of these values, with at least as many entries as the weight has now.

    It is on `base`, or else on the weight's own.
    """
    w = weight.slice.read()
    needed = edits.describing(w._replace(base=base or w.base), values)
    missing, count = np.setdiff1d(needed.indices, w.indices, True), len(needed.delta)
    # An earlier state may need entries that selection has since given to another weight.
    if len(missing) and (
        w.pinned
        or count > 0.99 * w.size - 2
        or not weight.peers.can_spare(count - len(w.delta), weight)
    ):
        raise ValueError(
            f"{weight.name} stores {len(w.delta):,} values{' at pinned positions' * w.pinned}, and "
            f"these dense values differ from its seeded ones in {count:,}. For "
            "pretrained values, give gs.convert a base=. For newly drawn ones, track it in full "
            "with budget=1.0. For a target network, use gs.copy_weights or gs.Average."
        )
    idle = np.setdiff1d(w.indices, needed.indices, True)
    return edits.at_positions(needed, np.union1d(needed.indices, idle[len(missing) :]))
