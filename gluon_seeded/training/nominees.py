"""The gradient at the positions that a rule has nominated, summed between selections."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import numpy as np

from .. import kernels
from ..core import Matrix, watch
from ..core.columns import Column, Format
from ..core.gaps import Gaps
from ..selection.rule import Nominees
from ..weight.storage import Slice
from .workers import Cluster


class Nominated:
    """A table like `Entries`, whose columns are "sums" and "squares"."""

    def __init__(self, positions: Gaps, sums: Column, squares: Column, steps: int) -> None:
        self.positions, self.steps = positions, steps
        self.columns = {"sums": sums, "squares": squares}
        self.watch = watch.Watch(positions, sums.format)
        """For the weight's slice, where backward finds it."""

    @classmethod
    def start(cls, positions: Gaps, format: Format) -> Nominated:
        sums, squares = (Column.zeros(format, positions.size) for _ in range(2))
        return cls(positions, sums, squares, 0)

    def conformed(self, format: Format) -> Nominated:
        """Itself, or if an older file has left it in another format, a copy in this one."""
        if self.columns["sums"].format == format:
            return self
        sums, squares = (column.converted(format) for column in self.columns.values())
        return Nominated(self.positions, sums, squares, self.steps)

    def add_step(self, weight: Slice, scale: float, cluster: Cluster | None, key: int) -> None:
        """Count what backward has left. `scale` takes the slice's gradient to the optimizer's."""
        sums, squares = (column.values for column in self.columns.values())
        before = self.watch.probes(weight.matrix)
        for span, gradient in self.watch.parts(weight.matrix):
            if cluster is not None:
                message = np.concatenate([gradient, before[: 0 if span.start else None]])
                cluster.add_up(message)
                gradient, before = np.split(message, [len(gradient)])
            # These show how much clipping, the trainer's or the user's, has scaled the gradient.
            if not span.start and (raw := abs(before).sum()) > 0:
                scale *= abs(watch.probes(weight.gradient())).sum() / raw
            own = (key + span.start) % 2**32
            kernels.accumulate(gradient, scale, squares[span], sums=sums[span], key=own)
        self.watch.clear()
        self.steps += 1

    def exclude_tracked(self, w: Matrix) -> None:
        """Mark those that the weight tracks by now, as headroom may, so that they cannot grow."""
        for span, positions in self.positions.parts(w.position_dtype):
            assert w.positions is not None
            near = w.positions[slice(*w.entries_before(positions[[0, -1]] + np.array([0, 1])))]
            places = positions.searchsorted(near)
            places = places.compress(positions.take(places) == near) + span.start
            self.columns["squares"].write(places, np.full(len(places), np.inf, np.float32), 0)

    def parts(self, w: Matrix) -> Iterator[Nominees]:
        sums, squares = self.columns.values()
        for span, positions in self.positions.parts(w.position_dtype):
            yield Nominees(positions, sums.read(span), squares.read(span), self.steps)

    def whole(self, w: Matrix) -> Nominees:
        """Those that are untracked, and whose gradient has stayed finite."""
        sums, squares = (column.read() for column in self.columns.values())
        positions, free = self.positions.to_numpy(w.position_dtype), np.isfinite(squares)
        return Nominees(positions[free], sums[free], squares[free], self.steps)

    def among(self, w: Matrix, chosen: np.ndarray) -> Nominated:
        """A smaller table, of those that are free to grow and are among these sorted positions."""
        found = Nominated.start(Gaps.of(chosen), self.columns["sums"].format)
        is_found = np.zeros(len(chosen), bool)
        for span, positions in self.positions.parts(w.position_dtype):
            first, end = (
                chosen.searchsorted(positions[0]),
                chosen.searchsorted(positions[-1], "right"),
            )
            places = positions.searchsorted(chosen[first:end])
            is_found[first:end] = positions.take(places) == chosen[first:end]
            for name, column in self.columns.items():
                found.columns[name].values[first:end] = column.values[span].take(places)
        missing = np.flatnonzero(~is_found)
        found.columns["squares"].write(missing, np.full(len(missing), np.inf, np.float32), 0)
        found.steps = self.steps
        return found

    def held_bytes(self) -> dict[str, int]:
        sizes = {f"nominee {name}": column.values.nbytes for name, column in self.columns.items()}
        return {"nominee position": self.positions.nbytes, **sizes}

    def describe(self, add: Callable[[np.ndarray], int]) -> dict[str, Any]:
        """Its keys in a file's header. `add` stores an array."""
        arrays = {name: add(column.values) for name, column in self.columns.items()}
        gaps, far = map(add, self.positions)
        return {"nominees": {"gaps": gaps, "far": far, **arrays, "steps": self.steps}}
