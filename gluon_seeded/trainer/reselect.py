"""A reselection: show each pool to the rule, check its answer, and move the arena."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mxnet.optimizer import Optimizer

from .. import kernels
from .._mx import arrays
from .._mx import trainer as private
from ..distributed import Cluster
from ..kernels import TILE, spans
from ..selection import Selection, Tracked, moves
from ..weight import SeededWeight
from .arena import Arena, Member


class Reselection:
    """One step's choice of positions. `scale` takes a raw gradient to the optimizer's."""

    def __init__(
        self, arena: Arena, optimizer: Optimizer, cluster: Cluster | None, scale: float
    ) -> None:
        self._arena, self._optimizer, self._cluster, self._scale = arena, optimizer, cluster, scale

    def run(self, rule: Selection, step: int, members: Sequence[Member]) -> None:
        """Nothing moves until every pool's swaps have been checked."""
        pools: dict[object, list[Member]] = {}
        for member in members:
            # A rate of zero freezes a weight, and dropping an entry would change it.
            if member.weight.slice.movable and private.rates(self._optimizer, member.index)[0]:
                alone = rule.per_layer or member.weight.pool != "shared"
                pools.setdefault(member if alone else None, []).append(member)
        self._arena.tidy()
        planned = {w: move for pool in pools.values() for w, move in self._plan(rule, step, pool)}
        for member in members:
            member.weight.capture.clear()
        if planned:
            self._arena.tidy()
            self._arena.move(planned)
            planned.clear()
            self._arena.tidy()

    def _plan(
        self, rule: Selection, step: int, pool: list[Member]
    ) -> Iterator[tuple[SeededWeight, moves.Move]]:
        tracked = [self._tracked(member, rule.needs_exact_scale) for member in pool]
        for member, move in zip(pool, moves.plan(rule, tracked, rule.select(step, tracked))):
            if not (move.kept.all() and move.is_old.all()):
                yield member.weight, move

    def _tracked(self, member: Member, exact: bool) -> Tracked:
        weight, history = member.weight, self._arena.history(member)
        w = weight.slice.matrix
        assert w.positions is not None
        learned = w.delta
        if history.decayed is not None:
            # Decay alone drives a delta towards minus the seeded value. That is not importance.
            seeded = kernels.tracked_values(w._replace(delta=np.zeros_like(w.delta)))
            learned = w.delta + seeded * history.decayed
        return Tracked(
            weight.name,
            (w.rows, w.cols),
            _read_only(w.positions),
            _read_only(learned),
            _read_only(history.ages),
            private.rates(self._optimizer, member.index)[0],
            weight.pool == "rows",
            partial(self._tiles, weight, self._observed_scale(weight) if exact else self._scale),
        )

    def _observed_scale(self, weight: SeededWeight) -> float:
        """The scale, given that the user may have scaled the slice's gradient, as clipping does."""
        stored = weight.slice
        original = np.zeros(len(stored), np.float32)
        for source in weight.capture.sources():
            source.sample(stored.matrix, original)
        before, after = (
            np.abs(g).sum(dtype=float) for g in (original, arrays.writable(stored.grads[0]))
        )
        return self._optimizer.rescale_grad * after / before if before else self._scale

    def _tiles(self, weight: SeededWeight, scale: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        w, sources = weight.slice.matrix, weight.capture.sources()
        # Only the rows that some use touched, unless a use touches them all.
        used = [source.rows for source in sources if source.rows is not None]
        touched = np.unique(np.concatenate([np.empty(0, np.int64), *used]))
        everywhere = len(used) < len(sources)
        if self._cluster is not None:
            everywhere, touched = self._cluster.unite_rows(everywhere, touched)

        count = w.rows if everywhere else len(touched)
        buffer = np.empty((min(count, max(1, TILE // w.cols)), w.cols), np.float32)
        limit = self._optimizer.clip_gradient or 0  # a negative one means no clipping too
        for span in spans(0, count, len(buffer)):
            rows = np.arange(span.start, span.stop) if everywhere else touched[span]
            tile = buffer[: len(rows)]
            tile[:] = 0
            for source in sources:
                source.add_to(w, rows, tile)
            if self._cluster is not None:
                self._cluster.add_up(tile.reshape(-1))
            tile *= scale
            if not is_finite(tile):
                raise FloatingPointError(
                    f"The gradient of {weight.name} is NaN or infinite at an untracked position. "
                    "The step's update was applied, and no position was changed."
                )
            if limit > 0:
                np.clip(tile, -limit, limit, out=tile)
            tile.reshape(-1)[w.entries_in_rows(rows)[1]] = 0
            yield rows, tile


def is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
