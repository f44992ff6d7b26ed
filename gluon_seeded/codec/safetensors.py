"""The safetensors format of Hugging Face: a JSON header, and the tensors' bytes."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Mapping
from typing import IO

import numpy as np

from ..core.stored import BFLOAT16
from .errors import require
from .params import Contents, Place

_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
}


def locate(file: IO[bytes]) -> dict[str, Place]:
    size, head = os.fstat(file.fileno()).st_size, file.read(8)
    require(len(head) == 8, "it is cut short" if head else "it is empty")
    require(head[:2] not in (b"PK", b"\x80\x02") or file.peek(1)[:1] == b"{", _PICKLE)  # type: ignore[attr-defined]
    require(head != b"version ", "it is a Git LFS pointer; download the file itself")
    (length,) = struct.unpack("<Q", head)
    require(length <= _MAX_HEADER, "it is not safetensors or .params, or its header is oversized")
    require(8 + length <= size, "its header is cut short")
    pairs = json.loads(str(file.read(length), "utf-8"), object_pairs_hook=_distinct)
    places, extents = {}, []
    for name, item in pairs.items():
        if name == "__metadata__":
            continue
        require(item["dtype"] in _DTYPES, f"'{name}' is of an unknown type, {item['dtype']}")
        dtype, shape, (start, stop) = _DTYPES[item["dtype"]], item["shape"], item["data_offsets"]
        is_sound = all(type(n) is int and n >= 0 for n in [*shape, start, stop])
        require(
            is_sound and stop - start == math.prod(shape) * dtype.itemsize, f"'{name}' is damaged"
        )
        places[name] = Place(dtype, tuple(shape), 8 + length + start)
        extents.append((start, stop))
    edges = [0, *(edge for extent in sorted(extents) for edge in extent), size - 8 - length]
    require(edges[::2] == edges[1::2], "it is cut short or damaged: its tensors do not fill it")
    return places


_PICKLE = "it is a PyTorch pickle, which cannot be read without running it; use its safetensors"


def _distinct(pairs: list[tuple]) -> dict:
    require(len(dict(pairs)) == len(pairs), "its header has a key twice")
    return dict(pairs)


def write(file: IO[bytes], tensors: Mapping[str, Contents]) -> None:
    codes, header, at = {dtype: code for code, dtype in _DTYPES.items()}, {}, 0
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)
    for name, (dtype, shape, _) in ordered:
        start, at = at, at + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, at]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, contents in ordered:
        contents.write(file)
