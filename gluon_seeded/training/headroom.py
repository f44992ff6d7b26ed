"""A Recipe's headroom: after each step, every pool is brought to that step's size."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..core import MAX_ARRAY, edits
from ..selection.moves import Move
from ..selection.scout import Scout
from ..selection.start import split_budget
from ..weight import SeededWeight, allowance
from ..weight.softening import share_left
from . import recipe as formulas
from .entries import Entries
from .recipe import Recipe
from .view import View


def settle_loads(recipe: Recipe, step: int, weights: Sequence[SeededWeight]) -> None:
    """Decide whether the entries that a load has added are headroom, or a new budget."""
    if all(weight.allowance.is_certain for weight in weights):
        return
    allowance.recount(weights)
    shares = [share_left(w.slice.matrix, w.full_scale) for w in weights if len(w.slice)]
    softest = min((share for share in shares if share is not None), default=None)
    is_trained = any(weight.slice.read().delta.any() for weight in weights)
    most = formulas.likely_surplus(recipe, softest) if is_trained else 0
    # A run that has gone back to earlier weights still ends on the budget that it had.
    is_under_way = step > 1 and recipe.headroom > 1
    for pool in allowance.pools(weights):
        if not all(weight.allowance.is_certain for weight in pool):
            surplus = sum(weight.allowance.surplus for weight in pool)
            budget = sum(weight.allowance.budget for weight in pool)
            is_headroom = budget > 0 and (is_under_way or 0 < surplus <= most * budget)
            allowance.set_surplus(pool, surplus if is_headroom else 0)


def adjust(
    recipe: Recipe,
    step: int,
    tables: Mapping[SeededWeight, Entries],
    weights: Sequence[SeededWeight],
    learning: Sequence[SeededWeight],
) -> None:
    """Add or drop entries. A frozen weight keeps what it has."""
    share = formulas.surplus(recipe, step) if recipe.headroom > 1 else 0
    if not share and not any(weight.allowance.surplus for weight in learning):
        return
    for pool in allowance.pools(weights) if step == 1 else []:
        if not any(weight.allowance.surplus for weight in pool):
            allowance.set_surplus(pool, 0)  # earlier training may have moved its budget
    for pool in allowance.pools(learning):
        sizes = tuple((weight.shape, weight.allowance.budget) for weight in pool)
        wanted = [int(most * share) for most in _most(recipe.headroom, sizes)]
        if change := sum(wanted) - sum(weight.allowance.surplus for weight in pool):
            wanted[0] += _resize([tables[weight] for weight in pool], change) - change
        for weight, surplus in zip(pool, wanted):
            if surplus != weight.allowance.surplus:
                weight.allowance = weight.allowance._replace(surplus=surplus)


@functools.lru_cache(maxsize=64)
def _most(headroom: float, sizes: tuple[tuple[tuple[int, ...], int], ...]) -> list[int]:
    """The entries that all of the headroom adds to weights of these shapes and budgets."""
    shapes, budgets = zip(*sizes)
    total = min(int(sum(budgets) * headroom), sum(map(math.prod, shapes)), MAX_ARRAY)
    return [count - own for count, own in zip(split_budget(total, shapes, budgets), budgets)]


def _resize(pool: Sequence[Entries], change: int) -> int:
    """Add so many entries, or drop the least useful. Returns the change that was possible."""
    slices = [entries.weight.slice for entries in pool]
    held = list(map(len, slices))
    if change > 0:
        total = min(sum(held) + change, sum(own.matrix.size for own in slices), MAX_ARRAY)
        counts = split_budget(total, [own.matrix.shape for own in slices], held)
        for entries, own, count in zip(pool, slices, counts):
            grow = edits.new_positions(own.matrix, count)
            entries.move(Move(own.matrix, np.ones(len(own), bool), grow), may_fill=True)
    else:
        # Equal ones, as before any training, go evenly from all rows and weights.
        picks = Scout().least_useful(list(map(View, pool))).pick(-change, evenly=True)
        for entries, own, masks in zip(pool, slices, picks):
            entries.move(Move(own.matrix, ~np.concatenate(list(masks)), np.empty(0, np.int64)))
    return sum(map(len, slices)) - sum(held)
