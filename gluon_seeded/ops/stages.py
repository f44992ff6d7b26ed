"""Operators from one array to one array, any series of which is one node of the graph.

A node costs a copy of its input, and a hand-over between MXNet's threads each way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple, Optional

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .. import kernels
from .._mx import graph
from ..core import Matrix
from ..core.sources import Source
from ..weight.call import Call
from ..weight.storage import Slice
from .window import Shape


class Operands(NamedTuple):
    ctx: mx.Context
    matrices: Sequence[Matrix]
    vectors: Sequence[np.ndarray]
    x: np.ndarray
    y: np.ndarray
    """For the stage to fill. It may keep both."""


Backward = Callable[
    [Sequence[Matrix], np.ndarray, Optional[np.ndarray], graph.Gradients], Sequence[Source]
]
"""Takes the weights and `dy`, fills `dx` and the vectors' gradients, and returns the weights'."""


class Stage(NamedTuple):
    shape: Shape
    """Of its output."""
    forward: Callable[[Operands], Backward]
    weights: Sequence[Slice] = ()
    vectors: Sequence[nd.NDArray] = ()
    """The values of its ordinary Parameters."""
    batch_last: bool = False
    """Whether its arrays have their first axis moved to the end, which `shape` does not show."""


class _Taken(NamedTuple):
    """What backward needs of a stage. Holding an NDArray would keep the graph alive."""

    backward: Backward
    input_shape: Shape
    weights: int
    vectors: slice


def run(
    x: nd.NDArray, shape: Shape, stages: Sequence[Stage], matrix: bool = False, read: bool = True
) -> nd.NDArray:
    """Pass `x`, which has this shape, through the stages. `matrix` is that of `Call.finish`.

    Without `read`, the first stage has `x` in a form of its own.
    """
    stages = list(_with_turns(shape, stages))
    call = Call(x.ctx, *(weight for stage in reversed(stages) for weight in stage.weights))
    values = call.input(x, shape) if read else np.broadcast_to(np.nan, call.note(x, shape))
    unused, inputs = len(call.matrices), 1
    is_recording, wanted, taken = autograd.is_recording(), call.wanted, []
    for number, stage in enumerate(stages, 1):
        matrices = call.matrices[unused - len(stage.weights) : unused]
        vectors = [call.input(vector) for vector in stage.vectors]
        room = (*stage.shape[1:], stage.shape[0]) if stage.batch_last else stage.shape
        y = call.output(*room) if number == len(stages) else _empty(room)
        back = stage.forward(Operands(call.ctx, matrices, vectors, values, y))
        if is_recording:
            own = slice(inputs, inputs + len(vectors))
            taken.append(_Taken(back, values.shape, len(matrices), own))
        values, unused, inputs = y, unused - len(matrices), inputs + len(vectors)
        del back

    def backward(
        matrices: Sequence[Matrix], dy: np.ndarray, gradients: graph.Gradients
    ) -> Iterator[Source]:
        """Last stage first, so that each one's gradient is sampled and freed before the next."""
        done = 0
        for number, stage in reversed(list(enumerate(taken))):
            own, done = matrices[done : done + stage.weights], done + stage.weights
            is_wanted = any(wanted[done:]) or any(
                gradient is not None for gradient in gradients[: stage.vectors.start]
            )
            dx = _empty(stage.input_shape) if number and is_wanted else gradients[0]
            yield from stage.backward(own, dy, dx, gradients[stage.vectors])
            if dx is None:
                return
            dy = dx

    return call.finish(backward, matrix)


def _with_turns(shape: Shape, stages: Sequence[Stage]) -> Iterator[Stage]:
    """Move the batch only where neighbours differ on its place. Outside, it is first."""
    batch_last = False
    for stage in stages:
        if stage.batch_last != batch_last:
            yield _turning(shape, stage.batch_last)
        yield stage
        shape, batch_last = stage.shape, stage.batch_last
    if batch_last:
        yield _turning(shape, False)


def _turning(shape: Shape, batch_last: bool) -> Stage:
    before = (shape[0], math.prod(shape[1:]))[:: 1 if batch_last else -1]

    def backward(_: object, dy: np.ndarray, dx: np.ndarray | None, __: object) -> list[Source]:
        if dx is not None:
            kernels.transpose(dy.reshape(before[::-1]), dx.reshape(before))
        return []

    def forward(given: Operands) -> Backward:
        kernels.transpose(given.x.reshape(before), given.y.reshape(before[::-1]))
        return backward

    return Stage(shape, forward, batch_last=batch_last)


def reshaping(shape: Shape) -> Stage:
    def backward(_: object, dy: np.ndarray, dx: np.ndarray | None, __: object) -> list[Source]:
        if dx is not None:
            dx[...] = dy.reshape(dx.shape)
        return []

    def forward(given: Operands) -> Backward:
        given.y[...] = given.x.reshape(shape)
        return backward

    return Stage(shape, forward)


def _empty(shape: Shape) -> np.ndarray:
    return np.empty(shape, np.float32)
