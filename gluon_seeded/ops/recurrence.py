"""One direction of one recurrent layer, over a whole sequence, as one node of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

import numpy as np

import mxnet as mx
from mxnet import nd

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Outer, Source, Whole
from ..weight.call import Call
from ..weight.storage import Slice
from . import device
from .cells import Elman, Gru, Lstm

Gates = Union[Elman, Gru, Lstm]
_KEPT = 1 << 21  # the most values of a recurrent weight that are built once for a whole pass


class Cell(NamedTuple):
    """One direction of one layer."""

    gates: Gates
    weights: Sequence[Slice]
    """The input's weight and bias, the state's weight and bias, and perhaps a projection."""


def recurrence(
    cell: Cell,
    x: nd.NDArray,
    state: Sequence[nd.NDArray],
    lengths: np.ndarray | None,
    reverse: bool,
) -> list[nd.NDArray]:
    """The outputs for `x` of shape (time, batch, features), and then the last state.

    A state's arrays are (1, batch, units). Past its length, a sequence has outputs of zero, and its
    state stands still.
    """
    call = Call(x.ctx, *cell.weights)
    inputs, firsts = call.input(x), [call.input(part) for part in state]
    run = _Run(call.ctx, cell.gates, inputs, lengths, reverse)
    y = call.output(*inputs.shape[:2], firsts[0].shape[2])
    run.forward(call.matrices, firsts, y, [call.output(*part.shape) for part in firsts])
    return call.finish_all(run.backward)


def unstack(x: nd.NDArray) -> list[nd.NDArray]:
    """The parts along the first axis, which they keep."""
    return [x] if len(x) == 1 else nd.split(x, num_outputs=len(x), axis=0)


class _Run:
    """Arrays that it keeps are (step, units, batch), in the order of the run."""

    def __init__(
        self,
        ctx: mx.Context,
        gates: Gates,
        x: np.ndarray,
        lengths: np.ndarray | None,
        reverse: bool,
    ) -> None:
        self._ctx, self._cell, self._order = ctx, gates, slice(None, None, -1 if reverse else 1)
        self._x = self._by_unit(x)
        times = np.arange(len(x))[self._order]
        self._ended = None if lengths is None else times[:, None, None] >= lengths

    def forward(
        self,
        matrices: Sequence[Matrix],
        firsts: Sequence[np.ndarray],
        y: np.ndarray,
        lasts: Sequence[np.ndarray],
    ) -> None:
        i2h, i2h_bias, h2h, h2h_bias, *h2r = matrices
        ctx, ended, (_, steps, batch) = self._ctx, self._ended, self._x.shape
        gates = self._gates = np.empty((steps, i2h.rows, batch), np.float32)
        device.matmul(ctx, i2h, self._x, gates.swapaxes(0, 1), bias=kernels.vector(i2h_bias))
        states = self._states = [_empty(steps + 1, first.shape[2], batch) for first in firsts]
        for state, first in zip(states, firsts):
            state[0] = first[0].T
        self._hidden = _empty(steps, h2r[0].cols, batch) if h2r else states[0][1:]
        self._notes = []

        h2h, *h2r = (_kept(w, steps) for w in (h2h, *h2r))
        fed, bias = _empty(h2h.rows, batch), kernels.vector(h2h_bias)
        for t in range(steps):
            old, new = [s[t] for s in states], [self._hidden[t], *(s[t + 1] for s in states[1:])]
            device.matmul(ctx, h2h, old[0], fed, bias=bias)
            self._notes.append(self._cell.forward(gates[t], fed, old, new))
            if h2r:
                device.matmul(ctx, h2r[0], new[0], states[0][t + 1])
            for state in states if ended is not None else []:
                np.copyto(state[t + 1], state[t], where=ended[t])  # type: ignore[index]

        outputs = states[0][1:] if ended is None else np.where(ended, 0, states[0][1:])
        y[self._order] = outputs.swapaxes(1, 2)
        for last, state in zip(lasts, states):
            last[0] = state[-1].T

    def backward(
        self, matrices: Sequence[Matrix], heads: Sequence[np.ndarray], dxs: graph.Gradients
    ) -> list[Source]:
        i2h, _, h2h, _, *h2r = matrices
        ctx, ended, gates, states = self._ctx, self._ended, self._gates, self._states
        d_outputs = np.array(heads[0][self._order].swapaxes(1, 2), order="C")
        carried = [np.array(head[0].T, order="C") for head in heads[1:]]
        d_gates = np.empty_like(gates)
        d_fed = np.empty_like(gates) if isinstance(self._cell, Gru) else d_gates

        undo_h2h, *undo_h2r = (_Transposed(ctx, w, len(gates)) for w in (h2h, *h2r))
        for t in reversed(range(len(gates))):
            d_outputs[t] += carried[0]
            due = [d_outputs[t], *carried[1:]]
            if ended is not None:
                due = [d_outputs[t], *(part.copy() for part in due[1:])]
                for part in due:
                    np.copyto(part, 0, where=ended[t])
            inner = [undo_h2r[0].times(due[0]), *due[1:]] if h2r else due
            old = [state[t] for state in states]
            fed, direct = self._cell.backward(gates[t], self._notes[t], old, inner, d_gates[t])
            if d_fed is not d_gates:
                d_fed[t] = fed
            earlier = [undo_h2h.times(fed), *(part for part in direct[1:] if part is not None)]
            if direct[0] is not None:
                earlier[0] += direct[0]
            for new, part in zip(earlier, carried) if ended is not None else []:
                np.copyto(new, part, where=ended[t])  # type: ignore[index]
            carried = earlier

        if dxs[0] is not None:
            device.matmul(ctx, i2h, d_gates.swapaxes(0, 1), self._by_unit(dxs[0]), transposed=True)
        for target, part in zip(dxs[1:], carried):
            if target is not None:
                target[0] = part.T
        d_bias = Whole(d_gates.sum(0).sum(1))
        sources = [
            Outer(d_gates.swapaxes(0, 1), self._x),
            d_bias,
            Outer(d_fed.swapaxes(0, 1), states[0][:-1].swapaxes(0, 1)),
            d_bias if d_fed is d_gates else Whole(d_fed.sum(0).sum(1)),
            Outer(d_outputs.swapaxes(0, 1), self._hidden.swapaxes(0, 1)),
        ]
        return sources[: len(matrices)]

    def _by_unit(self, sequence: np.ndarray) -> np.ndarray:
        return sequence[self._order].transpose(2, 0, 1)


class _Transposed:
    """W.T @ x, for each step of a pass."""

    def __init__(self, ctx: mx.Context, w: Matrix, steps: int) -> None:
        self._ctx, self._units, self._w = ctx, w.cols, _kept(w, steps)
        self._is_turned = self._w is not w
        if self._is_turned:
            self._w = Matrix.dense(kernels.transpose(self._w.delta.reshape(w.rows, w.cols)))

    def times(self, x: np.ndarray) -> np.ndarray:
        out = _empty(self._units, x.shape[1])
        device.matmul(self._ctx, self._w, x, out, transposed=not self._is_turned)
        return out


def _kept(w: Matrix, steps: int) -> Matrix:
    if steps < 3 or w.size > _KEPT or kernels.is_sparse(w):
        return w
    return Matrix.dense(kernels.rows(w, slice(0, w.rows)))


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)
