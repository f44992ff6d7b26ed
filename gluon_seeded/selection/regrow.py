from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..kernels import TILE
from .rule import Selection, Swap, Tracked, check_steps
from .topk import TopK, positions_in

_EXPECTED = 400  # how many of a sample should be among the best
_MOST_PROBED = 1 / 40  # a probe costs as much as dozens of a tile's values


@dataclass
class Regrow(Selection):
    """Now and then, drop the entries that learned least, and grow where the gradient is largest.

    This is the drop-and-grow scheme of SET, RigL and SpIEL. docs/selection.md has the formulas.

    Args:
        interval: Steps between swaps.
        share: The share of a pool that the first swaps move. Later ones move less.
        total_steps: The length of training, if it is known. The share then falls along a cosine,
            and positions freeze for the last 15% of it.
        per_layer: Keep each weight's budget, rather than let budget move between weights.
    """

    interval: int = 50
    share: float = 0.3
    total_steps: int | None = None
    per_layer: bool = False

    sums_lookups = True

    def __post_init__(self) -> None:
        check_steps("interval", self.interval)
        if self.total_steps is not None:
            check_steps("total_steps", self.total_steps)
        if not 0 < self.share < 1:
            raise ValueError(f"share must be between 0 and 1, not {self.share}")

    def share_at(self, step: int) -> float:
        """The share of a pool that a swap at this step moves."""
        if self.total_steps is None:
            return self.share / (1 + step / 1000)
        return self.share * (1 + math.cos(math.pi * min(1, step / (0.85 * self.total_steps)))) / 2

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0 and self.share_at(step) > 0

    def select(self, step: int, pool: Sequence[Tracked]) -> list[Swap]:
        total = sum(len(weight.positions) for weight in pool)
        count = min(math.ceil(self.share_at(step) * total), total - len(pool))
        growing = self.growing(pool, count)
        dropping = TopK(len(growing))
        for owner, weight in enumerate(pool):
            worth = self.worth(weight)
            worth[worth.argmax()] = np.inf
            dropping.offer_entries(owner, worth)
        dropping.trim(len(growing))
        growing.trim(len(dropping))
        return [Swap(dropping.column(owner), growing.column(owner)) for owner in range(len(pool))]

    def growing(self, pool: Sequence[Tracked], count: int) -> TopK:
        """The best `count` untracked positions."""
        return largest_gradients(pool, count)

    def worth(self, weight: Tracked) -> np.ndarray:
        """What dropping each entry would cost. An idle one, never yet updated, costs nothing."""
        if weight.is_table:
            return table_worth(weight.learned, weight.positions // weight.shape[1])
        # A young entry has had less time to grow.
        worth = np.abs(weight.learned)
        worth *= np.power(np.maximum(weight.age, 1), -0.3, dtype=np.float32)
        return worth


def largest_gradients(pool: Sequence[Tracked], count: int) -> TopK:
    floor = _likely_floor(pool, count)
    if floor is not None:
        best = TopK(count, floor)
        for owner, weight in enumerate(pool):
            for positions, sizes in weight.search.peaks(floor):  # type: ignore[union-attr]
                best.offer(owner, sizes, lambda hits: [positions[hits]])  # noqa: B023
        best.trim(count)
        if len(best) == count or not floor:
            return best
    best = TopK(count, floor=0)
    for owner, weight in enumerate(pool):
        for rows, tile in weight.tiles():
            best.offer(owner, np.abs(tile, out=tile).reshape(-1), partial(_columns, weight, rows))
    best.trim(count)
    return best


def _likely_floor(pool: Sequence[Tracked], count: int) -> float | None:
    """A size that a sample says a little more than `count` untracked positions pass."""
    searches = [weight.search for weight in pool if weight.search is not None]
    if len(searches) < len(pool) or not count > 2 * _EXPECTED:
        return None
    extents = [weight.shape[0] * weight.shape[1] for weight in pool]
    share = min(_EXPECTED / count, max(count, TILE) / sum(extents), _MOST_PROBED)
    if share * count < _EXPECTED / 20:
        return None
    counts = [round(share * extent) for extent in extents]
    sizes = np.concatenate([search.probe(n) for search, n in zip(searches, counts)])
    rank = int(share * count + 5 * math.sqrt(share * count))
    return float(0.999 * np.partition(sizes, -rank)[-rank]) if rank < len(sizes) else 0.0


def _columns(weight: Tracked, rows: np.ndarray, hits: np.ndarray) -> list[np.ndarray]:
    return [positions_in(weight, rows, hits)]


def table_worth(delta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A rare id's deltas are all small, so each is weighed against its own row's."""
    worth = np.abs(delta)
    starts = np.flatnonzero(np.r_[True, rows[1:] != rows[:-1]])
    norms = np.sqrt(np.add.reduceat(worth * worth, starts)) + np.float32(1e-30)
    worth /= np.repeat(norms, np.diff(starts, append=len(rows)))
    return worth
