"""A base that is a tensor in a file, such as a pretrained model's."""

from __future__ import annotations

import functools

import numpy as np

from ..kernels import TILE, spans
from ..kernels.interface import Stream
from .base import Base, InMemory, Record
from .tensors import DIGEST_BYTES, Find, Tensor


class Stored(Base):
    """With `is_transposed`, the file holds the weight's transpose."""

    KIND = 3
    versions = 3, 4
    tensor: Tensor

    def __init__(self, tensor: Tensor, is_transposed: bool, seed: int) -> None:
        self.tensor, self.seed = tensor, seed
        self.rows = tensor.shape[-1 if is_transposed else 0]
        self.transposed = Stored(tensor, False, seed) if is_transposed else None

    @functools.cached_property
    def stream(self) -> Stream | None:  # type: ignore[override]
        kind = InMemory.KINDS.get(self.tensor.dtype)
        return None if self.transposed or kind is None else Stream(kind, self.tensor.read_with)

    def page(self, start: int, count: int) -> InMemory:
        if not self.transposed:
            return InMemory(self.tensor.read(start, count))
        cols, rows = self.tensor.shape
        first, last = start // cols, -(-(start + count) // cols)
        values = np.empty((last - first, cols), self.tensor.dtype)
        for span in spans(0, cols, 8 * TILE // rows):
            part = self.tensor.read(span.start * rows, (span.stop - span.start) * rows)
            values[:, span] = part.reshape(-1, rows)[:, first:last].T
        return InMemory(values.reshape(-1)[start - first * cols :][:count])

    def fill(self, start: int, out: np.ndarray) -> None:
        self.page(start, len(out)).fill(0, out)

    def gather(self, positions: np.ndarray, out: np.ndarray) -> None:
        """Positions that are near each other in the file are read together."""
        places = positions.astype(np.int64)
        if self.transposed:
            cols, rows = self.tensor.shape
            places = places % cols * rows + places // cols
        order = np.argsort(places, kind="stable")
        places = places[order]
        edges = np.flatnonzero(np.diff(places // (2 * TILE), prepend=-1, append=-1))
        for first, end in zip(edges, edges[1:]):
            start, found = int(places[first]), np.empty(end - first, np.float32)
            near = InMemory(self.tensor.read(start, int(places[end - 1]) - start + 1))
            near.gather(places[first:end] - start, found)
            out[order[first:end]] = found

    def is_multiple_of(self, other: Base) -> bool:
        """Its seed gives only positions."""
        return other.tensor is self.tensor and bool(other.transposed) == bool(self.transposed)

    def record(self) -> Record:
        version = 3 if self.tensor.dtype in InMemory.KINDS else 4
        return Record(self.KIND, self.seed, 1.0, self.tensor.digest, bool(self.transposed), version)

    @classmethod
    def from_record(
        cls, record: Record, shape: tuple[int, ...], find: Find | None
    ) -> tuple[Stored, int]:
        if len(record.data) < DIGEST_BYTES:
            raise ValueError("it is cut short")
        if find is None:
            raise ValueError("it is a fine-tune, and needs its base")
        step = -1 if record.is_transposed else 1
        tensor = find(bytes(record.data[:DIGEST_BYTES]), shape[::step])
        own = tensor.shape[::step]
        is_grown = not record.is_transposed and own[1:] == shape[1:] and () < own < shape
        if own != shape and not is_grown:
            raise ValueError(f"its shape {shape} is not its base's")
        return cls(tensor, record.is_transposed, record.seed), DIGEST_BYTES
