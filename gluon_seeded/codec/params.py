"""MXNet's `.params` files, as `save_parameters` and `export` write them."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

import numpy as np

from ..core.stored import BFLOAT16
from .errors import require

MAGIC = struct.pack("<QQ", 0x112, 0)
_CLASSIC, _NUMPY_SHAPES = 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(map(np.dtype, ("<f4", "<f8", "<f2", "|u1", "<i4", "|i1", "<i8", "|b1"))))
_DTYPES[12] = BFLOAT16
_DENSE, _ROW_SPARSE, _CSR = range(3)
_MAX_AXES, _MAX_NAME = 32, 1 << 16


class Place(NamedTuple):
    """Where a file holds an array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int


class Contents(NamedTuple):
    """An array to be written, in row-major pieces."""

    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Iterable[np.ndarray]

    def write(self, file: IO[bytes]) -> None:
        for piece in self.pieces:
            file.write(piece.ravel().view(np.uint8).data)


class _Stream:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.at = file, os.fstat(file.fileno()).st_size, 0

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

    def shape(self) -> tuple[int, ...]:
        (axes,) = self.numbers("i")
        require(0 <= axes <= _MAX_AXES, f"it has an array of {axes} axes")
        shape = self.numbers("q" * axes)
        require(min(shape, default=0) >= 0, f"it has an array of shape {shape}")
        return shape

    def dtype(self) -> np.dtype:
        (flag,) = self.numbers("i")
        require(flag in _DTYPES, f"it has an array of unknown type {flag}")
        return _DTYPES[flag]

    def array(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def parse(file: IO[bytes]) -> dict[str, np.ndarray]:
    """The arrays by name. The format has no checksum, so only its structure is checked."""
    stream, arrays = _Stream(file), {}
    for name, found in locate(file).items():
        if isinstance(found, Place):
            stream.at = found.offset
            found = stream.array(found.dtype, found.shape)
        arrays[name] = found
    return arrays


def write(file: IO[bytes], tensors: Mapping[str, Contents]) -> None:
    flags = {dtype: flag for flag, dtype in _DTYPES.items()}
    file.write(MAGIC + struct.pack("<Q", len(tensors)))
    for name, contents in tensors.items():
        shape = contents.shape
        if math.prod(shape) >= 2**31:
            raise ValueError(f"{name} is past MXNet's limit of 2^31 - 1 values; use .safetensors")
        head = _CLASSIC if min(shape, default=0) else _NUMPY_SHAPES, _DENSE, len(shape), *shape
        file.write(struct.pack(f"<Iii{len(shape)}qiii", *head, 1, 0, flags[contents.dtype]))
        contents.write(file)
    file.write(struct.pack("<Q", len(tensors)))
    for name in tensors:
        file.write(struct.pack("<Q", len(name.encode())) + name.encode())


def locate(file: IO[bytes]) -> dict[str, Place | np.ndarray]:
    """Where each dense array is. Sparse ones are read."""
    stream = _Stream(file)
    require(stream.take(len(MAGIC)) == MAGIC, "it is not an MXNet .params file")
    arrays = [_array(stream) for _ in range(*stream.numbers("Q"))]
    require(stream.numbers("Q") == (len(arrays),), "its arrays have no names")
    names = [stream.name() for _ in arrays]
    require(stream.at == stream.size, "it has bytes that belong to no array")
    require(len(set(names)) == len(names), "it has two arrays of one name")
    return dict(zip(names, arrays))


def _array(stream: _Stream) -> Place | np.ndarray:
    magic, storage = stream.numbers("Ii")
    require(magic in (_CLASSIC, _NUMPY_SHAPES), "it is damaged, or from before MXNet 1.0")
    require(storage in (_DENSE, _ROW_SPARSE, _CSR), f"it has an array of storage type {storage}")
    stored_shape = stream.shape()
    shape = stored_shape if storage == _DENSE else stream.shape()
    stream.numbers("ii")  # the context
    dtype = stream.dtype()
    # Row-sparse storage has one array of indices, and CSR two.
    layouts = [(stream.dtype(), stream.shape()) for _ in range(storage)]
    if storage == _DENSE:
        return Place(dtype, shape, stream.skip(math.prod(shape) * dtype.itemsize))
    values = stream.array(dtype, stored_shape)
    require(math.prod(shape) < 2**31, f"it has an array of shape {shape}")
    dense, indices = np.zeros(shape, dtype), [stream.array(*layout) for layout in layouts]
    if storage == _CSR:
        require(indices[0][-1:].sum() == len(values), "it has a damaged sparse array")
        indices[0] = np.searchsorted(indices[0], np.arange(len(values)), "right") - 1
    if values.size:
        dense[tuple(indices)] = values
    return dense
