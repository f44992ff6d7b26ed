"""The gates of one time step of each recurrent cell, on arrays of (units, batch).

`forward` takes the gates' inputs and the old state, fills the new one, and leaves in `gates` what
`backward` needs, or returns it as a note. That may overwrite the new state's gradients, and writes
the input's share to `out`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional

import numpy as np

from .. import kernels
from ..kernels.reference import sigmoid

Arrays = Sequence[np.ndarray]
Backward = tuple[np.ndarray, list[Optional[np.ndarray]]]
"""The gradient of `fed`, and what reaches the old state by other ways."""


class Step(NamedTuple):
    """What `forward` has left."""

    gates: np.ndarray
    old: Arrays
    new: Arrays
    note: np.ndarray | None


class Elman:
    def __init__(self, relu: bool) -> None:
        self._relu = relu

    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> None:
        gates += fed
        new[0][...] = np.maximum(gates, 0, out=gates) if self._relu else np.tanh(gates, out=gates)

    def backward(self, step: Step, heads: Arrays, out: np.ndarray) -> Backward:
        slope = step.gates > 0 if self._relu else 1 - step.gates * step.gates
        return np.multiply(heads[0], slope, out=out), [None]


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

    def backward(self, step: Step, heads: Arrays, out: np.ndarray) -> Backward:
        gates, old, _, recalled = step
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

    def forward(self, gates: np.ndarray, fed: np.ndarray, old: Arrays, new: Arrays) -> None:
        hidden, memory = new
        squashed = np.empty(memory.shape, np.float32)
        kernels.lstm(gates, old[1], squashed, fed, hidden, memory)
        if self.clip is not None:
            low, high = self.clip
            np.minimum((np.fmax if self._clip_nan else np.maximum)(memory, low), high, out=memory)
            np.multiply(gates[-len(memory) :], np.tanh(memory, out=squashed), out=hidden)

    def backward(self, step: Step, heads: Arrays, out: np.ndarray) -> Backward:
        (gates, old, new, _), d_memory = step, heads[1]
        kernels.lstm_backward(gates, old[1], new[1], heads[0], d_memory, out)
        if self.clip is not None:
            enter, keep, candidate, _ = gates.reshape(4, *d_memory.shape)
            unclipped = keep * old[1] + enter * candidate
            clipped = ~((self.clip[0] <= unclipped) & (unclipped <= self.clip[1]))
            d_memory[clipped] = out.reshape(4, *d_memory.shape)[:3, clipped] = 0
        return out, [None, d_memory]
