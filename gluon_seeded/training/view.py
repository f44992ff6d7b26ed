"""A weight and its table, as a selection rule sees them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .. import kernels
from ..core.columns import PART, no_deltas
from ..selection import Tracked
from ..selection.rule import Nominees, Search
from .entries import Entries
from .gradient import Gradient
from .nominees import Nominated


@dataclass
class View:
    """A `Streamed` weight. Without a `gradient` it serves only to rank the entries."""

    entries: Entries
    learning_rate: float = 0.0
    gradient: Gradient | None = None
    nominated: Nominated | None = None

    @property
    def name(self) -> str:
        return self.entries.weight.name

    @property
    def shape(self) -> tuple[int, int]:
        w = self.entries.weight.slice.matrix
        return w.rows, w.cols

    @property
    def is_table(self) -> bool:
        return self.entries.weight.pool == "rows"

    @property
    def count(self) -> int:
        move = self.gradient and self.gradient.move
        return move.count if move else len(self.entries)

    @property
    def search(self) -> Search | None:
        return self.gradient if self.gradient and self.gradient.can_be_searched else None

    def tiles(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self.gradient.tiles() if self.gradient else iter(())

    def parts(self) -> Iterator[Tracked]:
        w, start = self.entries.weight.slice.matrix, 0
        while start < len(w.delta):
            stop = min(start + PART, len(w.delta))
            if self.is_table:
                last = stop - 1 if w.positions is None else int(w.positions[stop - 1])
                stop = int(w.entries_before(np.array((last // w.cols + 1) * w.cols)))
            yield self._part(slice(start, stop))
            start = stop

    def nominee_parts(self) -> Iterator[Nominees]:
        if self.nominated is not None:
            yield from self.nominated.parts(self.entries.weight.slice.matrix)

    def take_nominees(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        w = self.entries.weight.slice.matrix
        if self.nominated is None:
            return np.empty(0, w.position_dtype)
        self.nominated = self.nominated.consume(w, masks)
        return self.nominated.positions.to_numpy(w.position_dtype)

    def whole(self) -> Tracked:
        """For a user's rule: every array in full, and in float32."""
        w = self.entries.weight.slice.matrix
        nominees = None if self.nominated is None else self.nominated.whole(w)
        return replace(self._part(slice(0, len(w.delta))), nominees=nominees, search=self.search)

    def _part(self, span: slice) -> Tracked:
        entries, w = self.entries, self.entries.weight.slice.matrix
        learned = w.delta[span]
        if "decayed" in entries.columns:
            # Decay alone drives a delta towards minus the seeded value. That is not importance.
            seeded = np.empty_like(learned)
            bare = w._replace(delta=no_deltas(len(w.delta)))
            learned = (
                learned + kernels.tracked_values(bare, seeded, span.start) * entries.decayed()[span]
            )
        positions = np.arange(span.start, span.stop) if w.positions is None else w.positions[span]
        return Tracked(
            self.name,
            self.shape,
            read_only(positions),
            read_only(learned),
            read_only(entries.ages[span]),
            self.learning_rate,
            self.is_table,
            self.gradient.tiles if self.gradient else self.tiles,
            mean_square=entries.mean_square(span) if entries.has_mean_square else None,
        )


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
