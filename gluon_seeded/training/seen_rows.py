"""An embedding's gradient in the rows that were looked up, summed between selections."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ..core import Matrix
from ..core.columns import PART, Column, Format
from ..core.sources import Source
from ..kernels import TILE, spans


class SeenRows(Source):
    """It holds twice as many values as the table tracks, or a tile.

    When it is half as large again, the faintest rows go. Each row has a slot in one column.
    """

    rows: np.ndarray

    def __init__(self, cols: int, format: Format) -> None:
        self.rows, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)
        self._cols, self._sums = cols, Column.zeros(format, 0)

    def add(self, w: Matrix, rows: np.ndarray, tile: np.ndarray, key: int) -> None:
        """Add a tile, whose rows are distinct and sorted."""
        limit = max(1, max(2 * len(w.delta), TILE) // w.cols)
        self.merge(rows, tile, key, limit * 3 // 2)
        if len(self.rows) > limit * 3 // 2:
            self._keep_strongest(limit)

    def merge(self, rows: np.ndarray, tile: np.ndarray, key: int, expected: int = 0) -> None:
        """`add`, with no limit. Room is mapped for the `expected` count of rows at once."""
        places = self.rows.searchsorted(rows)
        is_new = np.ones(len(rows), bool)
        if len(self.rows):
            is_new = self.rows.take(places, mode="clip") != rows
        held, count = len(self.rows), np.count_nonzero(is_new)
        if (held + count) * self._cols > len(self._sums.values):
            room = max(expected, held) * self._cols + max(tile.size, TILE)
            old, self._sums = self._sums, Column.zeros(self._sums.format, room)
            self._sums.values[: held * self._cols] = old.values[: held * self._cols]
        if count:
            self._grid()[held : held + count] = 0
            self.rows = np.insert(self.rows, places[is_new], rows[is_new])
            self._slots = np.insert(self._slots, places[is_new], np.arange(held, held + count))
        slots = self._slots[self.rows.searchsorted(rows)]
        total = Column(self._sums.format, np.empty(tile.size, self._sums.format.dtype))
        total.write(slice(None), (self._read(slots) + tile).reshape(-1), key)
        self._grid()[slots] = total.values.reshape(tile.shape)

    def add_to(self, w: Matrix, rows: np.ndarray, tile: np.ndarray) -> None:
        ours = slice(*np.searchsorted(self.rows, [rows[0], rows[-1] + 1]))
        tile[np.searchsorted(rows, self.rows[ours])] += self._read(self._slots[ours])

    def conformed(self, format: Format) -> SeenRows:
        if self._sums.format != format:
            self._sums = self._sums.converted(format)
        return self

    def held_bytes(self) -> dict[str, int]:
        sums = len(self.rows) * self._cols * self._sums.values.itemsize
        return {"seen rows": self.rows.nbytes + self._slots.nbytes, "seen sums": sums}

    def describe(self, add: Callable[[np.ndarray], int]) -> dict[str, Any]:
        """Its keys in a file's header. `add` stores an array."""
        return {"evidence": [add(self.rows), add(self._grid()[self._slots])]}

    def _grid(self) -> np.ndarray:
        values = self._sums.values
        return values[: len(values) // self._cols * self._cols].reshape(-1, self._cols)

    def _read(self, slots: np.ndarray) -> np.ndarray:
        part = Column(self._sums.format, self._grid()[slots].reshape(-1))
        return part.read().reshape(-1, self._cols)

    def _keep_strongest(self, count: int) -> None:
        strengths, height = np.empty(len(self.rows), np.float32), PART // self._cols
        for span in spans(0, len(self.rows), height):
            sums = self._read(self._slots[span])
            strengths[span] = np.einsum("ij,ij->i", sums, sums)
        kept = np.sort(np.argsort(-strengths, kind="stable")[:count])
        self.rows, self._slots = self.rows[kept], self._slots[kept]
        # Those past the first `count` slots fill the holes.
        late, holes = (
            np.flatnonzero(self._slots >= count),
            np.setdiff1d(np.arange(count), self._slots),
        )
        for span in spans(0, len(late), height):
            self._grid()[holes[span]] = self._grid()[self._slots[late[span]]]
        self._slots[late] = holes
