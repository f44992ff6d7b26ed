"""y = max(x, 0), alone or as the last step of another op. Backward needs one bit for each value."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..tape import Call, Gradients, Op, Remade, Saved, Shape, Sources, Value, buffers


class Relu(Op):
    def __init__(self, shape: Shape, batch_last: bool) -> None:
        self.shapes, self.batch_last = [shape], batch_last

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,) = inputs, outputs
        call.save(gate=(gate := kernels.gate(x.array, y)))
        return gated(x.saved, y.shape, gate) if isinstance(x.saved, Remade) else None

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        if gradients[0] is not None:
            kernels.passed(heads[0], call.saved.gate, gradients[0])
        return []


def gated(x: Saved, shape: Shape, gate: np.ndarray) -> Saved:
    """A ReLU's output, remade by its gate: the maximum of a compressed input would be biased."""
    return Remade(x, shape, lambda values, out: kernels.passed(values, gate, out))


def save_gate(call: Call, y: np.ndarray) -> None:
    """For an op that has rectified its output."""
    if call.is_recorded:
        call.save(gate=kernels.gate(y))


def before_gate(call: Call, dy: np.ndarray) -> np.ndarray:
    """The gradient of that op's output before it was rectified."""
    return kernels.passed(dy, call.saved.gate, buffers.empty(dy.shape))
