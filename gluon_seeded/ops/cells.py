"""The gates of one time step of each recurrent cell, on arrays of (units, batch).

`forward` takes the gates' inputs and the old state, fills the new one, and leaves in `gates` what
`backward` needs. That may overwrite the new state's gradients, and
writes the input's share to `out`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..kernels.reference import sigmoid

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
        """Returns the gradient of `fed`, and what reaches the old state by other ways."""
        return np.multiply(heads[0], gates > 0 if self._relu else 1 - gates * gates, out=out), [
            None
        ]


class Gru:
    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> np.ndarray:
        split = 2 * len(old[0])
        reset, keep, candidate = gates.reshape(3, *old[0].shape)
        gates[:split] += fed[:split]
        sigmoid(gates[:split])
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
        self.clip, self._clip_nan = clip, clip_nan

    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> np.ndarray:
        hidden, memory = new
        squashed = np.empty(memory.shape, np.float32)
        kernels.lstm(gates, old[1], squashed, fed, hidden, memory)
        if self.clip is not None:
            low, high = self.clip
            np.minimum((np.fmax if self._clip_nan else np.maximum)(memory, low), high, out=memory)
            np.multiply(gates[-len(memory) :], np.tanh(memory, out=squashed), out=hidden)
        return squashed

    def backward(
        self, gates: np.ndarray, squashed: np.ndarray, old: Arrays, heads: Arrays, out: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | None]]:
        d_memory = heads[1]
        kernels.lstm_backward(gates, old[1], squashed, heads[0], d_memory, out)
        if self.clip is not None:
            enter, keep, candidate, _ = gates.reshape(4, *d_memory.shape)
            unclipped = keep * old[1] + enter * candidate
            clipped = ~((self.clip[0] <= unclipped) & (unclipped <= self.clip[1]))
            d_memory[clipped] = out.reshape(4, *d_memory.shape)[:3, clipped] = 0
        return out, [None, d_memory]
