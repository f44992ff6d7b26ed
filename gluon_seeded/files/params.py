"""MXNet's `.params` files, as `save_parameters` and `export` write them."""

from __future__ import annotations

import io
import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Callable, NamedTuple

import numpy as np

from ..core.dtypes import BFLOAT16
from .errors import require

MAGIC = struct.pack("<Q", 0x112)
_VERSION_1, _CLASSIC, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_NAMES = "<f4 <f8 <f2 |u1 <i4 |i1 <i8 |b1 <i2 <u2 <u4 <u8"
_DTYPES = dict(enumerate([*map(np.dtype, _NAMES.split()), BFLOAT16]))
_DENSE, _ROW_SPARSE, _CSR = range(3)
_MAX_AXES, _MAX_NAME = 32, 1 << 16


class Location(NamedTuple):
    """Where a file holds an array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int | None
    """Where its values start. None for a sparse array."""
    extent: tuple[int, int] = (0, 0)
    """In a `.params` file, the start and end of all its bytes."""


class Layout(NamedTuple):
    """What a reader of the whole file depends on."""

    has_numpy_shapes: bool
    """Such a file opens only under `npx.set_np()`, and any other only outside it."""
    has_names: bool = True


class Contents(NamedTuple):
    """An array to be written, in row-major pieces."""

    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Iterable[np.ndarray]
    copy_of: str | None = None
    """The name of a base's tensor whose bits these are."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Pieces:
    """What a generator function yields, as often as it is asked: tied names share an array."""

    def __init__(self, generate: Callable[[], Iterator[np.ndarray]]) -> None:
        self._generate = generate

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._generate()


class Serialized(NamedTuple):
    """An array to be written, as MXNet has encoded it."""

    pieces: Iterable[np.ndarray]


