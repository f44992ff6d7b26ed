"""y = x * sigmoid(a x + b x^3), times a second input if there is one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..tape import Call, Gradients, Op, Remade, Saved, Shape, Sources, Value, buffers


class Gated(Op):
    def __init__(self, shape: Shape, curve: tuple[float, float]) -> None:
        self.shapes, self._curve = [shape], curve

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x, *others), (y,), curve = inputs, outputs, self._curve
        other = others[0].saved if others else None

        def make(x: np.ndarray, y: np.ndarray) -> None:
            kernels.loops().gated(x.reshape(-1), _flat(other), curve, y.reshape(-1))

        factor = others[0].array.reshape(-1) if others else None
        kernels.loops().gated(x.array.reshape(-1), factor, curve, y.reshape(-1))
        call.save(**dict(zip(("x", "other"), inputs)))
        return None if call.compresses else Remade(x.saved, y.shape, make)  # it is not linear

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        x, other = _flat(call.saved.x), _flat(vars(call.saved).get("other"))
        dy = heads[0].reshape(-1)
        dx, *rest = (buffers.empty(dy.shape) if a is None else a.reshape(-1) for a in gradients)
        kernels.loops().gated_backward(x, other, self._curve, dy, dx, rest[0] if rest else None)
        return []


def _flat(saved: Saved | None) -> np.ndarray | None:
    return None if saved is None else saved.load().reshape(-1)
