"""Any series of ops as one node of autograd's graph, which costs two hand-overs between threads."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .._mx import arrays, bulking, graph, threads, topology
from ..weight.use import Use
from . import accounts, buffers, compression, inputs, layouts, room, saved
from .op import Call, Gradients, Op, Shape
from .saved import Kept, Saved, Value

_TEMPORARIES = 3  # arrays that an op may take from the pool, or stock operators beside a node
_large_turn = threading.Lock()


def run(
    ops: Sequence[Op], *given: nd.NDArray, ctx: mx.Context | None = None, matrix: bool = False
) -> list[nd.NDArray]:
    """The last op's results. The first takes the `given` arrays, and each other the last's result.

    With `matrix`, a result of two axes may go on to a sparse product.
    """
    threads.calm_openmp()
    ctx, is_recorded = ctx or given[0].ctx, autograd.is_recording()
    uses = [[Use(weight, ctx, is_recorded) for weight in op.weights] for op in ops]
    ctx = next((own[0].ctx for own in uses if own), ctx)
    running = accounts.running_layer()
    layers = [running if op.layer is None else op.layer for op in ops]
    reads = given if ops[0].reads_inputs else ()
    compresses = compression.bits_of(layers[0]) < 32
    values = [inputs.read(x, is_recorded, compresses) for x in reads]
    shapes = [value.array.shape for value in values] or [x.shape for x in given]
    node = _Node(ops, shapes, is_frugal=compresses or accounts.is_holding_back())
    firsts = [value.saved for value in values] if is_recorded else []
    for op, own, layer in zip(ops, uses, layers):
        taken = op.shapes if op is ops[-1] else []
        node.make_room([op.shapes[0], *(value.array.shape for value in values)], taken)
        vectors = [saved.copied(vector, vector.shape) for vector in op.vectors]
        matrices, learns = [use.matrix() for use in own], [use.learns for use in own]
        call = Call(ctx, matrices, vectors, learns, is_recorded, layer)
        if op is ops[-1]:
            results, outputs = zip(*(arrays.allocate(shape, ctx) for shape in op.shapes))
        else:
            outputs = (buffers.empty(_in_memory(op)),)
        remade = op.forward(call, values, outputs)
        remade = remade if saved.is_notable(outputs[0].size) else None
        values = [Value(outputs[0], remade or Kept(outputs[0]))]
        node.steps.append(_Step(op, call, own))
    results = [arrays.moved(result, ctx) for result in results]
    if is_recorded:
        results = node.record(given, results, matrix)
        if outputs[0].size >= saved.LARGE:
            bulking.avoid_in_next_pass()
        node.remember(results, outputs, remade)
        for x, first in zip(given, firsts):
            inputs.share_snapshot(x, first)
    del values, firsts
    buffers.collect()
    node.make_room([], _TEMPORARIES * [op.shapes[0]])
    return results


class _Step(NamedTuple):
    op: Op
    call: Call
    uses: list[Use]


class _Node:
    """It must not hold the results or the inputs, or the graph would keep itself alive."""

    def __init__(self, ops: Sequence[Op], input_shapes: list[Shape], is_frugal: bool) -> None:
        self.steps: list[_Step] = []
        self._input_shapes = input_shapes
        self._make_room = room.make_frugally if is_frugal else room.make
        largest = max(map(math.prod, [*input_shapes, *(op.shapes[0] for op in ops)]))
        self._is_large = largest >= saved.LARGE * (1 if is_frugal else 4)
        self._origin: inputs.Origin | None = None

    def make_room(self, operands: Sequence[Shape], outside: Sequence[Shape]) -> None:
        """Before an op on such arrays, while MXNet fills those `outside` the pool."""
        if self._is_large:
            inside = _TEMPORARIES * max(map(math.prod, operands), default=0)
            self._make_room(4 * sum(map(math.prod, outside)), 4 * inside)

    def record(
        self, given: Sequence[nd.NDArray], results: list[nd.NDArray], matrix: bool
    ) -> list[nd.NDArray]:
        sources, last = list(given), self.steps[-1].op
        shapes = [*last.shapes, *self._input_shapes]
        for op, call, uses in self.steps:
            for use in uses:
                sources += use.variables()
                shapes += use.shapes
            sources += op.vectors
            shapes += [vector.shape for vector in call.vectors]
        if not sources:
            return results
        is_host = arrays.is_host(self.steps[0].call.ctx)
        backward = self._backward_in_turn if is_host and self._is_large else self._backward
        self._after_pass = graph.record(sources, results, backward, shapes if is_host else None)
        return [graph.dense_gradient(results[0], last.shapes[0])] if matrix else results

    def remember(
        self, results: list[nd.NDArray], outputs: Sequence[np.ndarray], remade: Saved | None
    ) -> None:
        """Let later nodes know the result as ours."""
        is_worthwhile = len(results) == 1 and outputs[0].size >= saved.LARGE
        if is_worthwhile and topology.name_of(results[0]):
            layouts.vouch_for(results[0])
            self._origin = inputs.Origin(results[0], outputs[0], remade) if remade else None

    def _backward_in_turn(self, heads: Sequence[np.ndarray], gradients: Gradients) -> None:
        """MXNet would run a block's branches at once: no sooner, and with the arrays of both."""
        with _large_turn:
            self._backward(heads, gradients)

    def _backward(self, heads: Sequence[np.ndarray], gradients: Gradients) -> None:
        """Last op first. Each one's gradients and saved values are freed before the next runs."""
        first = next(number for number, wanted in enumerate(gradients) if wanted is not None)
        end, is_final = len(gradients), not graph.is_retained()
        for number in reversed(range(len(self.steps))):
            op, call, uses = self.steps[number]
            before = self.steps[number - 1].op.shapes if number else self._input_shapes
            self.make_room([op.shapes[0], *before], [] if number else before)
            start = end - len(op.vectors) - sum(len(use.shapes) for use in uses)
            rest = iter(gradients[start:end])
            targets = [list(itertools.islice(rest, len(use.shapes))) for use in uses]
            call.matrices = [use.matrix() for use in uses]
            call.learns = [any(array is not None for array in own) for own in targets]
            call.slopes, call.is_final, call.after_pass = list(rest), is_final, self._after_pass
            dxs: Gradients = gradients[:start]
            if number:
                dxs = [
                    buffers.empty(_in_memory(self.steps[number - 1].op)) if first < start else None
                ]
            _hand_over(uses, op.backward(call, heads, dxs), targets)
            call.slopes = ()
            if is_final:
                vars(call.saved).clear()
            if first >= start:
                break
            heads, end = dxs, start  # type: ignore[assignment]
        if is_final:
            self.steps, self._origin = [], None
        del heads, dxs
        self.make_room([], _TEMPORARIES * self._input_shapes)


def _hand_over(uses: list[Use], sources: Sequence, targets: list[list]) -> None:
    for use, source, own in zip(uses, sources, targets):
        if any(array is not None for array in own):
            use.receive(source, *own)


def _in_memory(op: Op) -> Shape:
    shape = op.shapes[0]
    return (*shape[1:], shape[0]) if op.batch_last else shape
