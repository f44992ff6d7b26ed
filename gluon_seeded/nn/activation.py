from __future__ import annotations

import functools
import json
from typing import Any, Callable

import mxnet as mx
from mxnet import autograd, gluon, symbol

from .. import ops
from .._mx import layers, overrides
from ..ops.normalization import LINEAR, RELU, Bounds
from ..tape import Op, Shape
from .twin import PlainLayer


class Activation(PlainLayer, gluon.nn.Activation):
    """`gluon.nn.Activation`. As a ReLU, it keeps one bit for each value."""

    def op(self, shape: Shape, ctx: mx.Context, batch_last: bool, bounds: Bounds) -> Op | None:
        return ops.Relu(shape, batch_last) if layers.is_relu(self) else None

    def repays_a_node(self, shape: Shape) -> bool:
        return autograd.is_recording() and super().repays_a_node(shape)


def bounds_of(block: gluon.Block | None) -> Bounds:
    """A block as an activation that another op could apply, if nobody would miss its call."""
    if not isinstance(block, gluon.HybridBlock) or layers.is_watched(block):
        return LINEAR
    if layers.is_relu(block):
        return RELU if layers.runs_stock_code(block) else LINEAR
    kind = type(block)
    if overrides.is_foreign(kind.forward) or overrides.is_foreign(kind.__call__):
        return LINEAR
    return LINEAR if mx.is_np_array() else _traced(kind.hybrid_forward)


@functools.lru_cache(maxsize=256)
def _traced(method: Callable[..., Any]) -> Bounds:
    """Each toolkit has its own ReLU6. Code that names nothing but `clip` is safe to try."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_names != ("clip",) or code.co_freevars or code.co_argcount != 3:
        return LINEAR
    try:
        nodes = json.loads(method(None, symbol, symbol.var("x")).tojson())["nodes"]
        low, high = (float(nodes[-1]["attrs"][name]) for name in ("a_min", "a_max"))
        return (low, high) if len(nodes) == 2 and low == 0 else LINEAR
    except (AttributeError, KeyError, TypeError):  # it does something else with `self`
        return LINEAR
