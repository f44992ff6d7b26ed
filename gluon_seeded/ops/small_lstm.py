"""An LSTM whose recurrent weight fits in cache: each thread takes some sequences through all steps.

Its steps are so short that a return to Python after each would double their cost.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Outer, Source, Whole

LARGEST = 1 << 18
"""The most values of such a weight."""


class SmallLstm:
    """Arrays that it keeps are (step, batch, units), in the order of the run."""

    def __init__(self, x: np.ndarray, reverse: bool) -> None:
        self._order = slice(None, None, -1 if reverse else 1)
        self._x = _by_unit(x[self._order])

    def forward(
        self,
        matrices: Sequence[Matrix],
        firsts: Sequence[np.ndarray],
        y: np.ndarray,
        lasts: Sequence[np.ndarray],
    ) -> None:
        i2h, i2h_bias, h2h, h2h_bias = matrices
        steps, batch, units = y.shape
        self._gates = np.empty((steps, batch, 4 * units), np.float32)
        self._hidden, self._memory, self._squashed = np.empty((3, steps + 1, batch, units), "f")
        self._hidden[0], self._memory[0] = firsts[0][0], firsts[1][0]
        bias = kernels.vector(i2h_bias) + kernels.vector(h2h_bias)
        kernels.matmul(i2h, self._x, _by_unit(self._gates), bias=bias)
        turned = kernels.transpose(kernels.rows(h2h, slice(0, h2h.rows)))
        kernels.lstm_run(turned, self._gates, self._memory, self._squashed[1:], self._hidden)
        y[self._order] = self._hidden[1:]
        lasts[0][0], lasts[1][0] = self._hidden[-1], self._memory[-1]

    def backward(
        self, matrices: Sequence[Matrix], heads: Sequence[np.ndarray], dxs: graph.Gradients
    ) -> list[Source]:
        i2h, _, h2h, _ = matrices
        d_gates, carried = np.empty_like(self._gates), np.concatenate(heads[1:])
        kept = self._gates, self._memory, self._squashed[1:]
        d_outputs = np.ascontiguousarray(heads[0][self._order])
        kernels.lstm_run_back(
            kernels.rows(h2h, slice(0, h2h.rows)), *kept, d_outputs, carried, d_gates
        )
        if dxs[0] is not None:
            kernels.matmul(i2h, _by_unit(d_gates), _by_unit(dxs[0][self._order]), transposed=True)
        for target, part in zip(dxs[1:], carried):
            if target is not None:
                target[0] = part
        d_bias, factor = Whole(np.einsum("tbg->g", d_gates)), _by_unit(d_gates)
        return [Outer(factor, self._x), d_bias, Outer(factor, _by_unit(self._hidden[:-1])), d_bias]


def _by_unit(sequence: np.ndarray) -> np.ndarray:
    return sequence.transpose(2, 0, 1)
