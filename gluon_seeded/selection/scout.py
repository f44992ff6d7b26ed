"""The rule that `Recipe` uses. docs/selection.md has the formulas."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..core.gaps import Gaps
from .ranking import Ranking
from .regrow import Regrow, largest_gradients
from .rule import Streamed, Tracked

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

    def nominate(self, step: int, pool: Sequence[Streamed]) -> list[Gaps] | None:  # type: ignore[override]
        # A table's tiles are sums over the interval already.
        if pool[0].is_table or not self.is_due(next_step(step)):
            return None
        best = largest_gradients(pool, 2 * sum(weight.count for weight in pool), is_coarse=True)
        return [best.take(owner) for owner in range(len(pool))]

    def growing(self, pool: Sequence[Streamed], count: int) -> list[np.ndarray]:
        if pool[0].is_table:
            return super().growing(pool, count)
        steadiest = Ranking.highest([partial(_steadiness, weight) for weight in pool])
        return [weight.take_nominees(masks) for weight, masks in zip(pool, steadiest.pick(count))]

    def worth(self, weight: Tracked) -> np.ndarray:
        """A delta counts for more where the loss is steep, so layers of any scale compare."""
        if weight.is_table or weight.mean_square is None:
            return super().worth(weight)
        worth = np.abs(weight.learned) * np.sqrt(np.sqrt(weight.mean_square))
        return worth / np.sqrt(np.maximum(weight.age, 1), dtype=np.float32)


def _steadiness(weight: Streamed) -> Iterator[np.ndarray]:
    for part in weight.nominee_parts():
        with np.errstate(invalid="ignore"):  # a sum that has overflowed gives NaN, and is left out
            scores = abs(part.sums) / np.sqrt(part.squares + np.float32(1e-37))
        yield scores
