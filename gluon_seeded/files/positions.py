"""Sorted positions as Rice-coded gaps: about 8.1 bits each at 1% density."""

from __future__ import annotations

import numpy as np

from ..kernels import position_dtype
from .errors import require


def _low_bits(count: int, size: int) -> int:
    return (size // count).bit_length() - 1


def encode(positions: np.ndarray, size: int) -> bytes:
    if not len(positions):
        return b""
    low_bits = _low_bits(len(positions), size)
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    parts = [np.packbits((gaps >> bit) & 1 == 1, bitorder="little") for bit in range(low_bits)]
    ends = np.cumsum((gaps >> low_bits).astype(np.int64) + 1)
    unary = np.zeros(ends[-1], bool)
    unary[ends - 1] = True
    return b"".join(part.tobytes() for part in [*parts, np.packbits(unary, bitorder="little")])


def decode(data: memoryview, count: int, size: int) -> np.ndarray:
    """Positions that are sorted, distinct and below `size`, whatever `data` holds."""
    if not count:
        require(not len(data), "it has positions but no values")
        return np.empty(0, position_dtype(size))
    low_bits, plane = _low_bits(count, size), -(-count // 8)
    raw = np.frombuffer(data, np.uint8)
    tail = raw[low_bits * plane :]
    # This bound also keeps the sums below from overflowing.
    require(plane <= len(tail) <= 3 * plane and tail[-1], "its positions have the wrong length")
    ones = np.flatnonzero(np.unpackbits(tail, bitorder="little"))
    require(len(ones) == count, f"it has {len(ones)} positions for {count} values")
    gaps = np.diff(ones, prepend=-1) - 1
    for bit in reversed(range(low_bits)):
        gaps <<= 1
        gaps |= np.unpackbits(raw[bit * plane : (bit + 1) * plane], count=count, bitorder="little")
    gaps[1:] += 1
    positions = np.cumsum(gaps, out=gaps)
    require(positions[-1] < size, f"position {positions[-1]} is outside its {size} values")
    return positions.astype(position_dtype(size), copy=False)
