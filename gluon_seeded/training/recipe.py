"""How a dense script's optimizer settings are adapted to slices: formulas, and nothing else."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ..selection.rule import check_steps
from ..selection.scout import last_step

_ANNEALED, _SOFTENED, _FADED, _SHRUNK = 0.3, 0.5, 0.2, 0.6  # shares of the run
SOFT = 0.25
"""The share of the seeded values that softening leaves."""


@dataclass(frozen=True, init=False)
class Recipe:
    """Pass this to `gs.Trainer` to say: these are my dense script's settings; adapt them.

    A sparse weight's few entries must each move further, so its updates are scaled up, and
    positions are chosen early and often. docs/training.md has the formulas.

    Args:
        total_steps: The length of training. Give it if you can: updates then taper off over the
            last 30% of it, and the seeded values, which are noise to the tracked ones, shrink.
        headroom: Start with this many times the budget, and shrink to it by 60% of the run.
        fade: Take the seeded values to zero over the first 20% of the run, which leaves a plain
            sparse net.

    >>> import gluon_seeded as gs
    >>> net = gs.nn.Dense(100, in_units=500)
    >>> net.initialize()
    >>> trainer = gs.Trainer(net.collect_params(), "adam", recipe=Recipe(10_000, headroom=4))
    """

    total_steps: int | None
    headroom: float
    fade: bool

    def __init__(
        self, total_steps: int | None = None, *, headroom: float = 1, fade: bool = False
    ) -> None:
        if total_steps is not None:
            check_steps("total_steps", total_steps)
        if isinstance(headroom, bool) or not (
            isinstance(headroom, Real) and 1 <= headroom < math.inf
        ):
            raise ValueError(f"headroom must be a finite number, at least 1, not {headroom!r}")
        if not isinstance(fade, (bool, np.bool_)):
            raise TypeError(f"fade must be True or False, not {fade!r}")
        if total_steps is None and (fade or headroom > 1):
            raise ValueError(f"{'fade' if fade else 'headroom'} needs total_steps")
        steps = None if total_steps is None else int(total_steps)
        self.__dict__.update(total_steps=steps, headroom=float(headroom), fade=bool(fade))


def boost(
    recipe: Recipe,
    step: int,
    stride: float | np.ndarray,
    count: int,
    rows: int,
    size: int,
    is_pretrained: bool = False,
) -> float | np.ndarray:
    """The factor for the updates of a weight's `count` entries, each `stride` long without it.

    A row's entries together may move its output as far as its dense twin's would, but never by
    more than a fixed length: a dense rate that is near its own limit must not be raised.

    >>> round(boost(Recipe(), 1000, 1e-3, count=2500, rows=100, size=100_000), 3)
    10.0
    """
    most = math.sqrt(size / count) if is_pretrained else size / count
    return _bounded(recipe, step, stride * math.sqrt(max(1, count / rows)), most)


def vector_boost(recipe: Recipe, step: int, stride: float) -> float:
    """The factor for biases and gains, which would else lag behind the boosted weights.

    >>> vector_boost(Recipe(), 1000, 1e-3), vector_boost(Recipe(), 1000, 0.1)
    (3.0, 1.0)
    """
    return float(_bounded(recipe, step, stride, 3))


def _bounded(
    recipe: Recipe, step: int, stride: float | np.ndarray, most: float
) -> float | np.ndarray:
    total = recipe.total_steps
    length = 0.05 if total is None else min(max(5 / math.sqrt(total), 0.05), 0.1)
    room = length / (stride + 1e-20)
    ramp = min(1, step / (100 if total is None else min(100, total / 5)))
    factor = room.clip(1, most) if isinstance(room, np.ndarray) else min(max(room, 1), most)
    return factor if ramp == 1 else factor**ramp


def taper(recipe: Recipe, step: int) -> float:
    """The factor for every update. A run that goes on past its end does so at a tenth."""
    total = recipe.total_steps
    if total is None:
        return 1.0
    return 0.1 if step > total else min(1, (total - step + 1) / (_ANNEALED * total))


def base_gain(recipe: Recipe, step: int) -> float:
    """The share of the seeded values that is left after a step. It falls in at most 100 stairs."""
    if recipe.total_steps is None:
        return 1.0
    length = recipe.total_steps * (_FADED if recipe.fade else _SOFTENED)
    progress = min(1, math.floor(100 * step / length) / 100)
    return 1 - progress * (1 if recipe.fade else 1 - SOFT)


def surplus(recipe: Recipe, step: int) -> float:
    """The share of the headroom that is left after a step. It falls just before each selection."""
    assert recipe.total_steps is not None
    length = _SHRUNK * recipe.total_steps
    return 0 if step >= length else (1 - max(0, last_step(step + 1) - 1) / length) ** 3


def likely_surplus(recipe: Recipe, left: float | None) -> float:
    """The most headroom, as a multiple of the budget, that a file is taken to hold.

    `left` is the share of its seeded values, which shows how far the run that wrote it had come.
    """
    if left == SOFT and not recipe.fade:  # past the middle; the last fall may lag by a fifth
        return (recipe.headroom - 1) * (1 - 0.8 * _SOFTENED / _SHRUNK) ** 3
    return recipe.headroom - 1 if left in (None, 0, 1) else math.inf
