"""A base that is generated from a seed."""

from __future__ import annotations

import numpy as np

from ..kernels import generator
from .base import Base, Record
from .tensors import Find


class Seeded(Base):
    """Values from the generator: uniform, normal, or all equal to `scale`."""

    KINDS = generator.CONSTANT, generator.UNIFORM, generator.NORMAL
    versions = 1, 2, 4
    scale: float

    def __init__(self, kind: int, seed: int, scale: float) -> None:
        self.kind, self.seed, self.scale = self.native = kind, seed, scale
        self.level = scale if kind == generator.CONSTANT or not scale else None

    @classmethod
    def constant(cls, value: float, seed: int = 0) -> Seeded:
        return cls(generator.CONSTANT, seed, value)

    def fill(self, start: int, out: np.ndarray) -> None:
        generator.values_from(self.seed, self.kind, self.scale, start, out)

    def gather(self, positions: np.ndarray, out: np.ndarray) -> None:
        generator.values_at(self.seed, self.kind, self.scale, positions, out)

    def with_scale(self, scale: float) -> Seeded:
        return Seeded(self.kind, self.seed, scale)

    def record(self) -> Record:
        return Record(self.kind, self.seed, self.scale, version=1)

    @classmethod
    def from_record(
        cls, record: Record, shape: tuple[int, ...], find: Find | None
    ) -> tuple[Seeded, int]:
        return cls(record.kind, record.seed, record.scale), 0
