"""The kinds of base, each a `kernels.Base`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..kernels import generator


class Seeded(NamedTuple):
    """Values from the generator: uniform, normal, or all equal to `scale`."""

    kind: int
    seed: int
    scale: float

    @classmethod
    def constant(cls, value: float, seed: int = 0) -> Seeded:
        return cls(generator.CONSTANT, seed, value)

    @property
    def level(self) -> float | None:
        return self.scale if self.kind == generator.CONSTANT or not self.scale else None

    def fill(self, start: int, out: np.ndarray) -> None:
        generator.values_from(self.seed, self.kind, self.scale, start, out)

    def gather(self, positions: np.ndarray, out: np.ndarray) -> None:
        generator.values_at(self.seed, self.kind, self.scale, positions, out)
