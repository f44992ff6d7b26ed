"""One direction of one recurrent layer, over a whole sequence, as one node of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Union

import numpy as np

import mxnet as mx
from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from ..core import Matrix
from ..core.sources import Outer, Source, Whole
from ..weight.call import Call
from ..weight.storage import Slice
from . import device, small_lstm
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
    h2h, is_plain = call.matrices[2], len(cell.weights) == 4 and lengths is None
    is_plain &= isinstance(cell.gates, Lstm) and cell.gates.clip is None
    is_small = len(inputs) > 2 and h2h.size <= small_lstm.LARGEST and not kernels.is_sparse(h2h)
    run = (
        small_lstm.SmallLstm(inputs, reverse)
        if is_plain and is_small and arrays.is_host(call.ctx)
        else _Run(call.ctx, cell.gates, inputs, lengths, reverse)
    )
    y = call.output(*inputs.shape[:2], firsts[0].shape[2])
    run.forward(call.matrices, firsts, y, [call.output(*part.shape) for part in firsts])
    return call.finish_all(run.backward)


def unstack(x: nd.NDArray) -> list[nd.NDArray]:
    """The parts along the first axis, which they keep."""
    return [x] if (count := len(x)) == 1 else [x[n : n + 1] for n in range(count)]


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

        feed, *project = (_product(ctx, w, steps, False) for w in (h2h, *h2r))
        fed, bias = _empty(h2h.rows, batch), kernels.vector(h2h_bias)
        self._olds = list(zip(*states))
        for t, new in enumerate(zip(self._hidden, *(state[1:] for state in states[1:]))):
            old = self._olds[t]
            feed(old[0], fed, bias)
            self._notes.append(self._cell.forward(gates[t], fed, old, new))
            if h2r:
                project[0](new[0], states[0][t + 1], None)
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

        unfeed, *unproject = (_product(ctx, w, len(gates), True) for w in (h2h, *h2r))
        for t in reversed(range(len(gates))):
            due = [d_outputs[t], *carried[1:]]
            due[0] += carried[0]
            if ended is not None:
                due[1:] = [part.copy() for part in due[1:]]
                for part in due:
                    np.copyto(part, 0, where=ended[t])
            if h2r:
                unproject[0](due[0], inner := np.empty_like(self._hidden[t]), None)
                due[0] = inner
            fed, direct = self._cell.backward(
                gates[t], self._notes[t], self._olds[t], due, d_gates[t]
            )
            if d_fed is not d_gates:
                d_fed[t] = fed
            earlier: list[Any] = [_empty(*carried[0].shape), *direct[1:]]
            unfeed(fed, earlier[0], None)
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


def _product(ctx: mx.Context, w: Matrix, steps: int, transposed: bool) -> Callable[..., None]:
    """`(x, out, bias)`, for each step of a pass."""
    if steps > 2 and w.size <= _KEPT and not kernels.is_sparse(w):
        values = kernels.rows(w, slice(0, w.rows))
        w, transposed = Matrix.dense(kernels.transpose(values) if transposed else values), False
    if arrays.is_host(ctx):
        return kernels.repeated(w, transposed)
    return lambda x, out, bias: device.matmul(ctx, w, x, out, 1, transposed, bias)


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)
