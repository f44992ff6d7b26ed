"""The safetensors format of Hugging Face: a JSON header, and the tensors' bytes."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import IO, Optional

import numpy as np

from ..core import dtypes
from .errors import require
from .params import Contents, Location

SUFFIX = ".safetensors"
_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    **{name.replace("float", "f").upper(): dtype for name, dtype in dtypes.SMALL.items()},
    "BF16": dtypes.BFLOAT16,
    "C64": np.dtype("<c8"),
    "BOOL": np.dtype(bool),
}
_PICKLE = "it is a PyTorch pickle, which cannot be read without running it; use its safetensors"

Metadata = Optional[dict[str, str]]
PLAIN: Metadata = {"format": "pt"}
"""For a file in Gluon's layout, which is PyTorch's. Hugging Face's loaders ask for it."""


def locate(file: IO[bytes]) -> tuple[dict[str, Location], Metadata]:
    file.seek(0)
    size, head = os.fstat(file.fileno()).st_size, file.read(8)
    require(len(head) == 8, "it is cut short" if head else "it is empty")
    require(head != b"version ", "it is a Git LFS pointer; download the file itself")
    (length,) = struct.unpack("<Q", head)
    require(8 + length <= size or head[:2] not in (b"PK", b"\x80\x02"), _PICKLE)
    require(length <= _MAX_HEADER, "it is not safetensors or .params, or its header is oversized")
    require(8 + length <= size, "its header is cut short")
    pairs = json.loads(str(file.read(length), "utf-8"))
    locations, extents, metadata = {}, [], pairs.pop("__metadata__", None)
    for name, item in pairs.items():
        require(item["dtype"] in _DTYPES, f"'{name}' is of an unknown type, {item['dtype']}")
        dtype, shape, (start, stop) = _DTYPES[item["dtype"]], item["shape"], item["data_offsets"]
        is_sound = all(type(n) is int and n >= 0 for n in [*shape, start, stop])
        require(is_sound and 8 * (stop - start) == _bits(dtype, shape), f"'{name}' is damaged")
        locations[name] = Location(dtype, tuple(shape), 8 + length + start)
        extents.append((start, stop))
    edges = [0, *(edge for extent in sorted(extents) for edge in extent), size - 8 - length]
    require(edges[::2] == edges[1::2], "it is cut short or damaged: its tensors do not fill it")
    return locations, metadata


def _bits(dtype: np.dtype, shape: Sequence[int]) -> int:
    return math.prod(shape) * dtypes.bits(dtype)


def write(file: IO[bytes], tensors: Mapping[str, Contents], metadata: Metadata) -> None:
    codes, header, at = {dtype: code for code, dtype in _DTYPES.items()}, {}, 0
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)
    for name, (dtype, shape, *_) in ordered:
        start, at = at, at + _bits(dtype, shape) // 8
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, at]}
    text = json.dumps(header if metadata is None else {"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, contents in ordered:
        for piece in contents.pieces:
            file.write(piece.ravel().view(np.uint8).data)
