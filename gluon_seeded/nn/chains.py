"""Neighbours in a Sequential as one node of the graph, wherever nobody could tell."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6

from .. import ops
from .._mx import arrays, blocks, graph, layers, parameter, routes
from ..ops.normalization import LINEAR, RELU, Bounds
from ..ops.window import Shape
from ..weight import SeededWeight
from . import convolution
from .dense import Dense

_WORTHWHILE = 1 << 16  # fewer values do not repay a node for a stock layer alone
_SEEDED = {Dense, *convolution.KINDS}


def in_turn(children: Sequence[gluon.Block], x: Any) -> Any:
    """What calling each child on the last one's result gives."""
    queue, goes_on, batch_last = deque(children), False, False
    while queue:
        if (goes_on or type(queue[0]) in _SEEDED) and arrays.is_plain(x):
            stages = _take_stages(queue, shape := x.shape, x.ctx, batch_last)
            if stages:
                x = arrays.flavoured(ops.run(x.as_nd_ndarray(), shape, stages, matrix=True))
                goes_on = batch_last = False
                continue
        layer, given = queue.popleft(), x
        x = layer(given)
        # A first call, which finds the shapes, should take the same operators as later ones.
        goes_on = type(layer) in _SEEDED and (
            layer.act is None or layers.is_unwatched_relu(layer.act)
        )
        stage = _stage(layer, given.shape, given.ctx) if goes_on and queue else None
        batch_last = stage is not None and stage.batch_last
    return x


def alone(layer: gluon.Block, x: nd.NDArray) -> nd.NDArray | None:
    """A stock layer's result by our operator, or None if its own is the better one."""
    if not arrays.is_plain(x) or math.prod(shape := x.shape) < _WORTHWHILE:
        return None
    if layers.is_patched(layer) or isinstance(x.grad, nd.sparse.BaseSparseNDArray):
        return None
    stage = _stage(layer, shape, x.ctx)
    return stage and arrays.flavoured(ops.run(x.as_nd_ndarray(), shape, [stage], matrix=True))


def _take_stages(
    queue: deque[gluon.Block], shape: Shape, ctx: mx.Context, batch_last: bool
) -> list[ops.Stage]:
    """Take layers off the queue until one must be called: it is unknown, watched, or not ready."""
    stages = []
    while queue and shape and all(shape) and not layers.is_watched(layer := queue[0]):
        act = layer.act if type(layer) in _SEEDED else None
        bounds = _absorbed(layer, act if act is not None else queue[1] if len(queue) > 1 else None)
        if (stage := _stage(layer, shape, ctx, bounds, batch_last)) is None:
            break
        queue.popleft()
        if act is not None:
            queue.appendleft(act)
        if bounds is not LINEAR:
            queue.popleft()
        stages.append(stage)
        shape, batch_last = stage.shape, stage.batch_last
    return stages


def _absorbed(layer: gluon.Block, follower: gluon.Block | None) -> Bounds:
    """The follower as an activation, if the layer's operator can apply it on the way out."""
    is_norm = type(layer) is gluon.nn.BatchNorm
    if (is_norm or type(layer) in _SEEDED) and layers.is_unwatched_relu(follower):
        return RELU
    is_clip = is_norm and type(follower) is RELU6 and not layers.is_watched(follower)
    return ops.normalization.RELU6 if is_clip else LINEAR


def _stage(
    layer: gluon.Block,
    shape: Shape,
    ctx: mx.Context,
    bounds: Bounds = LINEAR,
    batch_last: bool = False,
) -> ops.Stage | None:
    """`batch_last` is how the last stage left its output, which suits pooling and BatchNorm too."""
    kind = type(layer)
    if kind in _SEEDED:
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


routes.redirect(in_turn, alone)
