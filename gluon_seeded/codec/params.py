"""MXNet's `.params` files, as `save_parameters` and `export` write them."""

from __future__ import annotations

import math
import struct
from typing import BinaryIO

import numpy as np

from .errors import require

MAGIC = struct.pack("<QQ", 0x112, 0)
_CLASSIC, _NUMPY_SHAPES = 0xF993FAC9, 0xF993FACA
_DTYPES = ("<f4", "<f8", "<f2", "|u1", "<i4", "|i1", "<i8", "|b1")
_DENSE, _ROW_SPARSE, _CSR = range(3)
_MAX_AXES = 32


class _Stream:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = memoryview(data), 0

    def take(self, length: int) -> memoryview:
        require(0 <= length <= len(self.data) - self.at, "it is cut short or damaged")
        self.at += length
        return self.data[self.at - length : self.at]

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
        require(0 <= flag < len(_DTYPES), f"it has an array of unknown type {flag}")
        return np.dtype(_DTYPES[flag])

    def array(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def parse(file: BinaryIO) -> dict[str, np.ndarray]:
    """The arrays by name. The format has no checksum, so only its structure is checked."""
    stream = _Stream(file.read())
    require(stream.take(len(MAGIC)) == MAGIC, "it is not an MXNet .params file")
    arrays = [_array(stream) for _ in range(*stream.numbers("Q"))]
    require(stream.numbers("Q") == (len(arrays),), "its arrays have no names")
    names = [str(stream.take(*stream.numbers("Q")), "utf-8") for _ in arrays]
    require(stream.at == len(stream.data), "it has bytes that belong to no array")
    require(len(set(names)) == len(names), "it has two arrays of one name")
    return dict(zip(names, arrays))


def _array(stream: _Stream) -> np.ndarray:
    magic, storage = stream.numbers("Ii")
    require(magic in (_CLASSIC, _NUMPY_SHAPES), "it is damaged, or from before MXNet 1.0")
    require(storage in (_DENSE, _ROW_SPARSE, _CSR), f"it has an array of storage type {storage}")
    stored_shape = stream.shape()
    shape = stored_shape if storage == _DENSE else stream.shape()
    stream.numbers("ii")  # the context
    dtype = stream.dtype()
    # Row-sparse storage has one array of indices, and CSR two.
    layouts = [(stream.dtype(), stream.shape()) for _ in range(storage)]
    values = stream.array(dtype, stored_shape)
    if storage == _DENSE:
        return values
    require(math.prod(shape) < 2**31, f"it has an array of shape {shape}")
    dense, indices = np.zeros(shape, dtype), [stream.array(*layout) for layout in layouts]
    if storage == _CSR:
        require(indices[0][-1:].sum() == len(values), "it has a damaged sparse array")
        indices[0] = np.searchsorted(indices[0], np.arange(len(values)), "right") - 1
    if values.size:
        dense[tuple(indices)] = values
    return dense
