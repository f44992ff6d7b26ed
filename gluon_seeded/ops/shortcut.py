"""y = x + f(x), for a series of ops f, without leaving its node."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..tape import Call, Gradients, Op, Saved, Sources, Value


def with_shortcut(series: Sequence[Op]) -> list[Op]:
    """The same ops, of which the last also adds the first one's input."""
    *before, last = (start := _Start(series[0])), *series[1:]
    return [*before, _End(last, start)]


class _Wrapper(Op):
    def __init__(self, op: Op) -> None:
        self._op, self.shapes, self.layer = op, op.shapes, op.layer
        self.weights, self.vectors = op.weights, op.vectors


class _Start(_Wrapper):
    passing: np.ndarray
    """The input on its way to the end, or the result's gradient on its way back."""

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        self.passing = inputs[0].array
        return self._op.forward(call, inputs, outputs)

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        sources = self._op.backward(call, heads, gradients)
        if (dx := gradients[0]) is not None:
            dx += self.passing
        del self.passing
        return sources


class _End(_Wrapper):
    """Its op must not save its own result, which the sum overwrites."""

    def __init__(self, op: Op, start: _Start) -> None:
        super().__init__(op)
        self._start = start

    def forward(self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]) -> None:
        self._op.forward(call, inputs, outputs)
        np.add(outputs[0], self._start.passing, out=outputs[0])
        del self._start.passing

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        self._start.passing = heads[0]
        return self._op.backward(call, heads, gradients)
