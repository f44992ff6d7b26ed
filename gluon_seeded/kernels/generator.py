"""Generator version 1 in NumPy: a pure function of (seed, position).

docs/generator.md is the specification, and c/generator.h the twin of this file. Users' files
depend on every bit, so no value here may ever change.
"""

from __future__ import annotations

import hashlib

import numpy as np

from .interface import TILE, position_dtype, spans

VERSION = 1
CONSTANT, UNIFORM, NORMAL = range(3)
BLOCK = 4096

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOG2 = np.array([0.04400469, -0.19031903, 0.41234422, -0.70777018, 1.4417403], np.float32)
_QUANTILE = np.array(
    [-0.0014242245, 0.026818886, -0.19413519, 0.6450489, -0.7999093, 0.7776465, 0.7990783],
    np.float32,
)
_OFFSETS = np.arange(BLOCK, dtype=np.uint32)
_RUN = 16 * BLOCK  # values hashed at once: the temporaries stay in cache


def derive_seed(seed: int, name: str) -> int:
    """The sub-seed of the part called `name`."""
    digest = hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()
    return int.from_bytes(digest[:8], "little")


def block_keys(seed: int, blocks: np.ndarray) -> np.ndarray:
    """A 64-bit key for each block number."""
    stream = _mix64(np.array([seed], np.uint64) + _GOLDEN)
    return _mix64(stream ^ ((blocks.astype(np.uint64) + np.uint64(1)) * _GOLDEN))


def values_at(seed: int, kind: int, scale: float, positions: np.ndarray, out: np.ndarray) -> None:
    """Write the values at a vector of positions to `out`."""
    if kind == CONSTANT:
        out[:] = scale
        return
    for at in range(0, len(positions), _RUN // 4):
        part = positions[at : at + _RUN // 4].astype(np.uint64)
        first, stride = _walks(seed, part >> np.uint64(12))
        counters = first + (part.astype(np.uint32) & np.uint32(BLOCK - 1)) * stride
        _shape(counters, kind, scale, out[at : at + len(part)])


def values_from(seed: int, kind: int, scale: float, start: int, out: np.ndarray) -> None:
    """Write the values at consecutive positions, from `start`, to the vector `out`."""
    if kind == CONSTANT:
        out[:] = scale
        return
    block, skip = divmod(start, BLOCK)
    first, stride = _walks(seed, np.arange(block, block + (skip + len(out)) // BLOCK + 1))
    for at in range(0, len(out), _RUN):
        part = out[at : at + _RUN]
        blocks = slice(at // BLOCK, (at + skip + len(part) - 1) // BLOCK + 1)
        counters = stride[blocks, None] * _OFFSETS
        counters += first[blocks, None]
        _shape(counters.reshape(-1)[skip : skip + len(part)], kind, scale, part)


def scatter(seed: int, count: int, size: int) -> np.ndarray:
    """`count` sorted positions: one at random from each of `count` equal stretches of the weight.

    This takes O(count) memory at any size, and covers the rows evenly.
    """
    positions: np.ndarray = np.empty(count, position_dtype(size))
    seed = derive_seed(seed, "positions")
    for part in spans(0, count, TILE // 8):
        number = np.arange(part.start, part.stop + 1)
        edges = number * (size // count) + number * (size % count) // count
        draws = (block_keys(seed, number[:-1]) >> np.uint64(1)).astype(np.int64)
        positions[part] = edges[:-1] + draws % np.diff(edges)
    return positions


def _mix64(z: np.ndarray) -> np.ndarray:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _walks(seed: int, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first counter of each block, and the odd stride between its counters."""
    keys = block_keys(seed, blocks)
    return keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32) | np.uint32(1)


def mix32(x: np.ndarray, spare: np.ndarray | None = None) -> np.ndarray:
    """Hash 32-bit counters in place."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x ^= np.right_shift(x, np.uint32(shift), out=spare)
        x *= np.uint32(factor)
    return x


def _shape(x: np.ndarray, kind: int, scale: float, out: np.ndarray) -> None:
    """Hash the counters `x`, in place, and turn them into values."""
    mix32(x, out.view(np.uint32))
    if kind == UNIFORM:
        out[:] = x.view(np.int32)
        out *= np.float32(scale) * np.float32(2.0**-31)
        return
    one = np.float32(1)
    u = ((x.view(np.int32) >> 7) | 1).astype(np.float32) * np.float32(2.0**-24)
    bits = ((one - u) * (one + u)).view(np.int32)
    m = ((bits & 0x7FFFFF) | 0x3F800000).view(np.float32) - one
    s = np.sqrt((128 - (bits >> 23)).astype(np.float32) - _horner(_LOG2, m) * m)
    np.multiply(_horner(_QUANTILE, s) * u, np.float32(scale), out=out)


def _horner(coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total *= x
        total += coefficient
    return total
