"""A branch of a Transformer's layer as one node of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Union

import mxnet as mx
from mxnet import autograd, gluon, nd

from .. import ops, tape
from .._mx import arrays, layers
from ..ops.normalization import LINEAR
from ..tape import Op, Shape
from .attention import Attention, KeyValueCache
from .fused import bare_op, classic
from .gating import GatedActivation
from .normalization import LayerNorm, RMSNorm

Step = Union[gluon.Block, tuple[gluon.Block, ...]]


def chain(
    x: nd.NDArray,
    *steps: Step,
    residual: bool = False,
    recompute: bool = False,
    mask: nd.NDArray | None = None,
    cache: KeyValueCache | None = None,
) -> nd.NDArray:
    """Call each block on the last one's result. That is all it computes, but it takes less time.

    A tuple of blocks all get the same input, and the next step gets their results as its arguments.
    An `Attention` also gets `mask` and `cache`. With `residual`, `x` is added to the result.
    With `recompute`, the steps before the last Dense layer keep nothing, and run again in backward.

    >>> import gluon_seeded as gs
    >>> gate, up, down = (gs.nn.Dense(units) for units in (64, 64, 16))
    >>> for layer in (gate, up, down):
    ...     layer.initialize()
    >>> chain(nd.ones((8, 16)), (gate, up), GatedActivation(), down).shape
    (8, 16)
    """
    is_tuple = [isinstance(step, tuple) for step in steps]
    if any(this and following for this, following in zip(is_tuple, [*is_tuple[1:], True])):
        raise ValueError("chain: a tuple of blocks must be followed by one that joins them")
    attends = sum(isinstance(step, Attention) for step in steps)
    if (mask is not None and not attends) or (cache is not None and attends != 1):
        raise ValueError("chain: a mask needs an Attention step, and a cache exactly one")
    shape, ctx = (x.shape, x.ctx) if arrays.is_plain(x) else ((), None)
    if shape and all(shape) and (series := _series(steps, shape, ctx, mask, cache)):
        adds = residual and isinstance(series[-1], ops.Dense) and series[-1].shapes[0] == shape
        series = ops.recomputed(series) if recompute and autograd.is_recording() else series
        series = ops.with_shortcut(series) if adds else series
        (y,) = tape.run(series, classic(x), ctx=ctx, matrix=True)
        return x + arrays.flavoured(y) if residual and not adds else arrays.flavoured(y)
    given = [x]
    for step in steps:
        more = {"mask": mask, "cache": cache} if isinstance(step, Attention) else {}
        given = [block(*given, **more) for block in (step if isinstance(step, tuple) else [step])]
    return x + given[0] if residual else given[0]


def _series(
    steps: Sequence[Step],
    shape: Shape,
    ctx: mx.Context,
    mask: nd.NDArray | None,
    cache: KeyValueCache | None,
) -> list[Op]:
    """The steps' ops, or none if any block must be called: it is unknown, watched or patched."""
    series: list[Op] = []
    branches: list[Op] = []
    for step in steps:
        if isinstance(step, tuple):
            branches = [op for block in step if (op := bare_op(block, shape))]
            if len(branches) < len(step):
                return []
            continue
        shapes, kind = [op.shapes[0] for op in branches] or [shape], type(step)
        if kind not in (Attention, GatedActivation, RMSNorm, LayerNorm):
            op = None if branches else bare_op(step, shape)
        elif layers.is_watched(step) or not layers.runs_stock_code(step):
            op = None
        elif kind is Attention:
            op = step.op(shapes, mask, cache)
        elif kind is GatedActivation:
            op = step.op(shapes)
        else:
            op = None if branches else step.op(shape, ctx, False, LINEAR)
        if op is None:
            return []
        series.append(op := ops.Branches(branches, op) if branches else op)
        op.layer, shape, branches = step, op.shapes[0], []
    return series
