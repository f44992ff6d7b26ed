"""Ops that only move values, and the series of ops that needs them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mxnet import nd

from .. import kernels, tape
from ..tape import Call, Gradients, Op, Remade, Saved, Shape, Sources, Value


def in_series(ops: Sequence[Op], x: nd.NDArray, shape: Shape, matrix: bool = False) -> nd.NDArray:
    """Pass `x`, which has this shape, through ops of one input and output. See `tape.run`."""
    return tape.run(list(_with_moves(ops, shape)), x, matrix=matrix)[0]


def _with_moves(ops: Sequence[Op], shape: Shape) -> Iterator[Op]:
    """Move the batch only where neighbours differ on its place. Outside, it is first."""
    batch_last = False
    for op in ops:
        if op.batch_last != batch_last:
            move = _MoveBatch(shape, op.batch_last)
            move.layer = op.layer
            yield move
        yield op
        shape, batch_last = op.shapes[0], op.batch_last
    if batch_last:
        yield _MoveBatch(shape, False)


class _MoveBatch(Op):
    def __init__(self, shape: Shape, batch_last: bool) -> None:
        self.shapes, self.batch_last = [shape], batch_last
        self._before = (shape[0], math.prod(shape[1:]))[:: 1 if batch_last else -1]

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,) = inputs, outputs
        self._move(x.array, y)
        return Remade(x.saved, y.shape, self._move) if x.is_held_elsewhere else None

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        if (dx := gradients[0]) is not None:
            kernels.transpose(heads[0].reshape(self._before[::-1]), dx.reshape(self._before))
        return []

    def _move(self, x: np.ndarray, y: np.ndarray) -> None:
        kernels.transpose(x.reshape(self._before), y.reshape(self._before[::-1]))


class Reshape(Op):
    def __init__(self, shape: Shape) -> None:
        self.shapes = [shape]

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,) = inputs, outputs
        _copy(x.array, y)
        return Remade(x.saved, y.shape, _copy) if x.is_held_elsewhere else None

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        if gradients[0] is not None:
            _copy(heads[0], gradients[0])
        return []


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    target[...] = source.reshape(target.shape)
