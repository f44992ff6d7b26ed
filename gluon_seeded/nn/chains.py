"""Neighbours in a Sequential as one node of the graph, wherever nobody could tell."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon.model_zoo.vision import BasicBlockV1, BottleneckV1

from .. import ops
from .._mx import arrays, blocks, layers, routes
from ..ops.normalization import LINEAR
from ..ops.window import Shape
from .staging import SEEDED, absorbed, stage_of

_WORTHWHILE = 1 << 16  # fewer values do not repay a node for a stock layer alone
_SEQUENTIALS = {gluon.nn.Sequential, gluon.nn.HybridSequential}
_NESTED = {*_SEQUENTIALS, BasicBlockV1, BottleneckV1}


def in_turn(children: Sequence[gluon.Block], x: Any) -> Any:
    """What calling each child on the last one's result gives."""
    queue, last = deque(children), None
    while queue:
        if (last or type(queue[0]) in SEEDED | _NESTED) and arrays.is_plain(x):
            stages, last = _take_stages(queue, shape := x.shape, x.ctx, last), None
            if stages:
                x = arrays.flavoured(ops.run(x.as_nd_ndarray(), shape, stages, matrix=True))
                continue
        layer, given = queue.popleft(), x
        x = layer(given)
        # A first call, which finds the shapes, should take the same operators as later ones.
        goes_on = type(layer) in SEEDED and (
            layer.act is None or layers.is_unwatched_relu(layer.act)
        )
        last = stage_of(layer, given.shape, given.ctx) if goes_on and queue else None
    return x


def alone(layer: gluon.Block, x: nd.NDArray) -> nd.NDArray | None:
    """A stock layer's result by our operator, or None if its own is the better one."""
    if not arrays.is_plain(x) or math.prod(shape := x.shape) < _WORTHWHILE:
        return None
    if layers.is_patched(layer) or isinstance(x.grad, nd.sparse.BaseSparseNDArray):
        return None
    stage = stage_of(layer, shape, x.ctx)
    return stage and arrays.flavoured(ops.run(x.as_nd_ndarray(), shape, [stage], matrix=True))


def _take_stages(
    queue: deque[gluon.Block], shape: Shape, ctx: mx.Context, last: ops.Stage | None = None
) -> list[ops.Stage]:
    """Take blocks off the queue until one must be called: it is unknown, watched, or not ready.

    A stock layer is taken only after another layer's stage, which is `last`.
    """
    stages: list[ops.Stage] = []
    while queue and shape and all(shape) and not layers.is_watched(block := queue[0]):
        if type(block) in _NESTED and (inner := _whole(block, shape, ctx)):
            queue.popleft()
            stages += inner
            last = None
        elif (last or type(block) in SEEDED) and (last := _take_layer(queue, shape, ctx, last)):
            stages.append(last)
        else:
            break
        shape = stages[-1].shape
    return stages


def _take_layer(
    queue: deque[gluon.Block], shape: Shape, ctx: mx.Context, last: ops.Stage | None
) -> ops.Stage | None:
    layer = queue[0]
    act = layer.act if type(layer) in SEEDED else None
    bounds = absorbed(layer, act if act is not None else queue[1] if len(queue) > 1 else None)
    if stage := stage_of(layer, shape, ctx, bounds, last is not None and last.batch_last):
        queue.popleft()
        if act is not None:
            queue.appendleft(act)
        if bounds is not LINEAR:
            queue.popleft()
    return stage


def _whole(block: gluon.Block, shape: Shape, ctx: mx.Context) -> list[ops.Stage]:
    """The stages of a Sequential or a residual block, or none unless all of it can be taken."""
    if type(block) in _SEQUENTIALS:
        return _all_of(blocks.children(block), shape, ctx)
    body = _all_of([block.body], shape, ctx)
    shortcut = _all_of([block.downsample], shape, ctx) if body and block.downsample else []
    if not body or bool(shortcut) != bool(block.downsample):
        return []
    fits = body[-1].shape == (shortcut[-1].shape if shortcut else shape)
    return ops.residual(shape, body, shortcut) if fits else []


def _all_of(children: list[gluon.Block], shape: Shape, ctx: mx.Context) -> list[ops.Stage]:
    stages = _take_stages(queue := deque(children), shape, ctx)
    return [] if queue else stages


routes.redirect(in_turn, alone)
