"""The rule that `Recipe` uses. docs/selection.md has the formulas."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .regrow import Regrow, largest_gradients
from .rule import Tracked
from .topk import TopK

_STEPS = [5]


def next_step(step: int) -> int:
    """The first selecting step after this one. They are dense early on, when most is to be won."""
    while (last := _STEPS[-1]) <= step:
        _STEPS.append(last + min(max(5, last // 4), max(50, min(last // 50, 200))))
    return _STEPS[bisect.bisect(_STEPS, step)]


def last_step(step: int) -> int:
    """The latest selecting step up to this one, or 0."""
    later = bisect.bisect_left(_STEPS, next_step(step))
    return _STEPS[later - 1] if later else 0


@dataclass
class Scout(Regrow):
    """`Regrow`, but a position is watched for an interval, and grows if its gradient is steady."""

    interval: int = field(default=50, repr=False)

    def is_due(self, step: int) -> bool:
        return next_step(step - 1) == step and self.share_at(step) > 0

    def nominate(self, step: int, pool: Sequence[Tracked]) -> list[np.ndarray] | None:
        # A table's tiles are sums over the interval already.
        if pool[0].is_table or not self.is_due(next_step(step)):
            return None
        best = largest_gradients(pool, 2 * sum(len(weight.positions) for weight in pool))
        return [best.column(owner) for owner in range(len(pool))]

    def growing(self, pool: Sequence[Tracked], count: int) -> TopK:
        if pool[0].is_table:
            return largest_gradients(pool, count)
        best = TopK(count, floor=0)
        for owner, watched in enumerate(weight.nominees for weight in pool):
            if watched is not None:
                steadiness = abs(watched.sums) / np.sqrt(watched.squares + np.float32(1e-37))
                best.offer(owner, steadiness, lambda hits: [watched.positions[hits]])  # noqa: B023
        best.trim(count)
        return best

    def worth(self, weight: Tracked) -> np.ndarray:
        """A delta counts for more where the loss is steep, so layers of any scale compare."""
        if weight.is_table or weight.mean_square is None:
            return super().worth(weight)
        worth = np.abs(weight.learned) * np.sqrt(np.sqrt(weight.mean_square))
        return worth / np.sqrt(np.maximum(weight.age, 1), dtype=np.float32)
