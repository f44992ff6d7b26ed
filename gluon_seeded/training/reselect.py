"""A reselection: show each pool to the rule, check its answer, and move the arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mxnet.optimizer import Optimizer

from .. import kernels
from .._mx import trainer as private
from ..core.sources import Source
from ..selection import Selection, Tracked, moves
from ..weight import SeededWeight
from .arena import Arena, Member
from .candidates import Candidates, SeenRows, Watch
from .gradient import Gradient
from .workers import Cluster


def pools(members: Sequence[Member], per_layer: bool) -> list[list[Member]]:
    """The groups within which budget moves."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        alone = per_layer or member.weight.pool != "shared"
        groups.setdefault(member if alone else None, []).append(member)
    return list(groups.values())


def describe(arena: Arena, member: Member) -> Tracked:
    """A weight as a rule sees it, apart from what belongs to one step: a rate and a gradient."""
    weight, history = member.weight, arena.history(member)
    w = weight.slice.matrix
    learned = w.delta
    if history.decayed is not None:
        # Decay alone drives a delta towards minus the seeded value. That is not importance.
        seeded = kernels.tracked_values(w._replace(delta=np.zeros_like(w.delta)))
        learned = w.delta + seeded * history.decayed
    return Tracked(
        weight.name,
        (w.rows, w.cols),
        _read_only(w.indices if w.positions is None else w.positions),
        _read_only(learned),
        _read_only(history.ages),
        learning_rate=0.0,
        is_table=weight.pool == "rows",
        tiles=lambda: iter(()),
        mean_square=None if history.squares is None else arena.mean_square(member),
    )


class Reselection:
    """What selection does in one step. `scale` takes a raw gradient to the optimizer's."""

    def __init__(
        self,
        rule: Selection,
        arena: Arena,
        candidates: dict[int, Candidates],
        optimizer: Optimizer,
        cluster: Cluster | None,
        scale: float,
    ) -> None:
        self._rule, self._arena, self._candidates = rule, arena, candidates
        self._optimizer, self._cluster, self._scale = optimizer, cluster, scale

    def gather(self, members: Sequence[Member], selecting: bool) -> None:
        """Add this step's gradient to the sums that the next selection will see."""
        for member in members:
            weight, held = member.weight, self._candidates.get(member.index)
            if isinstance(held, Watch):
                held.add_step(weight.slice, self._optimizer.rescale_grad, self._cluster)
            elif not selecting and remembers_rows(self._rule, weight):
                w = weight.slice.matrix
                if held is None:
                    held = SeenRows(np.empty(0, np.int64), np.empty((0, w.cols), np.float32))
                lookups = [s for s in weight.capture.sources() if s.rows is not None]
                held.add_step(w, self._gradient(weight, lookups, np.empty(0, np.int64)).tiles())
                self._candidates[member.index] = held

    def run(self, step: int, members: Sequence[Member]) -> None:
        """Nothing moves until every pool's swaps have been checked."""
        # A rate of zero freezes a weight, and dropping an entry would change it.
        active = [
            m
            for m in members
            if m.weight.slice.movable and private.rates(self._optimizer, m.index)[0]
        ]
        self._arena.tidy()
        planned, watched = {}, {}
        nominated: dict[Member, np.ndarray] = {}
        for pool in pools(active, self._rule.per_layer):
            tracked = [self._tracked(member) for member in pool]
            found = moves.plan(self._rule, tracked, self._rule.select(step, tracked))
            for member, weight, move in zip(pool, tracked, found):
                if not (move.kept.all() and move.is_old.all()):
                    planned[member.weight], watched[member.weight] = move, weight.nominees
            # The rule nominates among the positions that will be untracked.
            after = [
                self._with_gradient(member, replace(weight, positions=move.positions))
                for member, weight, move in zip(pool, tracked, found)
            ]
            nominated.update(zip(pool, moves.nominations(self._rule, step, after)))
            del tracked, found, after
        for member in members:
            member.weight.capture.clear()
            self._candidates.pop(member.index, None)
        if planned:
            self._arena.tidy()
            self._arena.move(planned, watched)
            planned.clear()
            self._arena.tidy()
        for member, positions in nominated.items():
            if len(positions):
                self._candidates[member.index] = Watch.start(member.weight.slice.matrix, positions)

    def _tracked(self, member: Member) -> Tracked:
        held = self._candidates.get(member.index)
        seen = replace(
            describe(self._arena, member),
            learning_rate=private.rates(self._optimizer, member.index)[0],
            nominees=held.nominees(member.weight.slice.matrix) if isinstance(held, Watch) else None,
        )
        return self._with_gradient(member, seen)

    def _with_gradient(self, member: Member, seen: Tracked) -> Tracked:
        weight, held = member.weight, self._candidates.get(member.index)
        gradient = replace(
            self._gradient(weight, weight.capture.sources(), seen.positions),
            scale=self._observed_scale(weight) if self._rule.needs_exact_scale else self._scale,
            earlier=held.source() if isinstance(held, SeenRows) else None,
        )
        return replace(
            seen, tiles=gradient.tiles, search=gradient if gradient.can_be_searched else None
        )

    def _gradient(self, weight: SeededWeight, sources: list[Source], zeros: np.ndarray) -> Gradient:
        w = weight.slice.matrix._replace(positions=zeros, delta=np.empty(len(zeros), np.float32))
        limit = self._optimizer.clip_gradient or 0  # a negative one means no clipping too
        return Gradient(weight.name, w, sources, self._scale, limit, self._cluster)

    def _observed_scale(self, weight: SeededWeight) -> float:
        """The scale, given that the user may have scaled the slice's gradient, as clipping does."""
        stored = weight.slice
        original = np.zeros(len(stored), np.float32)
        for source in weight.capture.sources():
            source.sample(stored.matrix, original)
        before, after = (np.abs(g).sum(dtype=float) for g in (original, stored.gradient()))
        return self._optimizer.rescale_grad * after / before if before else self._scale


def remembers_rows(rule: Selection, weight: SeededWeight) -> bool:
    """Whether a weight's lookups are summed from one selection to the next."""
    return rule.sums_lookups and weight.pool == "rows" and weight.is_ready and weight.slice.movable


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
