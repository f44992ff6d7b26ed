from __future__ import annotations

import math
from typing import Any

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers
from ..nn.layer import SeededLayer, on_weights
from ..weight import SeededWeight


class _Operators:
    """`mx.nd` with a seeded FullyConnected, so that the stock cells' own gate code runs."""

    def __getattr__(self, name: str) -> Any:
        return getattr(nd, name)

    @staticmethod
    def FullyConnected(
        data: nd.NDArray, weight: SeededWeight, bias: SeededWeight, **_: Any
    ) -> nd.NDArray:
        return ops.dense(data, weight.slice, bias.slice, flatten=True)


class _Cell(SeededLayer):
    def _count_call(self) -> None:
        layers.count_step(self)

    @on_weights(inputs=2)
    def hybrid_forward(
        self, F: Any, x: nd.NDArray, states: list[nd.NDArray], *given: Any, **weights: SeededWeight
    ) -> tuple[nd.NDArray, list[nd.NDArray]]:
        shapes = [info["shape"] for info in self.state_info(len(x))]
        if [state.shape for state in states] != shapes:
            found = [state.shape for state in states]
            raise ValueError(f"{self.name}: expected states of shapes {shapes}, not {found}")
        for array in (x, *states):
            self._check_input(array)
        self._fit(self.i2h_weight, (self.i2h_weight.shape[0], math.prod(x.shape[1:])), x)
        states = [state.as_nd_ndarray() for state in states]
        y, states = super().hybrid_forward(
            _Operators(), x.as_nd_ndarray(), states, *given, **weights
        )
        return arrays.flavoured(y), [arrays.flavoured(state) for state in states]


class RNNCell(_Cell, gluon.rnn.RNNCell):
    """`gluon.rnn.RNNCell` with seeded weights."""


class LSTMCell(_Cell, gluon.rnn.LSTMCell):
    """`gluon.rnn.LSTMCell` with seeded weights."""


class GRUCell(_Cell, gluon.rnn.GRUCell):
    """`gluon.rnn.GRUCell` with seeded weights."""
