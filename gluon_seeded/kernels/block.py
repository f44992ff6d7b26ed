"""A base whose values are in memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = 3, 4, 5  # after the generator's kinds


class Block(NamedTuple):
    kind: int
    values: np.ndarray
    """A vector of float32, or of the 16 bits of a narrower type."""

    @classmethod
    def of(cls, values: np.ndarray, kind: int) -> Block:
        return cls(kind, values if kind == FLOAT32 else values.view(np.uint16))

    @property
    def level(self) -> None:
        return None

    def floats(self, index: slice | np.ndarray = slice(None)) -> np.ndarray:
        part = self.values[index]
        if self.kind == BFLOAT16:
            return (part.astype(np.uint32) << 16).view(np.float32)
        return part if self.kind == FLOAT32 else part.view(np.float16).astype(np.float32)

    def fill(self, start: int, out: np.ndarray) -> None:
        out[:] = self.floats(slice(start, start + len(out)))

    def gather(self, positions: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.floats(positions)
