"""A budget for a weight on a base that got none because it was frozen, once it is thawed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..core import edits
from .allowance import Allowance
from .settings import DEFAULT_SHARE, Settings
from .storage import Slice


class Weight(Protocol):
    """What this module needs of a `SeededWeight`."""

    name: str
    settings: Settings
    allowance: Allowance

    @property
    def is_ready(self) -> bool: ...

    @property
    def is_frozen(self) -> bool: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def slice(self) -> Slice: ...


def plan(weights: Sequence[Weight]) -> None:
    """For a net that has no values yet. Frozen matrices will be as dense as the others are."""
    frozen = [w for w in weights if w.is_frozen and w.settings.budget == 0 and not w.is_ready]
    if not frozen:
        return
    matrices = [w for w in weights if len(w.shape) > 1 and min(w.shape) > 0 and w.settings.budget]
    count = sum(w.settings.first_count(w.shape) for w in matrices)
    share = count / sum(math.prod(w.shape) for w in matrices) if matrices else DEFAULT_SHARE
    # Those that learn now may be loaded from a fine-tune in which they were frozen.
    for weight in [*frozen, *(w for w in weights if w.settings.budget and not w.is_ready)]:
        if weight.settings.thawed is None:
            own = share if len(weight.shape) > 1 else 1.0
            weight.settings = replace(weight.settings, thawed=own)


def give_entries(weight: Weight) -> None:
    """If it should learn and has none, unless `budget=0` is the reason."""
    w, settings = weight.slice.matrix, weight.settings
    if len(w.delta) or weight.is_frozen or w.base.tensor is None:
        return
    if settings.budget == 0 and settings.thawed is not None:
        settings = replace(settings, budget=settings.thawed)
    if count := settings.count(weight.name, w.shape):
        positions = settings.positions(w.base.seed, count, w.shape)
        thawed = w._replace(positions=positions, delta=np.zeros(count, np.float32))
        if positions is not None and w.base.rows and w.rows > w.base.rows:  # resized while frozen
            thawed = edits.moved_to_rows(thawed, w.base.rows, thawed.delta)
        weight.slice.assign(thawed)
        weight.settings, weight.allowance = settings, Allowance(count)
