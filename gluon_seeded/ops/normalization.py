"""BatchNorm in training, and LayerNorm. Each saves its input, and remakes its output from that."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from .._mx.topology import Topology
from ..tape import Call, Gradients, Op, Remade, Saved, Shape, Sources, Value
from .window import planes

Bounds = tuple[float, float]
"""An activation: values below the first become 0, and those above the second become that."""
LINEAR, RELU = (-math.inf, math.inf), (float(np.finfo(np.float32).tiny), math.inf)

# By the id of a running mean: an op that has yet to move it.
_pending: weakref.WeakValueDictionary[int, BatchNorm] = weakref.WeakValueDictionary()


class BatchNorm(Op):
    """Over axis 1. `vectors` are gamma and beta, then the running mean and variance."""

    def __init__(
        self,
        shape: Shape,
        vectors: Sequence[nd.NDArray],
        momentum: float,
        epsilon: float,
        bounds: Bounds,
        batch_last: bool,
    ) -> None:
        self.shapes, self.batch_last, self._planes = [shape], batch_last, planes(shape, batch_last)
        self.vectors, self._running = [v.as_nd_ndarray() for v in vectors[:2]], vectors[2:]
        self._momentum, self._settings = momentum, (epsilon, bounds)

    def forward(self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]) -> Saved:
        (x,), (y,), flat = inputs, outputs, self._planes
        settings = call.vectors[0], call.vectors[1], *self._settings
        moments = kernels.batch_norm(x.array.reshape(flat), *settings, y.reshape(flat))
        call.save(x=x, moments=moments)
        if _pending.setdefault(id(self._running[0]), self) is not self:
            graph.inspectors.add(self)

        def remake(x: np.ndarray, y: np.ndarray) -> None:
            kernels.normalize(x.reshape(flat), *settings, moments, y.reshape(flat))

        return Remade(x.saved, y.shape, remake)

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        x, moments = call.saved.x.load().reshape(self._planes), call.saved.moments
        dy, dx = (a if a is None else a.reshape(self._planes) for a in (*heads, *gradients))
        settings = call.vectors[0], call.vectors[1], *self._settings
        _fill(call.slopes, kernels.batch_norm_backward(x, *settings, moments, dy, dx))
        call.after_pass(partial(_blend, self._running, moments, self._momentum))  # as MXNet does
        return []

    @staticmethod
    def inspect(topology: Topology, repeats: list[BatchNorm]) -> None:
        """Nothing: once a pass has its graph, it orders the updates of a layer's several uses."""


class LayerNorm(Op):
    """Over the last axis."""

    def __init__(self, shape: Shape, vectors: Sequence[nd.NDArray], epsilon: float) -> None:
        self.shapes, self.vectors = [shape], [vector.as_nd_ndarray() for vector in vectors]
        self._rows, self._epsilon = (math.prod(shape[:-1]), shape[-1]), epsilon

    def forward(self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]) -> Saved:
        (x,), (y,), (gamma, beta) = inputs, outputs, call.vectors
        rows, epsilon = self._rows, self._epsilon

        def make(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return kernels.layer_norm(x.reshape(rows), gamma, beta, epsilon, y.reshape(rows))

        call.save(x=x, moments=make(x.array, y))
        return Remade(x.saved, y.shape, make)

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        x, moments = call.saved.x.load().reshape(self._rows), call.saved.moments
        dy, dx = (a if a is None else a.reshape(self._rows) for a in (*heads, *gradients))
        gamma = call.vectors[0]
        _fill(call.slopes, kernels.layer_norm_backward(x, gamma, self._epsilon, moments, dy, dx))
        return []


def _fill(targets: Gradients, found: np.ndarray) -> None:
    for target, values in zip(targets, found):
        if target is not None:
            target[:] = values


def _blend(running: Sequence[nd.NDArray], moments: np.ndarray, momentum: float) -> None:
    for array, latest in zip(running, moments):
        values = arrays.finished(array, latest.shape)
        values *= momentum
        values += (1 - momentum) * latest
