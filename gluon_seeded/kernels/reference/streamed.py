"""A product with a base that is read from a file on the way."""

from __future__ import annotations

import numpy as np

from ..interface import BFLOAT16, FLOAT16, FLOAT32, TILE, Weight, spans
from .elements import read_file

_TYPES = {FLOAT32: "<f4", FLOAT16: "<f2", BFLOAT16: "<u2"}


def streamed(
    w: Weight,
    kind: int,
    x: np.ndarray,
    out: np.ndarray,
    bias: np.ndarray | None,
    relu: bool,
    descriptor: int,
    offset: int,
) -> bool:
    """out = x @ W.T + bias, with W's base in a file from this byte on. False if that is short."""
    for rows in spans(0, w.rows, 8 * TILE // w.cols):
        values = np.empty((rows.stop - rows.start) * w.cols, _TYPES[kind])
        start = offset + rows.start * w.cols * values.itemsize
        if not read_file(descriptor, start, values.view(np.uint8)):
            return False
        tile = (values.astype("I") << 16).view("f") if kind == BFLOAT16 else values.astype("f")
        entries, places = w.entries_in_rows(np.arange(rows.start, rows.stop))
        tile[places] += w.delta[entries]
        out[:, rows] = x @ tile.reshape(-1, w.cols).T
    if bias is not None:
        out += bias
    if relu:
        np.maximum(out, 0, out=out)
    return True
