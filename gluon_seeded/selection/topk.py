"""The best few of a stream of scores, in memory that is proportional to the few."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ..kernels import TILE, position_dtype, spans
from .rule import Tracked


class TopK:
    """Keeps the `count` highest scores above `floor`. Of equal scores, the earliest stay.

    Each score belongs to an owner, a weight's number in its pool, and carries some columns.

    >>> best = TopK(3)
    >>> best.offer(0, np.array([5.0, 1.0, 2.0]), lambda hits: [hits])
    >>> best.offer(1, np.array([2.0, 9.0]), lambda hits: [hits])
    >>> best.trim(3)
    >>> best.column(0), best.column(1)
    (array([0, 2]), array([1]))
    """

    def __init__(self, count: int, floor: float = -np.inf) -> None:
        self._count, self._floor = count, floor
        self._chunks: list[tuple[int, list[np.ndarray]]] = []
        self._held = 0

    def __len__(self) -> int:
        return self._held

    def offer(
        self, owner: int, scores: np.ndarray, columns: Callable[[np.ndarray], list[np.ndarray]]
    ) -> None:
        """Consider a vector of scores. `columns` describes those at some indices of it."""
        above = scores > self._floor
        if np.count_nonzero(above) > 8 * self._count > 0:
            # The count-th best of a sample is no better than the count-th best of all.
            sample = scores[:: len(scores) // (3 * self._count)]
            above &= scores >= np.partition(sample, -self._count)[-self._count]
        hits = np.flatnonzero(above)
        if len(hits):
            self._chunks.append((owner, [scores[hits], *columns(hits)]))
            self._held += len(hits)
        if self._held > self._count * 3 // 2 and not self._thin():
            self.trim(self._count)

    def _thin(self) -> bool:
        """Drop most of the surplus, by a floor that a sample suggests. False if it is no good."""
        if self._count < TILE // 8:
            return False
        sample = np.sort(np.concatenate([columns[0][::64] for _, columns in self._chunks]))
        floor = sample[int(len(sample) * (1 - 1.05 * self._count / self._held))]
        masks = [columns[0] > floor for _, columns in self._chunks]
        if sum(map(np.count_nonzero, masks)) < self._count:
            return False
        self._floor = floor
        self._keep(masks)
        return self._held <= self._count * 3 // 2

    def trim(self, count: int) -> None:
        """Keep exactly the best `count`, or all if there are fewer."""
        if self._held <= count:
            return
        scores = self.scores()
        scores.partition(-count)
        self._floor = scores[-count] if count else np.inf
        ties = count - np.count_nonzero(scores > self._floor)
        masks = [columns[0] > self._floor for _, columns in self._chunks]
        for (_, columns), mask in zip(self._chunks, masks):
            tied = np.flatnonzero(columns[0] == self._floor)[:ties]
            mask[tied] = True
            ties -= len(tied)
        self._keep(masks)

    def _keep(self, masks: list[np.ndarray]) -> None:
        for (_, columns), mask in zip(self._chunks, masks):
            kept = mask.nonzero()[0]
            columns[:] = [column.take(kept) for column in columns]
        self._chunks = [chunk for chunk in self._chunks if len(chunk[1][0])]
        self._held = sum(len(columns[0]) for _, columns in self._chunks)

    def scores(self) -> np.ndarray:
        return np.concatenate([columns[0] for _, columns in self._chunks] or [np.empty(0)])

    def column(self, owner: int, number: int = 0) -> np.ndarray:
        """One of an owner's columns, in the order of the stream."""
        parts = [columns[1 + number] for who, columns in self._chunks if who == owner]
        return np.concatenate(parts or [np.empty(0, np.int64)])

    def offer_entries(self, owner: int, worth: np.ndarray) -> None:
        """Consider a weight's entries for dropping: the least `worth` first. Infinity is spared."""
        for part in spans(0, len(worth), TILE // 4):
            first = part.start
            self.offer(owner, -worth[part], lambda hits: [(hits + first).astype(np.int32)])  # noqa: B023


def positions_in(weight: Tracked, rows: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The flat positions in a weight of flat indices into one of its tiles."""
    height, width = weight.shape
    if rows[-1] - rows[0] + 1 == len(rows):
        positions = hits + rows[0] * width
    else:
        positions = rows[hits // width] * width + hits % width
    return positions.astype(position_dtype(height * width))
