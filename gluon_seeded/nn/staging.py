"""Which stage of an operator stands in for which layer."""

from __future__ import annotations

import math

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6

from .. import ops
from .._mx import blocks, graph, layers, parameter
from ..ops.normalization import LINEAR, RELU, Bounds
from ..ops.window import Shape
from ..weight import SeededWeight
from . import convolution
from .dense import Dense

SEEDED = {Dense, *convolution.KINDS}


def absorbed(layer: gluon.Block, follower: gluon.Block | None) -> Bounds:
    """The follower as an activation, if the layer's operator can apply it on the way out."""
    is_norm = type(layer) is gluon.nn.BatchNorm
    if (is_norm or type(layer) in SEEDED) and layers.is_unwatched_relu(follower):
        return RELU
    is_clip = is_norm and type(follower) is RELU6 and not layers.is_watched(follower)
    return ops.normalization.RELU6 if is_clip else LINEAR


def stage_of(
    layer: gluon.Block,
    shape: Shape,
    ctx: mx.Context,
    bounds: Bounds = LINEAR,
    batch_last: bool = False,
) -> ops.Stage | None:
    """`batch_last` is how the last stage left its output, which suits pooling and BatchNorm too."""
    kind = type(layer)
    if kind in SEEDED:
        own = blocks.own_parameters(layer)
        is_ready = all(isinstance(p, SeededWeight) and p.is_ready for p in own.values())
        return layer.stage(shape, bounds is RELU, **own) if is_ready else None
    if kind is gluon.nn.BatchNorm:
        return _batch_norm(layer, shape, ctx, bounds, batch_last)
    if kind is gluon.nn.LayerNorm:
        norm = layers.normalization(layer)
        affine = _vectors(layer, shape[-1], ctx) if norm.axis in (-1, len(shape) - 1) else []
        return ops.layer_norm(shape, affine, norm.epsilon) if affine else None
    if kind is gluon.nn.Flatten:
        return ops.reshaping((shape[0], math.prod(shape[1:])))
    window = layers.max_pooling(layer)
    return window and ops.max_pool(shape, *window, batch_last)


def _batch_norm(
    layer: gluon.Block, shape: Shape, ctx: mx.Context, bounds: Bounds, batch_last: bool
) -> ops.Stage | None:
    norm = layers.normalization(layer)
    is_training = autograd.is_recording() and autograd.is_training() and graph.has_epilogue()
    if not (is_training and norm.is_standard and norm.axis == 1 < len(shape)):
        return None
    if not (vectors := _vectors(layer, shape[1], ctx)):
        return None
    affine, running = vectors[:2], vectors[2:]
    return ops.batch_norm(shape, affine, running, norm.momentum, norm.epsilon, bounds, batch_last)


def _vectors(layer: gluon.Block, size: int, ctx: mx.Context) -> list[nd.NDArray]:
    """A normalization's arrays, or none unless all are ordinary and of this size."""
    params = blocks.own_parameters(layer).values()
    for param in params:
        if parameter.pending(param) and param.shape in ((0,), (-1,), (size,)):
            parameter.finish(param, (size,))
    if not all(parameter.holds_floats(param, (size,)) for param in params):
        return []
    return [param.data(ctx).as_nd_ndarray() for param in params]
