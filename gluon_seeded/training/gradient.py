"""A weight's whole gradient in one step, which exists only a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .. import kernels
from ..core import Matrix
from ..core.sources import Source
from ..kernels import TILE, ordered, spans
from ..kernels.generator import scatter
from ..selection.moves import Move
from .workers import Cluster


@dataclass(frozen=True)
class Gradient:
    """`scale` times the sum of `sources`, over all workers, clipped, plus that of `earlier` steps.

    It is zero at the positions that `w` has, or will have after `move`.
    """

    name: str
    w: Matrix
    sources: list[Source]
    scale: float
    limit: float
    """The optimizer's `clip_gradient`, or 0."""
    cluster: Cluster | None
    earlier: Source | None = None
    move: Move | None = None

    def tiles(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `Tracked.tiles` describes them."""
        for rows, tile in self._raw(TILE):
            self._finish(tile)
            if self.earlier is not None:
                self.earlier.add_to(self.w, rows, tile)
            self._clear_tracked(rows, tile)
            yield rows, tile

    @property
    def can_be_searched(self) -> bool:
        """Whether `probe` and `peaks` work, and are faster than `tiles`."""
        is_local = self.cluster is None and self.earlier is None and self.scale > 0
        return is_local and all(source.rows is None for source in self.sources)

    def probe(self, count: int) -> np.ndarray:
        """Its sizes at so many scattered positions."""
        values, positions = np.zeros(count, np.float32), scatter(0, count, self.w.size)
        probes = self.w.untouched(positions)
        for source in self.sources:
            source.sample(probes, values)
        tracked = np.flatnonzero(self.w.tracks(positions))
        if self.move is not None:
            tracked = tracked[self.move.keeps(self.w.entries_before(positions[tracked]))]
            values[self.w.untouched(self.move.grow).tracks(positions)] = 0
        values[tracked] = 0
        return np.abs(self._finish(values))

    def peaks(self, floor: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions and sizes of all that is above `floor`, and of a little more, in order."""
        w = self.w
        # Larger tiles take fewer calls. They may grow with the entries, and as the hits get rarer.
        by_density = min(4, w.size // (20 * len(w.delta)) or 1) * TILE
        for rows, tile in self._raw(min(max(by_density, len(w.delta) // 8), 16 * TILE)):
            self._clear_tracked(rows, tile)
            flat = tile.reshape(-1)
            hits = kernels.peaks(flat, 0.999 * floor / self.scale)
            positions = hits.astype(w.position_dtype) + w.position_dtype(rows[0] * w.cols)
            yield positions, np.abs(self._finish(flat.take(hits)))

    def _clear_tracked(self, rows: np.ndarray, tile: np.ndarray) -> None:
        flat, (entries, places) = tile.reshape(-1), self.w.entries_in_rows(rows)
        if self.move is not None:
            places = ordered.chosen(places, self.move.keeps(entries))
            flat[self.w.untouched(self.move.grow).entries_in_rows(rows)[1]] = 0
        flat[places] = 0

    def _raw(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        w, sources = self.w, self.sources
        # Only the rows that some use touched, unless a use touches them all.
        used = [source.rows for source in sources if source.rows is not None]
        everywhere = len(used) < len(sources)
        used += [] if self.earlier is None or self.earlier.rows is None else [self.earlier.rows]
        touched = np.unique(np.concatenate([np.empty(0, np.int64), *used]))
        if self.cluster is not None:
            everywhere, touched = self.cluster.unite_rows(everywhere, touched)

        count, height = w.rows if everywhere else len(touched), max(1, size // w.cols)
        height = height // 6 * 6 or height  # the kernels' blocks have six rows
        buffer = np.empty((min(count, height), w.cols), np.float32)
        for span in spans(0, count, len(buffer)):
            rows = np.arange(span.start, span.stop) if everywhere else touched[span]
            tile = buffer[: len(rows)]
            if sources:
                sources[0].write_to(w, rows, tile)
            else:
                tile[:] = 0
            for source in sources[1:]:
                source.add_to(w, rows, tile)
            if self.cluster is not None:
                self.cluster.add_up(tile.reshape(-1))
            yield rows, tile

    def _finish(self, values: np.ndarray) -> np.ndarray:
        values *= self.scale
        if not kernels.is_finite(values):
            raise FloatingPointError(
                f"The gradient of {self.name} is NaN or infinite at an untracked position. "
                "The step's update was applied, and no position was changed."
            )
        return np.clip(values, -self.limit, self.limit, out=values) if self.limit > 0 else values
