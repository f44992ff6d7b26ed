"""One seeded weight as bytes."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any, Callable

import numpy as np

from ..core.base import Seeded
from ..core.matrix import Matrix, shape_problem
from ..core.stored import Stored, Tensor
from ..kernels import generator
from . import packed, positions
from .errors import require, require_version

MAGIC = b"GSWT"
VERSION = 3
_HEAD = struct.Struct("<4sBBBBBQfQ")
_FULL, _PINNED, _HALF = 1, 2, 4
_PACKED, _SCATTERED, _TURNED = 8, 16, 32  # in version 3
_STORED, _DIGEST = 3, 12

Find = Callable[[bytes, tuple[int, ...]], Tensor]
"""From a digest and the shape in the file to a base's tensor."""


def encode(w: Matrix, dtype: Any = np.float32, bits: int | None = None) -> bytes:
    """Version 3 on a stored base, else 2 if `bits` has something to quantize, else 1."""
    is_packed = bool(bits and len(w.delta) and np.isfinite(w.delta).all())
    with np.errstate(over="ignore"):
        delta = w.delta.astype(np.dtype(dtype).newbyteorder("<"), copy=False)
    if (np.isinf(delta) != np.isinf(w.delta)).any():
        raise ValueError(f"a delta of {np.abs(w.delta).max():g} does not fit in {delta.dtype}")
    flags = _FULL * (w.positions is None) | _PINNED * w.pinned | _HALF * (delta.itemsize == 2)
    version, shape, digest = 1 + is_packed, w.shape, b""
    if isinstance(w.base, Stored):
        version, kind, seed, scale, digest = 3, _STORED, w.base.seed, 1.0, w.base.tensor.digest
        flags |= _PACKED * is_packed | _TURNED * w.base.is_turned
        if (
            w.positions is not None
            and (w.positions == generator.scatter(seed, len(delta), w.size)).all()
        ):
            w, flags = w._replace(positions=None), flags | _SCATTERED
    else:
        kind, seed, scale = w.base
    head = MAGIC, version, generator.VERSION, kind, flags, len(shape), seed, scale, len(delta)
    parts = [packed.encode(w, bits)] if bits and is_packed else _plain(w, delta)
    body = b"".join([_HEAD.pack(*head), struct.pack(f"<{len(shape)}I", *shape), digest, *parts])
    return body + struct.pack("<I", zlib.crc32(body))


def _plain(w: Matrix, delta: np.ndarray) -> list[bytes]:
    return [delta.tobytes(), b"" if w.positions is None else positions.encode(w.positions, w.size)]


def decode(data: bytes | memoryview, find: Find | None = None) -> Matrix:
    """Check everything, then build the matrix. Memory use is in proportion to `len(data)`."""
    data = memoryview(data)
    require(data[:4] == MAGIC, "it is not a seeded weight")
    require(len(data) >= _HEAD.size + 4, "it is cut short")
    _, version, made_by, kind, flags, ndim, seed, scale, count = _HEAD.unpack_from(data)
    require_version("format", version, VERSION)
    body = data[:-4]
    require(zlib.crc32(body) == int.from_bytes(data[-4:], "little"), "it is damaged (bad checksum)")
    require_version("generator", made_by, generator.VERSION)
    is_stored, is_packed = version == 3, version == 2 or bool(flags & _PACKED)
    is_known = kind == _STORED if is_stored else kind <= generator.NORMAL
    require(is_known and math.isfinite(scale), "its distribution is unknown")
    require(flags < (2 * _TURNED if is_stored else _PACKED), f"its flags ({flags}) are unknown")

    dtype = np.dtype("<f2" if flags & _HALF else "<f4")
    start = _HEAD.size + 4 * ndim + _DIGEST * is_stored
    end = start + count * dtype.itemsize * (not is_packed)
    require(end <= len(body), f"it is too short for its {count} values")
    shape = struct.unpack_from(f"<{ndim}I", body, _HEAD.size)
    require(not shape_problem(shape), f"its shape {shape} {shape_problem(shape)}")
    size = math.prod(shape)
    require(count <= size, f"it has {count} values for a shape of {shape}")

    full = bool(flags & _FULL)
    require(not full or count == size, "it is marked as full, but is not")
    implied = bool(flags & (_FULL | _SCATTERED))
    if is_packed:
        tracked, delta = packed.decode(body[start:], count, shape[0], size // shape[0], implied)
    else:
        require(not implied or end == len(body), "it has bytes that belong to nothing")
        tracked = None if implied else positions.decode(body[end:], count, size)
        delta = np.frombuffer(body[start:end], dtype).astype(np.float32)
    if implied and not full:
        tracked = generator.scatter(seed, count, size)
    base: Seeded | Stored = Seeded(kind, seed, scale)
    if is_stored:
        require(find, "it is a fine-tune, and needs its base")
        is_turned = bool(flags & _TURNED)
        tensor = find(bytes(body[start - _DIGEST : start]), shape[:: -1 if is_turned else 1])  # type: ignore[misc]
        base = Stored(tensor, is_turned, seed)
        is_grown = not is_turned and base.shape[1:] == shape[1:] and base.shape[0] < shape[0]
        require(base.shape == shape or is_grown, f"its shape {shape} is not its base's")
    return Matrix(base, shape, tracked, delta, bool(flags & _PINNED))


def is_record(array: np.ndarray) -> bool:
    """Whether an array of a `.params` file is a record, even one whose first bytes are damaged."""
    if array.dtype != np.uint8 or array.ndim != 1:
        return False
    mended = zlib.crc32(array.data[4:-4], zlib.crc32(MAGIC))
    return array.data[:4] == MAGIC or array.data[-4:] == struct.pack("<I", mended)
