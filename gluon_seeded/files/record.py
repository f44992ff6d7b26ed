"""One seeded weight as bytes, or an ordinary Parameter that still holds what its base does."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any, Callable

import numpy as np

from ..core.base import Seeded
from ..core.matrix import Matrix, shape_problem
from ..core.stored import KINDS, Copied, Stored, Tensor
from ..kernels import generator
from . import packed, positions
from .errors import require, require_version

MAGIC = b"GSWT"
VERSION = 4
_HEAD = struct.Struct("<4sBBBBBQfQ")
_FULL, _PINNED, _HALF = 1, 2, 4
_PACKED, _SCATTERED, _TRANSPOSED = 8, 16, 32  # from version 3
_OUTLIERS = 64  # from version 4
_STORED, _COPIED = 3, 4  # after the generator's distributions
_DIGEST = 12
_COPY_TYPES = b"<f2", b"<f4", b"<f8", b"|i1", b"|u1", b"<i4", b"<i8", b"|b1"

Find = Callable[[bytes, tuple[int, ...]], Tensor]
"""From a digest and the shape in the file to a base's tensor."""


def encode(w: Matrix, dtype: Any = np.float32, bits: int | None = None) -> bytes:
    """A record of the lowest version that has all that it uses."""
    is_packed = bool(bits and len(w.delta) and np.isfinite(w.delta).all())
    with np.errstate(over="ignore"):
        delta = w.delta.astype(np.dtype(dtype).newbyteorder("<"), copy=False)
    if (np.isinf(delta) != np.isinf(w.delta)).any():
        raise ValueError(f"a delta of {np.abs(w.delta).max():g} does not fit in {delta.dtype}")
    flags = _FULL * (w.positions is None) | _PINNED * w.pinned | _HALF * (delta.itemsize == 2)
    version, digest, outliers = 1 + is_packed, b"", b""
    if isinstance(w.base, Stored):
        kind, seed, scale, digest = _STORED, w.base.seed, 1.0, w.base.tensor.digest
        version = 3 if w.base.tensor.dtype in KINDS else 4
        flags |= _TRANSPOSED * w.base.is_transposed
        if (
            w.positions is not None
            and (w.positions == generator.scatter(seed, len(delta), w.size)).all()
        ):
            w, flags = w._replace(positions=None), flags | _SCATTERED
    else:
        kind, seed, scale = w.base
    if bits and is_packed:
        delta, outliers = packed.without_outliers(delta)
        parts = [outliers, packed.encode(w._replace(delta=delta), bits)]
    else:
        parts = _plain(w, delta)
    if outliers:
        version, flags = 4, flags | _OUTLIERS
    flags |= _PACKED * (is_packed and version > 2)
    head = MAGIC, version, generator.VERSION, kind, flags, len(w.shape), seed, scale, len(delta)
    return _sealed(_HEAD.pack(*head), w.shape, digest, *parts)


def encode_copy(copy: Copied) -> bytes:
    head = (
        MAGIC,
        4,
        generator.VERSION,
        _COPIED,
        _TRANSPOSED * copy.is_transposed,
        len(copy.shape),
        0,
        1,
        0,
    )
    return _sealed(_HEAD.pack(*head), copy.shape, copy.tensor.digest, copy.dtype.str.encode())


def _sealed(head: bytes, shape: tuple[int, ...], *parts: bytes) -> bytes:
    body = b"".join([head, struct.pack(f"<{len(shape)}I", *shape), *parts])
    return body + struct.pack("<I", zlib.crc32(body))


def version_of(data: bytes | memoryview) -> int:
    return data[len(MAGIC)]


def _plain(w: Matrix, delta: np.ndarray) -> list[bytes]:
    return [delta.tobytes(), b"" if w.positions is None else positions.encode(w.positions, w.size)]


def _body(data: bytes | memoryview) -> memoryview:
    """All but the checksum, once that and the versions are checked."""
    data = memoryview(data)
    require(data[:4] == MAGIC, "it is not a seeded weight")
    require(len(data) >= _HEAD.size + 4, "it is cut short")
    _, version, made_by, *_ = _HEAD.unpack_from(data)
    require_version("format", version, VERSION)
    body = data[:-4]
    require(zlib.crc32(body) == int.from_bytes(data[-4:], "little"), "it is damaged (bad checksum)")
    require_version("generator", made_by, generator.VERSION)
    return body


def is_copy(data: bytes | memoryview) -> bool:
    """Whether a record is for `decode_copy`."""
    return len(data) > _HEAD.size and _HEAD.unpack_from(data)[3] == _COPIED


def is_on_a_base(data: bytes | memoryview) -> bool:
    return len(data) > _HEAD.size and _HEAD.unpack_from(data)[3] == _STORED


def decode_copy(data: bytes | memoryview, find: Find) -> Copied:
    body = _body(data)
    _, version, _, kind, flags, ndim, *_ = _HEAD.unpack_from(body)
    require((version, kind) == (4, _COPIED) and flags in (0, _TRANSPOSED), "its kind is unknown")
    require(len(body) == _HEAD.size + 4 * ndim + _DIGEST + 3, "it has the wrong length")
    *extents, digest, dtype = struct.unpack_from(f"<{ndim}I{_DIGEST}s3s", body, _HEAD.size)
    require(dtype in _COPY_TYPES, f"it is of an unknown type, {dtype!r}")
    shape = tuple(extents)
    copy = Copied(find(digest, shape[:: -1 if flags else 1]), bool(flags), np.dtype(dtype.decode()))
    require(copy.shape == shape, f"its shape {shape} is not its base's")
    return copy


def decode(data: bytes | memoryview, find: Find | None = None) -> Matrix:
    """Check everything, then build the matrix. Memory use is in proportion to `len(data)`."""
    body = _body(data)
    _, version, _, kind, flags, ndim, seed, scale, count = _HEAD.unpack_from(body)
    require(kind != _COPIED, "it is seeded in the net, but not in the file")
    is_stored, is_packed = version > 2 and kind == _STORED, version == 2 or bool(flags & _PACKED)
    is_known = is_stored or (version != 3 and kind <= generator.NORMAL)
    require(is_known and math.isfinite(scale), "its distribution is unknown")
    known = (
        _FULL | _PINNED | _HALF | _PACKED * (version > 2) | (_SCATTERED | _TRANSPOSED) * is_stored
    )
    known |= _OUTLIERS * (version > 3 and is_packed)
    require(not flags & ~known, f"its flags ({flags}) are unknown")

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
    if flags & _OUTLIERS:
        entries, exact, rest = packed.outliers(body[start:], count)
        tracked, delta = packed.decode(rest, count, shape[0], size // shape[0], implied)
        delta[entries] = exact
    elif is_packed:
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
        is_transposed = bool(flags & _TRANSPOSED)
        tensor = find(bytes(body[start - _DIGEST : start]), shape[:: -1 if is_transposed else 1])  # type: ignore[misc]
        base = Stored(tensor, is_transposed, seed)
        is_grown = not is_transposed and base.shape[1:] == shape[1:] and base.shape[0] < shape[0]
        require(base.shape == shape or is_grown, f"its shape {shape} is not its base's")
    return Matrix(base, shape, tracked, delta, bool(flags & _PINNED))


def is_record(array: np.ndarray) -> bool:
    """Whether an array of a `.params` file is a record, even one whose first bytes are damaged."""
    if array.dtype != np.uint8 or array.ndim != 1:
        return False
    mended = zlib.crc32(array.data[4:-4], zlib.crc32(MAGIC))
    return array.data[:4] == MAGIC or array.data[-4:] == struct.pack("<I", mended)
