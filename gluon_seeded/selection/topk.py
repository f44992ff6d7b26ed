"""The best few of a stream of scores that can be read only once, in memory for those few."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ..core.gaps import Gaps
from ..kernels import ordered, position_dtype
from .ranking import cut_at
from .rule import Streamed

_TOP = 255


class TopK:
    """Keeps the positions of the `count` largest sizes above `floor`. Of equal ones, the earliest.

    Each belongs to an owner, a weight's number in its pool. With `is_coarse`, sizes that agree in
    their first eight bits count as equal and take two bytes, or one if there is a `floor`.

    >>> best = TopK(3)
    >>> best.offer(0, np.float32([5, 1, 2]), lambda hits: hits)
    >>> best.offer(1, np.float32([2, -9]), lambda hits: hits)
    >>> best.trim(3)
    >>> best.positions(0).to_numpy(), best.positions(1).to_numpy(), best.values(1)
    (array([0, 2]), array([1]), array([-9.], dtype=float32))
    """

    def __init__(self, count: int, floor: float = 0.0, is_coarse: bool = False) -> None:
        self._count, self._floor = count, np.float32(floor)
        self._shift = 16 if is_coarse else 0
        self._least = int(self._floor.view(np.uint32)) >> self._shift if is_coarse else 0
        self.is_saturated = False
        """Whether sizes were so far above `floor` that one byte could not rank them."""
        self._chunks: list[tuple[int, np.ndarray, Gaps]] = []
        """An owner, and the bits and positions of some of its values."""
        self._held = 0

    def __len__(self) -> int:
        return self._held

    def offer(
        self, owner: int, values: np.ndarray, locate: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Consider a vector. `locate` gives the positions of indices into it, which must rise."""
        sizes = np.abs(values)
        above = sizes > self._floor
        if np.count_nonzero(above) > 8 * self._count > 0:
            # The count-th best of a sample is no better than the count-th best of all.
            sample = sizes[:: len(sizes) // (3 * self._count)]
            least = np.partition(sample, -self._count)[-self._count]
            above &= sizes.view(np.uint32) >= least.view(np.uint32) >> self._shift << self._shift
        hits = np.flatnonzero(above)
        if len(hits):
            self._chunks.append((owner, self._stored(values.take(hits)), Gaps.of(locate(hits))))
            self._held += len(hits)
        if self._held > self._count * 3 // 2:
            self.trim(self._count)

    def trim(self, count: int) -> None:
        """Keep exactly the best `count`, or all if there are fewer."""
        if self._held <= count:
            return
        surplus, width = self._held - count, 8 if self._least else 31 - self._shift
        cut = cut_at(
            surplus - 1,
            lambda: (self._keys(bits) for _, bits, _ in self._chunks),
            self._held,
            width,
        )
        ties = cut.below + cut.equal - surplus
        self.is_saturated |= self._least > 0 and cut.key == _TOP
        self._floor = np.uint32(((self._least + cut.key + 1) << self._shift) - 1).view(np.float32)
        for number, (owner, bits, positions) in enumerate(self._chunks):
            keys = self._keys(bits)
            mask, tied = keys > cut.key, np.flatnonzero(keys == cut.key)[:ties]
            mask[tied], ties = True, ties - len(tied)
            self._chunks[number] = owner, ordered.chosen(bits, mask), positions.chosen(mask)
        self._chunks, self._held = [chunk for chunk in self._chunks if len(chunk[1])], count

    def positions(self, owner: int) -> Gaps:
        return Gaps.joined(positions for who, _, positions in self._chunks if who == owner)

    def take(self, owner: int) -> Gaps:
        """`positions`, after which it forgets that owner."""
        positions = self.positions(owner)
        self._chunks = [chunk for chunk in self._chunks if chunk[0] != owner]
        return positions

    def values(self, owner: int) -> np.ndarray:
        """In the order of their positions. A coarse one does not keep them."""
        parts = [bits for who, bits, _ in self._chunks if who == owner]
        return np.concatenate([np.empty(0, np.uint32), *parts]).view(np.float32)

    def _stored(self, values: np.ndarray) -> np.ndarray:
        if not self._shift:
            return values.view(np.uint32)
        keys = (np.abs(values).view(np.uint32) >> self._shift) - self._least
        return np.minimum(keys, _TOP).astype(np.uint8) if self._least else keys.astype(np.uint16)

    def _keys(self, bits: np.ndarray) -> np.ndarray:
        return bits if self._shift else bits & np.uint32(2**31 - 1)


def positions_in(weight: Streamed, rows: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The flat positions in a weight of flat indices into one of its tiles."""
    height, width = weight.shape
    if rows[-1] - rows[0] + 1 == len(rows):
        positions = hits + rows[0] * width
    else:
        positions = rows[hits // width] * width + hits % width
    return positions.astype(position_dtype(height * width))
