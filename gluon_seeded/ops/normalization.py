"""BatchNorm in training, LayerNorm and RMSNorm. Each saves its input, and remakes its output."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from .._mx.topology import Topology
from ..kernels.interface import NORM_ROWS
from ..tape import Call, Gradients, Op, Remade, Saved, Shape, Sources, Value
from .activation import before_gate, gated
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
        self._momentum, self._epsilon, self._bounds = momentum, epsilon, bounds

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,), flat = inputs, outputs, self._planes
        if _pending.setdefault(id(self._running[0]), self) is not self:
            graph.inspectors.add(self)
        self._is_compressed = call.compresses and y.size >= kernels.GROUP
        if self._is_compressed:
            return self._forward_compressed(call, x.array.reshape(flat), y)
        settings = call.vectors[0], call.vectors[1], self._epsilon, self._bounds
        moments = kernels.batch_norm(x.array.reshape(flat), *settings, y.reshape(flat))
        call.save(x=x, moments=moments)
        return Remade(x.saved, y.shape, partial(_normalize, flat, *settings, moments))

    def _forward_compressed(self, call: Call, x: np.ndarray, y: np.ndarray) -> Saved | None:
        """It saves x standardized, or a wide channel would drown its neighbour, and exact gates."""
        (gamma, beta), unit, out = call.vectors, _unit(len(call.vectors[0])), y.reshape(x.shape)
        moments = kernels.batch_norm(x, unit[1], unit[0], self._epsilon, LINEAR, out)
        call.save(x=Value.kept(out), moments=moments)
        kernels.normalize(x, gamma, beta, self._epsilon, LINEAR, moments, out)
        linear = partial(_normalize, x.shape, gamma, beta, 0.0, LINEAR, unit)
        remade = Remade(call.saved.x, y.shape, linear)
        if self._bounds is LINEAR:
            return remade
        if self._bounds is RELU:
            call.save(gate=kernels.gate(y, y))
            return gated(remade, y.shape, call.saved.gate)
        low, high = self._bounds
        call.save(gate=np.packbits((y >= low) & (y <= high), bitorder="little"))
        np.clip(y, low, high, out=y)
        return None

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        (gamma, beta), moments = call.vectors, call.saved.moments
        dy, dx = (a if a is None else a.reshape(self._planes) for a in (*heads, *gradients))
        if self._is_compressed:
            dy = dy if self._bounds is LINEAR else before_gate(call, dy)  # type: ignore[arg-type]
            x, scale = call.saved.x.load(dx), gamma / np.sqrt(moments[1] + self._epsilon)
            settings = scale, beta, 0.0, LINEAR, _unit(len(gamma))
        else:
            x = call.saved.x.load().reshape(self._planes)
            settings = gamma, beta, self._epsilon, self._bounds, moments
        _fill(call.slopes, kernels.batch_norm_backward(x, *settings, dy, dx))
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

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,), (gamma, beta) = inputs, outputs, call.vectors
        rows, epsilon = self._rows, self._epsilon

        def make(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return kernels.layer_norm(x.reshape(rows), gamma, beta, epsilon, y.reshape(rows))

        call.save(x=x, moments=make(x.array, y))
        return None if call.compresses else Remade(x.saved, y.shape, make)  # it is not linear

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        x, moments = call.saved.x.load().reshape(self._rows), call.saved.moments
        dy, dx = (a if a is None else a.reshape(self._rows) for a in (*heads, *gradients))
        gamma = call.vectors[0]
        _fill(call.slopes, kernels.layer_norm_backward(x, gamma, self._epsilon, moments, dy, dx))
        return []


class RmsNorm(Op):
    """Over the last axis."""

    def __init__(self, shape: Shape, gamma: nd.NDArray, epsilon: float) -> None:
        self.shapes, self.vectors = [shape], [gamma]
        self._rows, self._epsilon = (math.prod(shape[:-1]), shape[-1]), epsilon

    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        (x,), (y,), (gamma,) = inputs, outputs, call.vectors
        rows, epsilon = self._rows, self._epsilon

        def make(x: np.ndarray, y: np.ndarray) -> None:
            kernels.loops().rms_norm(x.reshape(rows), gamma, epsilon, y.reshape(rows))

        make(x.array, y)
        call.save(x=x)
        return None if call.compresses else Remade(x.saved, y.shape, make)  # it is not linear

    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        x, (gamma,) = call.saved.x.load().reshape(self._rows), call.vectors
        dy, dx = (a if a is None else a.reshape(self._rows) for a in (*heads, *gradients))
        slopes = np.empty((-(-len(x) // NORM_ROWS), len(gamma)), np.float32)
        kernels.loops().rms_norm_backward(x, gamma, self._epsilon, dy, dx, slopes)
        _fill(call.slopes, slopes.sum(0, keepdims=True))
        return []


def _unit(channels: int) -> np.ndarray:
    """The means and variances of standardized channels."""
    return np.repeat(np.float32([[0], [1]]), channels, 1)  # type: ignore[arg-type]


def _normalize(flat: Shape, *more: Any) -> None:
    *settings, x, y = more
    kernels.normalize(x.reshape(flat), *settings, y.reshape(flat))


def _fill(targets: Gradients, found: np.ndarray) -> None:
    for target, values in zip(targets, found):
        if target is not None:
            target[:] = values


def _blend(running: Sequence[nd.NDArray], moments: np.ndarray, momentum: float) -> None:
    for array, latest in zip(running, moments):
        values = arrays.finished(array, latest.shape)
        values *= momentum
        values += (1 - momentum) * latest
