"""The gates of one time step of each recurrent cell, on arrays of (units, batch).

`forward` takes the gates' inputs and the old state, fills the new one, and leaves in `gates` what
`backward` needs. That turns `gates` into their inputs' gradients.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

Arrays = Sequence[np.ndarray]


class Elman:
    def __init__(self, relu: bool) -> None:
        self._relu = relu

    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> np.ndarray:
        """Returns anything else that `backward` needs."""
        gates += fed
        new[0][...] = np.maximum(gates, 0, out=gates) if self._relu else np.tanh(gates, out=gates)
        return gates

    def backward(
        self, gates: np.ndarray, _: np.ndarray, old: Arrays, heads: Arrays, out: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        """Fills the gradient of `gates` in `out`. Returns that of `fed`, and the old state's share."""
        return np.multiply(heads[0], gates > 0 if self._relu else 1 - gates * gates, out=out), [
            None
        ]


class Gru:
    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> np.ndarray:
        split = 2 * len(old[0])
        reset, keep, candidate = gates.reshape(3, *old[0].shape)
        gates[:split] += fed[:split]
        _sigmoid(gates[:split])
        candidate += reset * fed[split:]
        np.tanh(candidate, out=candidate)
        np.add(candidate, keep * (old[0] - candidate), out=new[0])
        return fed[split:].copy()

    def backward(
        self, gates: np.ndarray, recalled: np.ndarray, old: Arrays, heads: Arrays, out: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        reset, keep, candidate = gates.reshape(3, *old[0].shape)
        d_reset, d_keep, d_candidate = out.reshape(3, *old[0].shape)
        through = heads[0] * (1 - keep)
        np.multiply(through, 1 - candidate * candidate, out=d_candidate)
        np.multiply(through * keep, old[0] - candidate, out=d_keep)
        d_recalled = d_candidate * reset
        np.multiply(d_recalled * recalled, 1 - reset, out=d_reset)
        return np.concatenate([d_reset, d_keep, d_recalled]), [heads[0] * keep]


class Lstm:
    def __init__(self, clip: tuple[float, float] | None, clip_nan: bool) -> None:
        self._clip, self._clip_nan = clip, clip_nan

    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> np.ndarray:
        (hidden, memory), parts = new, gates.reshape(4, *old[1].shape)
        enter, keep, candidate, leave = parts
        gates += fed
        _sigmoid(parts[:2]), _sigmoid(leave), np.tanh(candidate, out=candidate)
        np.multiply(keep, old[1], out=memory)
        memory += enter * candidate
        if self._clip is not None:
            low, high = self._clip
            np.minimum((np.fmax if self._clip_nan else np.maximum)(memory, low), high, out=memory)
        squashed = np.tanh(memory)
        np.multiply(leave, squashed, out=hidden)
        return squashed

    def backward(
        self, gates: np.ndarray, squashed: np.ndarray, old: Arrays, heads: Arrays, out: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        enter, keep, candidate, leave = gates.reshape(4, *old[1].shape)
        d_enter, d_keep, d_candidate, d_leave = out.reshape(4, *old[1].shape)
        through = heads[0] * leave
        d_memory = heads[1] + through * (1 - squashed * squashed)
        if self._clip is not None:
            unclipped = keep * old[1] + enter * candidate
            d_memory *= (self._clip[0] <= unclipped) & (unclipped <= self._clip[1])
        entered, kept = d_memory * enter, d_memory * keep
        np.multiply(entered * candidate, 1 - enter, out=d_enter)
        np.multiply(kept * old[1], 1 - keep, out=d_keep)
        np.multiply(entered, 1 - candidate * candidate, out=d_candidate)
        np.multiply(through * squashed, 1 - leave, out=d_leave)
        return out, [None, kept]


def _sigmoid(values: np.ndarray) -> np.ndarray:
    """In place. Unlike the form with `exp`, it cannot overflow."""
    values *= 0.5
    np.tanh(values, out=values)
    values *= 0.5
    values += 0.5
    return values