class _Stream:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.at = file, file.seek(0, os.SEEK_END), 0

    def skip(self, length: int) -> int:
        require(0 <= length <= self.size - self.at, "it is cut short or damaged")
        self.at += length
        return self.at - length

    def take(self, length: int) -> bytes:
        self.file.seek(self.skip(length))
        return self.file.read(length)

    def name(self) -> str:
        (length,) = self.numbers("Q")
        require(length <= _MAX_NAME, "it is damaged: it has an oversized name")
        return str(self.take(length), "utf-8")

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def shape(self, axes: int | None = None, code: str = "q") -> tuple[int, ...]:
        (axes,) = self.numbers("i") if axes is None else (axes,)
        require(0 <= axes <= _MAX_AXES, f"it is damaged: it has an array of {axes} axes")
        shape = self.numbers(code * axes)
        require(min(shape, default=0) >= 0, f"it has an array of shape {shape}")
        return shape

    def dtype(self) -> np.dtype:
        (flag,) = self.numbers("i")
        require(flag in _DTYPES, f"it has an array of unknown type {flag}")
        return _DTYPES[flag]

    def array(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def is_params(head: bytes) -> bool:
    """From a file's first nine bytes: safetensors with a 274-byte header has the same eight."""
    return head[:8] == MAGIC and head[8:9] not in (b"{", b" ", b"\t", b"\n", b"\r")


def parse(file: IO[bytes]) -> dict[str, np.ndarray]:
    """The arrays by name. The format has no checksum, so only its structure is checked."""
    stream = _Stream(file)
    locations, names = _contents(stream)
    require(len(names) == len(locations), "its arrays have no names")
    require(stream.at == stream.size, "it has bytes that belong to no array")
    require(len(set(names)) == len(names), "it has two arrays of one name")
    arrays = {}
    for name, location in zip(names, locations):
        stream.at = location.extent[0]
        arrays[name] = _values(stream)
    return arrays


def locate(file: IO[bytes]) -> tuple[dict[str, Location], Layout]:
    """Where each array is, in any file that MXNet loads. Those of a list are named "0", "1"..."""
    stream = _Stream(file)
    locations, names = _contents(stream)
    stream.at = locations[0].extent[0] if locations else 0
    layout = Layout(stream.numbers("I") == (_NUMPY_SHAPES,), bool(names))
    return dict(zip(names or map(str, range(len(locations))), locations)), layout


def deserialize(data: bytes) -> np.ndarray:
    """All the values of one array, from its extent."""
    return _values(_Stream(io.BytesIO(data)))


def write(file: IO[bytes], tensors: Mapping[str, Contents | Serialized], layout: Layout) -> None:
    file.write(MAGIC + struct.pack("<QQ", 0, len(tensors)))
    for name, contents in tensors.items():
        if isinstance(contents, Contents):
            file.write(_head(name, contents, layout))
        for piece in contents.pieces:
            file.write(piece.ravel().view(np.uint8).data)
    names = [name.encode() for name in tensors] if layout.has_names else []
    file.write(struct.pack("<Q", len(names)))
    file.writelines(struct.pack("<Q", len(name)) + name for name in names)


def _head(name: str, contents: Contents, layout: Layout) -> bytes:
    flags, shape = {dtype: flag for flag, dtype in _DTYPES.items()}, contents.shape
    if math.prod(shape) >= 2**31:
        raise ValueError(f"{name} is past MXNet's limit of 2^31 - 1 values; use .safetensors")
    if not shape and not layout.has_numpy_shapes:
        raise ValueError(f"{name} is a scalar, which the base's format lacks; use .safetensors")
    head = _NUMPY_SHAPES if layout.has_numpy_shapes else _CLASSIC, _DENSE, len(shape), *shape
    return struct.pack(f"<Iii{len(shape)}qiii", *head, 1, 0, flags[contents.dtype])


def _contents(stream: _Stream) -> tuple[list[Location], list[str]]:
    require(stream.take(len(MAGIC)) == MAGIC, "it is not an MXNet .params file")
    _, count = stream.numbers("QQ")
    locations = [_array(stream)[0] for _ in range(count)]
    (named,) = stream.numbers("Q")
    require(named in (0, count), "it is damaged: it does not have a name for each array")
    return locations, [stream.name() for _ in range(named)]


def _array(stream: _Stream) -> tuple[Location, list[Location]]:
    """Step over an array. Its parts are its stored values, and then any indices."""
    start, (magic,), storage = stream.at, stream.numbers("I"), _DENSE
    if magic in (_CLASSIC, _NUMPY_SHAPES):
        (storage,) = stream.numbers("i")
    require(storage in (_DENSE, _ROW_SPARSE, _CSR), f"it has an array of storage {storage}")
    # The oldest arrays start with their number of axes.
    is_oldest = magic not in (_VERSION_1, _CLASSIC, _NUMPY_SHAPES)
    stored_shape = stream.shape(magic, "I") if is_oldest else stream.shape()
    shape = stream.shape() if storage > _DENSE else stored_shape
    require(shape or magic == _NUMPY_SHAPES, "it has an array without values")
    stream.numbers("ii")  # the context
    dtype = stream.dtype()
    # Row-sparse storage has one array of indices, and CSR two.
    kinds = [(dtype, stored_shape), *((stream.dtype(), stream.shape()) for _ in range(storage))]
    parts = [Location(t, s, stream.skip(math.prod(s) * t.itemsize)) for t, s in kinds]
    offset = None if storage > _DENSE else parts[0].offset
    return Location(dtype, shape, offset, (start, stream.at)), parts


def _values(stream: _Stream) -> np.ndarray:
    whole, parts = _array(stream)
    stream.at = parts[0].offset or 0
    values, *indices = (stream.array(part.dtype, part.shape) for part in parts)
    if not indices:
        return values
    require(math.prod(whole.shape) < 2**31, f"it has an array of shape {whole.shape}")
    dense = np.zeros(whole.shape, whole.dtype)
    if len(indices) == _CSR:
        require(indices[0][-1:].sum() == len(values), "it has a damaged sparse array")
        indices[0] = np.searchsorted(indices[0], np.arange(len(values)), "right") - 1
    if values.size:
        dense[tuple(indices)] = values
    return dense
