"""Values as codes of 4, 8 or 16 bits, with a range for each group of `GROUP`.

A range is half of the group's least value and half of its step: whole ones could overflow. At 4
bits, a group's first half takes the low halves of its bytes. At 16, the low bytes come first.
"""

from __future__ import annotations

import numpy as np

from ..generator import mix32
from ..interface import GROUP, TILE, spans

_HALF = np.float32(0.5)


def compress(x: np.ndarray, bits: int, seed: int, codes: np.ndarray, ranges: np.ndarray) -> None:
    """Round a vector at random, without bias. A group with a NaN or an infinity becomes NaN."""
    levels = 2**bits - 1
    for span in spans(0, len(codes), TILE // GROUP):
        places = np.arange(span.start * GROUP, span.stop * GROUP).reshape(-1, GROUP)
        halves = x[np.minimum(places, len(x) - 1)] * _HALF
        chances = mix32((places + seed).astype(np.uint32)) >> 16
        with np.errstate(all="ignore"):
            low = (halves.min(1) + (halves - halves).sum(1))[:, None]
            step = (halves.max(1)[:, None] - low) / np.float32(levels)
            found = (halves - low) * (1 / step) + chances.astype(np.float32) * np.float32(2**-16)
            found = np.where(step > 1e-37, np.minimum(found, levels), 0).astype(np.uint16)
        ranges[span] = np.hstack([low, step])
        if bits == 4:
            found = found[:, : GROUP // 2] | found[:, GROUP // 2 :] << 4
        codes[span] = np.hstack([found & 255, found >> 8]) if bits == 16 else found


def expand(codes: np.ndarray, ranges: np.ndarray, bits: int, out: np.ndarray) -> None:
    for span in spans(0, len(codes), TILE // GROUP):
        found, part = codes[span].astype(np.uint16), out[span.start * GROUP : span.stop * GROUP]
        if bits == 4:
            found = np.hstack([found & 15, found >> 4])
        elif bits == 16:
            found = np.bitwise_or(found[:, :GROUP], found[:, GROUP:] << 8)
        halves = ranges[span, :1] + found.astype(np.float32) * ranges[span, 1:]
        part[:] = 2 * halves.reshape(-1)[: len(part)]
