"""Changes to a whole series of ops, each of one input and one output, within its node."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._mx import memory
from ..tape import Call, Gradients, Op, Remade, Saved, Sources, Value, buffers
from .dense import Dense


def with_shortcut(series: Sequence[Op]) -> list[Op]:
    """y = x + f(x). The last op must not save its own result, which the sum overwrites."""
    *before, last = (start := _Start(series[0])), *series[1:]
    return [*before, _End(last, start)]


def recomputed(series: Sequence[Op]) -> list[Op]:
    """The same ops. Those before the last Dense one keep nothing, and run again in backward."""
    last = max((number for number, op in enumerate(series) if isinstance(op, Dense)), default=0)
    return [*map(_Again, series[:last]), *series[last:]]


class _Wrapper(Op):
    def __init__(self, op: Op) -> None:
        self._op, self.shapes, self.layer = op, op.shapes, op.layer
        self.weights, self.vectors = op.weights, op.vectors


class _Start(_Wrapper):
    x: Value
    """On its way to the end."""
    dy: np.ndarray
    """On its way back."""

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (self.x,) = inputs
        return self._op.forward(call, inputs, outputs)

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        sources = self._op.backward(call, heads, gradients)
        if (dx := gradients[0]) is not None:
            dx += self.dy
        del self.dy
        return sources


class _End(_Wrapper):
    def __init__(self, op: Op, start: _Start) -> None:
        super().__init__(op)
        self._start = start

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        self._op.forward(call, inputs, outputs)
        (y,), (x, saved), last = outputs, vars(self._start).pop("x"), inputs[0].saved
        y += x
        # Every second sum is kept, or backward would begin by making a whole net's again.
        if not isinstance(last, _SecondRun) or isinstance(saved, Remade):
            return None
        # The last such sum has left a hole in the heap, which is by now too small for the next.
        memory.release_freed_if_large(y.nbytes)
        branch = _SecondRun(self._op, call, last)
        return Remade(branch, y.shape, lambda values, out: np.add(values, saved.load(), out=out))

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        self._start.dy = heads[0]
        return self._op.backward(call, heads, gradients)


class _SecondRun(Saved):
    """An op's result. The first reader makes it again, and with it all that the op saves."""

    def __init__(self, op: Op, first: Call, x: Saved) -> None:
        self._op, self._x, self._call = op, x, _like(first, is_recorded=True)
        self._result: np.ndarray | None = None

    def load(self) -> np.ndarray:
        if self._result is None:
            result = buffers.empty(self._op.shapes[0])
            self._op.forward(self._call, [Value.kept(self._x.load())], [result])
            self._result = result
        return self._result

    def claim(self) -> int:
        return self._x.claim()

    def saved(self) -> dict[str, object]:
        self.load()
        return vars(self._call.saved)


class _Again(_Wrapper):
    def forward(self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]) -> Saved:
        self._op.forward(_like(call, is_recorded=False), inputs, outputs)
        call.save(again=(again := _SecondRun(self._op, call, inputs[0].saved)))
        return again

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        vars(call.saved).update(call.saved.again.saved())
        return self._op.backward(call, heads, gradients)


def _like(call: Call, is_recorded: bool) -> Call:
    """What this call saves is neither compressed nor counted."""
    return Call(call.ctx, call.matrices, call.vectors, call.learns, is_recorded, None)
