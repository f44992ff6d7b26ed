"""Attention, and the softmax that it takes a block at a time.

Queries, keys and values are (batch, time, heads, size) arrays whose last axis is contiguous. Each
head of the keys serves a group of consecutive heads of the queries.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..interface import LOWEST, TILE, Sight, spans


def attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, sight: Sight, y: np.ndarray, moments: np.ndarray
) -> None:
    """y = softmax(scale * q @ k.T) @ v, over the keys in sight, or zero if there are none.

    The last axis of `moments` gets each query's highest score, and 1 / its sum of exponentials.
    """
    for queries, keys, scores in _blocks(q, k, sight):
        peaks = scores.max(1, initial=LOWEST)
        totals = np.exp(scores - peaks[:, None], out=scores).sum(1)
        inverses = np.divide(1, totals, out=np.zeros_like(totals), where=totals != 0)
        y[queries] = scores @ v[keys] * inverses[:, None]
        moments[queries] = np.stack([peaks, inverses], 1)


def attend_backward(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    sight: Sight,
    y: np.ndarray,
    moments: np.ndarray,
    dy: np.ndarray,
    dq: np.ndarray,
    dk: np.ndarray,
    dv: np.ndarray,
) -> None:
    """Fill the three gradients.

    `dk` and `dv` may have several times the batch, so that threads can share a head. The gradient
    is then the sum of those parts.
    """
    dk[...] = dv[...] = 0
    for queries, keys, scores in _blocks(q, k, sight):
        peaks, inverses = moments[queries].T[:, :, None]
        shares, head = np.exp(scores - peaks) * inverses, dy[queries]
        slopes = shares * (head @ v[keys].T - (head * y[queries]).sum(1, keepdims=True))
        dq[queries] = slopes @ k[keys] * sight.scale
        dk[keys] += slopes.T @ q[queries] * sight.scale
        dv[keys] += shares.T @ head


def _blocks(
    q: np.ndarray, k: np.ndarray, sight: Sight
) -> Iterator[tuple[tuple, tuple, np.ndarray]]:
    """The index of some queries of one head, that of their keys, and their scores."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = q.shape, k.shape
    mask = np.broadcast_to(True if sight.mask is None else sight.mask, (batch, queries, keys))
    for span in spans(0, queries, 2 * TILE // keys):
        lead = np.arange(keys) - np.arange(keys - queries, keys)[span, None]
        is_near = (-sight.behind <= lead) & (lead <= sight.ahead)
        for example, head in np.ndindex(batch, heads):
            own, theirs = (example, span, head), (example, slice(None), head * key_heads // heads)
            scores = q[own] * np.float32(sight.scale) @ k[theirs].T
            yield own, theirs, np.where(is_near & mask[example, span], scores, np.float32("-inf"))


def rotate(x: np.ndarray, turns: np.ndarray, direction: float, out: np.ndarray) -> None:
    """Turn features i and n + i of each head by an angle, forwards (1) or back (-1).

    `turns` is (time, 2, n): the cosines and the sines. `out` may be `x`.
    """
    n, cosines, sines = turns.shape[2], turns[:, None, 0], turns[:, None, 1] * direction
    a, b, rest = np.split(x, [n, 2 * n], -1)
    out[...] = np.concatenate([a * cosines - b * sines, b * cosines + a * sines, rest], -1)


def fold_softmax(scores: np.ndarray, state: np.ndarray) -> None:
    """Take more rows into a softmax down each column. They become exp(score - the highest so far).

    `state` has three rows: the highest score, which starts as `LOWEST`; the sum of exponentials;
    and the factor by which this call has shrunk all the earlier ones.
    """
    peaks = np.maximum(state[0], scores.max(0))
    state[2] = np.exp(state[0] - peaks)
    state[0], state[1] = peaks, state[1] * state[2] + np.exp(scores - peaks, out=scores).sum(0)
