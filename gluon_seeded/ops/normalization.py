"""BatchNorm in training, and LayerNorm. Outside MKLDNN's own layout, the stock ones are slow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from mxnet import nd

from .. import kernels
from .._mx import arrays, graph
from ..core.sources import Source
from .stages import Backward, Operands, Stage
from .window import Shape, planes

Bounds = tuple[float, float]
"""An activation: values below the first become 0, and those above the second become that."""
LINEAR, RELU, RELU6 = (-math.inf, math.inf), (float(np.finfo(np.float32).tiny), math.inf), (0, 6)


def batch_norm(
    shape: Shape,
    affine: Sequence[nd.NDArray],
    running: Sequence[nd.NDArray],
    momentum: float,
    epsilon: float,
    bounds: Bounds,
    batch_last: bool,
) -> Stage:
    """Over axis 1. `affine` is gamma and beta; `running` is moved by backward, as in MXNet."""
    flat = planes(shape, batch_last)

    def forward(given: Operands) -> Backward:
        x, (gamma, beta), later = given.x.reshape(flat), given.vectors, graph.epilogue()
        moments = kernels.batch_norm(x, gamma, beta, epsilon, bounds, given.y.reshape(flat))

        def backward(
            _: object, dy: np.ndarray, dx: np.ndarray | None, slopes: graph.Gradients
        ) -> list[Source]:
            dy, dx = dy.reshape(flat), None if dx is None else dx.reshape(flat)
            found = kernels.batch_norm_backward(x, gamma, beta, epsilon, bounds, moments, dy, dx)
            later(partial(_blend, running, moments, momentum))
            return _fill(slopes, found)

        return backward

    return Stage(shape, forward, vectors=affine, batch_last=batch_last)


def layer_norm(shape: Shape, affine: Sequence[nd.NDArray], epsilon: float) -> Stage:
    """Over the last axis."""
    rows = math.prod(shape[:-1]), shape[-1]

    def forward(given: Operands) -> Backward:
        x, (gamma, beta) = given.x.reshape(rows), given.vectors
        moments = kernels.layer_norm(x, gamma, beta, epsilon, given.y.reshape(rows))

        def backward(
            _: object, dy: np.ndarray, dx: np.ndarray | None, slopes: graph.Gradients
        ) -> list[Source]:
            dy, dx = dy.reshape(rows), None if dx is None else dx.reshape(rows)
            return _fill(slopes, kernels.layer_norm_backward(x, gamma, epsilon, moments, dy, dx))

        return backward

    return Stage(shape, forward, vectors=affine)


def _fill(targets: graph.Gradients, found: np.ndarray) -> list[Source]:
    for target, values in zip(targets, found):
        if target is not None:
            target[:] = values
    return []


def _blend(running: Sequence[nd.NDArray], moments: np.ndarray, momentum: float) -> None:
    for array, latest in zip(running, moments):
        values = arrays.vector(array, len(latest))
        values *= momentum
        values += (1 - momentum) * latest
