from __future__ import annotations

import mxnet as mx
from mxnet import autograd, gluon, nd

from .. import ops
from .._mx import blocks, graph, layers, parameter
from ..ops.normalization import Bounds
from ..tape import Op, Shape
from .twin import PlainLayer


class BatchNorm(PlainLayer, gluon.nn.BatchNorm):
    """`gluon.nn.BatchNorm`. In training, the layer after it keeps no copy of its output."""

    def op(self, shape: Shape, ctx: mx.Context, batch_last: bool, bounds: Bounds) -> Op | None:
        norm = layers.normalization(self)
        is_training = autograd.is_recording() and autograd.is_training() and graph.takes_jobs()
        if not (is_training and norm.is_standard and norm.axis == 1 < len(shape)):
            return None
        if not (vectors := _vectors(self, shape[1], ctx)):
            return None
        return ops.BatchNorm(shape, vectors, norm.momentum, norm.epsilon, bounds, batch_last)

    def absorbs(self, bounds: Bounds) -> bool:
        return True

    def repays_a_node(self, shape: Shape) -> bool:
        return True  # or a small use and a large one would move the statistics in the wrong order


class LayerNorm(PlainLayer, gluon.nn.LayerNorm):
    """`gluon.nn.LayerNorm`. The layer after it keeps no copy of its output."""

    def op(self, shape: Shape, ctx: mx.Context, batch_last: bool, bounds: Bounds) -> Op | None:
        norm = layers.normalization(self)
        vectors = _vectors(self, shape[-1], ctx) if norm.axis in (-1, len(shape) - 1) else []
        return ops.LayerNorm(shape, vectors, norm.epsilon) if vectors else None


def _vectors(layer: gluon.Block, size: int, ctx: mx.Context) -> list[nd.NDArray]:
    """A normalization's arrays, or none unless all are ordinary and of this size."""
    params = blocks.own_parameters(layer).values()
    for param in params:
        if parameter.pending(param) and param.shape in ((0,), (-1,), (size,)):
            parameter.finish(param, (size,))
    if not all(parameter.holds_floats(param, (size,)) for param in params):
        return []
    return [param.data(ctx) for param in params]
