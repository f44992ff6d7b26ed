"""Sequentials that run neighbouring layers as one node of the graph, where nobody could tell."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import mxnet as mx
from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, blocks, layers, overrides
from ..ops.normalization import LINEAR, RELU
from ..tape import Op, Shape
from . import convolution
from .activation import bounds_of
from .dense import Dense
from .twin import PLAIN_TWINS, PlainLayer, Twin, has_dense_gradient

_SEEDED = {Dense, *convolution.KINDS}


def _in_turn(children: Iterable[gluon.Block], x: Any) -> Any:
    """What calling each child on the last one's result gives."""
    queue = deque(children)
    while queue:
        series = _take_series(queue, x, shape := x.shape) if arrays.is_plain(x) else []
        if series:
            x = arrays.flavoured(ops.in_series(series, x.as_nd_ndarray(), shape, matrix=True))
        elif queue:
            x = queue.popleft()(x)
    return x


class Sequential(Twin, gluon.nn.Sequential):
    """`gluon.nn.Sequential`, which is faster on seeded layers."""

    in_turn = staticmethod(_in_turn)

    def forward(self, x: Any) -> Any:
        if overrides.is_foreign(self.stock.forward):  # type: ignore[attr-defined]
            return super().forward(x)
        return _in_turn(blocks.children(self), x)


class HybridSequential(Twin, gluon.nn.HybridSequential):
    """`gluon.nn.HybridSequential`, which is faster on seeded layers."""

    in_turn = staticmethod(_in_turn)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        if overrides.changes_forward(self.stock):
            return super().hybrid_forward(F, x)
        return _in_turn(blocks.children(self), x)


def _take_series(queue: deque[gluon.Block], x: nd.NDArray, shape: Shape) -> list[Op]:
    """Take blocks off the queue until one must be called: it is unknown, watched or patched."""
    series: list[Op] = []
    ctx = x.ctx
    while queue and shape and all(shape) and _is_known(block := queue[0]):
        if isinstance(block, (Sequential, HybridSequential)):
            queue.extendleft(reversed(blocks.children(queue.popleft())))
            continue
        may_start = type(block) in _SEEDED or (
            isinstance(block, PlainLayer) and block.repays_a_node(shape) and has_dense_gradient(x)
        )
        batch_last = bool(series) and series[-1].batch_last
        if not (series or may_start) or not (op := _take_op(queue, shape, ctx, batch_last)):
            break
        series.append(op)
        shape = op.shapes[0]
    return series


def _is_known(block: gluon.Block) -> bool:
    kind = type(block)
    is_twin = kind in _SEEDED or PLAIN_TWINS.get(getattr(kind, "stock", kind)) is kind
    if not (is_twin or kind is gluon.nn.Flatten) or layers.is_watched(block):
        return False
    return layers.runs_stock_code(block) and not overrides.is_foreign(kind.__call__)


def _take_op(
    queue: deque[gluon.Block], shape: Shape, ctx: mx.Context, batch_last: bool
) -> Op | None:
    """The first block's op, with any activation that follows it."""
    layer = queue[0]
    act = layer.act if type(layer) in _SEEDED else None
    bounds = bounds_of(act if act is not None else queue[1] if len(queue) > 1 else None)
    if type(layer) in _SEEDED:
        bounds = bounds if bounds is RELU else LINEAR
        op = layer.op(shape, bounds is RELU)
    elif isinstance(layer, PlainLayer):
        bounds = bounds if layer.absorbs(bounds) else LINEAR
        op = layer.op(shape, ctx, batch_last, bounds)
    else:
        op, bounds = ops.Reshape((shape[0], math.prod(shape[1:]))), LINEAR
    if op:
        op.layer = queue.popleft()
        if act is not None:
            queue.appendleft(act)
        if bounds is not LINEAR:
            queue.popleft()
    return op
