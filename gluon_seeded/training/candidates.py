"""What the steps since the last selection have shown of untracked positions, in O(k) memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Union

import numpy as np

from .. import kernels
from ..core import Matrix
from ..core.sources import Rows
from ..kernels import TILE
from ..selection.rule import Nominees
from ..weight.storage import Slice
from .workers import Cluster

_PROBES = 64


class Watch:
    """The gradient at positions that a rule has nominated, summed over steps."""

    def __init__(self, positions: np.ndarray, sums: np.ndarray, squares: np.ndarray, steps: int):
        self.positions, self.sums, self.squares, self.steps = positions, sums, squares, steps
        self._probed: tuple[np.ndarray | None, np.ndarray, np.ndarray] | None = None

    @classmethod
    def start(cls, w: Matrix, nominated: np.ndarray) -> Watch:
        # The stable sort merges runs that are in order, as these usually are.
        both = np.concatenate([nominated, _probes(w)[0]]).astype(w.position_dtype)
        both.sort(kind="stable")
        positions = both[np.r_[True, both[1:] != both[:-1]]]
        sums, squares = np.zeros((2, len(positions)), np.float32)
        return cls(positions, sums, squares, 0)

    def add_step(self, weight: Slice, scale: float, cluster: Cluster | None) -> None:
        """Count what backward has left. `scale` takes the slice's gradient to the optimizer's."""
        watched, parts = weight.watched, []
        if watched is not None and watched.matrix.positions is self.positions:
            parts = [watched.gradient(n) for n, fresh in enumerate(watched.freshness()) if fresh]
        gradient = parts[0] if parts else np.zeros(len(self.positions), np.float32)
        for part in parts[1:]:
            gradient += part
        if cluster is not None:
            cluster.add_up(gradient)
        # A few tracked positions are watched too. They show how much clipping, the trainer's or
        # the user's own, has scaled the slice's gradient.
        if self._probed is None or self._probed[0] is not weight.matrix.positions:
            probes, entries = _probes(weight.matrix)
            places = np.searchsorted(self.positions, probes)
            found = self.positions.take(places, mode="clip") == probes
            self._probed = weight.matrix.positions, places[found], entries[found]
        _, places, entries = self._probed
        raw = abs(gradient[places]).sum()
        if raw > 0:
            scale *= abs(weight.gradient()[entries]).sum() / raw
        kernels.accumulate(gradient, scale, self.squares, sums=self.sums)
        for replica in range(len(weight.contexts)) if weight.grad_req == "add" and watched else []:
            watched.gradient(replica)[:] = 0  # type: ignore[union-attr]
        self.steps += 1

    def nominees(self, w: Matrix) -> Nominees:
        """Those that are still untracked, and whose gradient has stayed finite."""
        free = ~w.tracks(self.positions) & np.isfinite(self.squares)
        return Nominees(self.positions[free], self.sums[free], self.squares[free], self.steps)

    def arrays(self) -> list[np.ndarray]:
        return [self.positions.astype(np.int64), self.sums, self.squares, np.array([self.steps])]


def _probes(w: Matrix) -> tuple[np.ndarray, np.ndarray]:
    entries = np.arange(0, len(w.delta), len(w.delta) // _PROBES + 1)
    return entries if w.positions is None else w.positions[entries], entries


class SeenRows:
    """A table's gradient in the rows that were looked up, summed over steps.

    It holds twice as many values as the table tracks, or a tile. Past that, the faintest rows go.
    """

    def __init__(self, ids: np.ndarray, sums: np.ndarray) -> None:
        self._parts, self._held = [(ids, sums)], len(ids)

    def add_step(self, w: Matrix, tiles: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        for rows, tile in tiles:
            self._parts.append((rows, tile.copy()))
            self._held += len(rows)
        limit = max(1, max(2 * len(w.delta), TILE) // w.cols)
        if self._held > 2 * limit:
            total = self.source()
            kept = np.sort(
                np.argsort(-np.einsum("ij,ij->i", total.sums, total.sums), kind="stable")[:limit]
            )
            self._parts, self._held = [(total.rows[kept], total.sums[kept])], len(kept)

    def source(self) -> Rows:
        return Rows(*self.arrays())

    def arrays(self) -> list[np.ndarray]:
        return [np.concatenate(column) for column in zip(*self._parts)]


Candidates = Union[Watch, SeenRows]


def restored(w: Matrix, parts: list[np.ndarray]) -> Candidates:
    """Check what `arrays` gave. Anything else raises ValueError."""
    numbers, values = parts[0], parts[1:3]
    is_watch = len(parts) == 4
    shape = numbers.shape if is_watch else (len(numbers), w.cols)
    sound = numbers.dtype == np.int64 and numbers.ndim == 1 and len(parts) in (2, 4)
    if not sound or any(a.dtype != np.float32 or a.shape != shape for a in values):
        raise ValueError("its gradients of untracked positions have the wrong shape")
    inside = ((numbers >= 0) & (numbers < (w.size if is_watch else w.rows))).all()
    if not inside or (is_watch and not (len(numbers) and (np.diff(numbers) > 0).all())):
        raise ValueError("its untracked positions are out of range, or out of order")
    if not is_watch:
        return SeenRows(numbers, values[0])
    return Watch(
        numbers.astype(w.position_dtype), values[0].copy(), values[1].copy(), int(parts[3][0])
    )
