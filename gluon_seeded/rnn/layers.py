from __future__ import annotations

from typing import Any

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers
from ..nn.layer import SeededLayer
from ..weight import SeededWeight


class _Recurrent(layers.OwnKernel, SeededLayer):
    """Runs step by step: the stock fused operator needs every weight built, in one array."""

    @staticmethod
    def unsupported(layer: gluon.Block) -> str | None:
        for name, value in list(layers.recurrence(layer)._asdict().items())[-5:]:
            if value is not None and value is not False:
                return f"{name}={value} is not supported by seeded layers; use the stock layer"
        return None

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_input(inputs)
        if inputs.ndim != 3:
            layout = layers.recurrence(self).layout
            raise ValueError(f"{self.name}: the layout is {layout}, not {inputs.shape}")
        return super().__call__(inputs, *args, **kwargs)

    def run_sequence(
        self, inputs: nd.NDArray, states: Any, lengths: Any, weights: dict[str, SeededWeight]
    ) -> tuple[nd.NDArray, list[nd.NDArray]]:
        options = layers.recurrence(self)
        if len(states) != len(self.state_info()):
            raise ValueError(
                f"{self.name} takes {len(self.state_info())} states, not {len(states)}"
            )
        for state in states:
            self._check_input(state)
        for side in options.sides:
            first = weights[f"{side}0_i2h_weight"]
            self._fit(first, (first.shape[0], inputs.shape[2]), inputs)

        x = _swap_layout(inputs.as_nd_ndarray(), options.layout)
        starts = zip(*(ops.unstack(state.as_nd_ndarray()) for state in states))
        ends = []
        for layer in range(options.layers):
            if layer and options.dropout:
                x = nd.Dropout(x, p=options.dropout)
            outputs = []
            for side in options.sides:
                i2h, h2h = (
                    [weights[f"{side}{layer}_{link}_{part}"].slice for part in ("weight", "bias")]
                    for link in ("i2h", "h2h")
                )
                output, end = ops.recurrence(options.mode, x, next(starts), i2h, h2h, side == "r")
                outputs.append(output)
                ends.append(end)
            x = nd.concat(*outputs, dim=2) if len(outputs) > 1 else outputs[0]
        stacked = [arrays.flavoured(nd.stack(*parts)) for parts in zip(*ends)]
        return arrays.flavoured(_swap_layout(x, options.layout)), stacked


def _swap_layout(x: nd.NDArray, layout: str) -> nd.NDArray:
    return x.swapaxes(0, 1) if layout == "NTC" else x


class RNN(_Recurrent, gluon.rnn.RNN):
    """`gluon.rnn.RNN` with seeded weights."""


class LSTM(_Recurrent, gluon.rnn.LSTM):
    """`gluon.rnn.LSTM` with seeded weights."""


class GRU(_Recurrent, gluon.rnn.GRU):
    """`gluon.rnn.GRU` with seeded weights."""
