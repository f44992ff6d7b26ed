"""A `Recipe` at work on a trainer's weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mxnet.optimizer import Optimizer

from .. import recipe as formulas
from ..core import MAX_ARRAY, Seeded, edits
from ..kernels.paging import is_paged
from ..recipe import Recipe
from ..selection.scout import Scout, next_step
from ..selection.start import split_budget
from ..weight import SeededWeight
from . import optimizers
from .arena import Arena, Member
from .reselect import describe, pools


class _Shown:
    """A Parameter as the optimizer sees it, with other multipliers."""

    def __init__(self, param: Any, lr_mult: float, wd_mult: float) -> None:
        self._param, self.lr_mult, self.wd_mult = param, lr_mult, wd_mult

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_param"), name)


def _is_sparse(param: Any) -> bool:
    is_ready = isinstance(param, SeededWeight) and param.is_ready
    return is_ready and param.slice.matrix.positions is not None and param.slice.learns


def _is_vector(param: Any) -> bool:
    """A bias or a gain. A sparse one has a weight's boost instead."""
    return len(getattr(param, "shape", None) or ()) == 1 and not _is_sparse(param)


@dataclass
class Adaptation:
    """A recipe, and what it must remember. Weights are known by their optimizer's indices."""

    recipe: Recipe
    peak_rate: float = 0.0
    """The highest rate so far, so that the boost does not undo the user's own decay."""
    loans: dict[int, list[int]] = field(default_factory=dict)
    """The entries that headroom gave each weight, and how many of those are still to go."""

    @contextlib.contextmanager
    def rates(self, optimizer: Optimizer, step: int) -> Iterator[None]:
        """For one step, show the optimizer multipliers with the taper and the vectors' boost."""
        if step - 1 == self.recipe.total_steps:
            message = f"Training has passed the Recipe's total_steps of {step - 1}"
            warnings.warn(f"{message}, and goes on at a tenth of its rate.", stacklevel=2)
        schedule = optimizer.lr_scheduler
        self.peak_rate = max(self.peak_rate, optimizer.lr if schedule is None else schedule.base_lr)
        params, taper = optimizer.param_dict, formulas.taper(self.recipe, step)
        is_sgd = optimizers.follows_gradient(optimizer)
        boost = formulas.vector_boost(self.recipe, step, 0 if is_sgd else self.peak_rate)
        if not optimizers.can_be_boosted(optimizer) or not any(map(_is_sparse, params.values())):
            boost = 1

        def shown(param: Any) -> _Shown:
            own = boost if _is_vector(param) else 1
            wd_mult = param.wd_mult / own if is_sgd else param.wd_mult
            return _Shown(param, param.lr_mult * taper * own, wd_mult)

        optimizer.param_dict = {index: shown(param) for index, param in params.items()}
        try:
            yield
        finally:
            optimizer.param_dict = params

    def gain(self, optimizer: Optimizer, step: int, member: Member) -> float:
        """Adam and its kin step by about the rate, so one factor serves a whole weight."""
        if optimizers.follows_gradient(optimizer) or not optimizers.can_be_boosted(optimizer):
            return 1.0
        return float(self._boost(step, member, self.peak_rate))

    def gradient_boost(
        self, optimizer: Optimizer, step: int, arena: Arena, member: Member
    ) -> np.ndarray | None:
        """Under SGD each entry has its own stride. Scaling the gradient leaves `wd` as it is."""
        if member.positions is None or not optimizers.follows_gradient(optimizer):
            return None
        stride = np.sqrt(arena.mean_square(member, pending=1))
        stride *= self.peak_rate / max(1 - getattr(optimizer, "momentum", 0), 1e-3)
        return np.asarray(self._boost(step, member, stride))

    def _boost(self, step: int, member: Member, stride: float | np.ndarray) -> float | np.ndarray:
        w = member.weight.slice.matrix
        return formulas.boost(self.recipe, step, stride, len(w.delta), w.rows, w.size, is_paged(w))

    def after_step(self, step: int, arena: Arena) -> None:
        """Soften the seeded values, and lend or recall headroom, which outdates the arena."""
        members = [m for m in arena.members.values() if m.weight.slice.learns and m.weight.lr_mult]
        before, after = (formulas.base_gain(self.recipe, t) for t in (step - 1, step))
        for weight in (m.weight for m in members if after < before):
            w = weight.slice.matrix
            is_generated = isinstance(w.base, Seeded) and w.base.level is None
            if w.positions is not None and is_generated:
                weight.slice.assign(edits.with_scaled_base(w, after / before))
        if self.recipe.headroom > 1 and step == 1:
            self._lend(members)
        if any(left for _, left in self.loans.values()):
            ending = not formulas.surplus(self.recipe, step)
            if ending or next_step(step) == step + 1:
                self._recall(formulas.surplus(self.recipe, step), arena, {m.index for m in members})

    def _lend(self, members: list[Member]) -> None:
        movable = [member for member in members if member.weight.slice.movable]
        for pool in pools(movable, per_layer=False):
            matrices = [member.weight.slice.matrix for member in pool]
            held = [len(w.delta) for w in matrices]
            total = min(
                int(sum(held) * self.recipe.headroom), sum(w.size for w in matrices), MAX_ARRAY
            )
            counts = split_budget(total, [w.shape for w in matrices], held)
            for member, w, count in zip(pool, matrices, counts):
                member.weight.slice.assign(edits.grown(w, count))
                self.loans[member.index] = [count - len(w.delta)] * 2

    def _recall(self, share: float, arena: Arena, learning: set[int]) -> None:
        """A frozen weight keeps its loan until it learns again."""
        arena = arena.refreshed()
        debtors = [
            member
            for member in arena.members.values()
            if member.index in learning & set(self.loans)
        ]
        for pool in pools(debtors, per_layer=False):
            due = 0
            for loan in (self.loans[member.index] for member in pool):
                due, loan[1] = due + loan[1] - int(loan[0] * share), int(loan[0] * share)
            worths = [Scout().worth(describe(arena, member)) for member in pool]
            matrices = [member.weight.slice.matrix for member in pool]
            for member, w in zip(pool, edits.without_least(matrices, worths, due)):
                member.weight.slice.assign(w)
