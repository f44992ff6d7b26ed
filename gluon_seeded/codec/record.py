"""One seeded weight as bytes."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any

import numpy as np

from ..core.base import Seeded
from ..core.matrix import Matrix, shape_problem
from ..kernels import generator
from . import packed, positions
from .errors import require, require_version

MAGIC = b"GSWT"
VERSION = 2
_HEAD = struct.Struct("<4sBBBBBQfQ")
_FULL, _PINNED, _HALF = 1, 2, 4


def encode(w: Matrix, dtype: Any = np.float32, bits: int | None = None) -> bytes:
    """Version 1, or with `bits` version 2, unless there is nothing that can be quantized."""
    version = 2 if bits and len(w.delta) and np.isfinite(w.delta).all() else 1
    with np.errstate(over="ignore"):
        delta = w.delta.astype(np.dtype(dtype).newbyteorder("<"), copy=False)
    if (np.isinf(delta) != np.isinf(w.delta)).any():
        raise ValueError(f"a delta of {np.abs(w.delta).max():g} does not fit in {delta.dtype}")
    flags = _FULL * (w.positions is None) | _PINNED * w.pinned | _HALF * (delta.itemsize == 2)
    (kind, seed, scale), shape = w.base, w.shape
    head = MAGIC, version, generator.VERSION, kind, flags, len(shape), seed, scale, len(delta)
    body = b"".join(
        [
            _HEAD.pack(*head),
            struct.pack(f"<{len(shape)}I", *shape),
            *([packed.encode(w, bits)] if bits and version == 2 else _plain(w, delta)),
        ]
    )
    return body + struct.pack("<I", zlib.crc32(body))


def _plain(w: Matrix, delta: np.ndarray) -> list[bytes]:
    return [delta.tobytes(), b"" if w.positions is None else positions.encode(w.positions, w.size)]


def decode(data: bytes | memoryview) -> Matrix:
    """Check everything, then build the matrix. Memory use is in proportion to `len(data)`."""
    data = memoryview(data)
    require(data[:4] == MAGIC, "it is not a seeded weight")
    require(len(data) >= _HEAD.size + 4, "it is cut short")
    _, version, made_by, kind, flags, ndim, seed, scale, count = _HEAD.unpack_from(data)
    require_version("format", version, VERSION)
    body = data[:-4]
    require(zlib.crc32(body) == int.from_bytes(data[-4:], "little"), "it is damaged (bad checksum)")
    require_version("generator", made_by, generator.VERSION)
    require(kind <= generator.NORMAL and math.isfinite(scale), "its distribution is unknown")
    require(flags <= _FULL | _PINNED | _HALF, f"its flags ({flags}) are unknown")

    dtype = np.dtype("<f2" if flags & _HALF else "<f4")
    start = _HEAD.size + 4 * ndim
    end = start + count * dtype.itemsize * (version == 1)
    require(end <= len(body), f"it is too short for its {count} values")
    shape = struct.unpack_from(f"<{ndim}I", body, _HEAD.size)
    require(not shape_problem(shape), f"its shape {shape} {shape_problem(shape)}")
    size = math.prod(shape)
    require(count <= size, f"it has {count} values for a shape of {shape}")

    full = bool(flags & _FULL)
    require(not full or count == size, "it is marked as full, but is not")
    if version == 2:
        tracked, delta = packed.decode(body[start:], count, shape[0], size // shape[0], full)
    else:
        require(not full or end == len(body), "it has bytes that belong to nothing")
        tracked = None if full else positions.decode(body[end:], count, size)
        delta = np.frombuffer(body[start:end], dtype).astype(np.float32)
    return Matrix(Seeded(kind, seed, scale), shape, tracked, delta, bool(flags & _PINNED))


def is_record(array: np.ndarray) -> bool:
    """Whether an array of a `.params` file is a record, even one whose first bytes are damaged."""
    if array.dtype != np.uint8 or array.ndim != 1:
        return False
    mended = zlib.crc32(array.data[4:-4], zlib.crc32(MAGIC))
    return array.data[:4] == MAGIC or array.data[-4:] == struct.pack("<I", mended)
