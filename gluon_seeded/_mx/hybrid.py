"""`hybridize()` compiles a block whole, or not at all.

A compiled graph needs its seeded weights built, and no plan can pass through it. So that is for
nets whose weights are too small to matter, and whose time goes to MXNet's other operators.
"""

from __future__ import annotations

import math
import re
import weakref
from collections import Counter
from typing import Any, Callable, NamedTuple

from mxnet import autograd, current_context, nd
from mxnet.gluon import Block, HybridBlock, SymbolBlock

from . import blocks, dispatch, layers, parameter
from .deferred import Deferred
from .dispatch import now

SMALL = 1 << 19
"""The most seeded values of a net in which any are built. With their gradients they take 4 MB."""
_WEIGHTED = {"FullyConnected", "Convolution", "Deconvolution", "Embedding", "RNN"}
_LAYERS = {*_WEIGHTED, "BatchNorm", "LayerNorm", "Pooling"}
_FREE = {"null", "Activation", "relu", "clip", "Concat", "Flatten", "Dropout", "_copy"}
_FREE |= {"elemwise_add", "broadcast_add", "_npi_add", "_npx_relu", "_npi_concatenate"}
"""Operators that a plan can take along."""
_PACKING = {"Reshape", "_rnn_param_concat", "_zeros", "SwapAxis"}  # in a recurrent layer's trace


class _Choice(NamedTuple):
    graph: object
    """The block's trace at the time, which Gluon drops when the block changes."""
    is_seeded: bool
    is_recomputed: bool
    fits_a_plan: bool = False
    """Of a stock block: whether a plan could take all its operators."""
    compiled: HybridBlock | None = None
    """Of a seeded block: its graph, whose first argument is a list of the built `weights`."""
    weights: Any = ()


# Kept apart from the blocks, so that those can still be pickled. A user's Block need not be
# hashable, so the key is its name scope.
_choices: weakref.WeakKeyDictionary[object, _Choice] = weakref.WeakKeyDictionary()


def look_again() -> None:
    """Some block has changed, and does not know its parents."""
    _choices.clear()


def call_compiled(stock: Callable[..., Any], block: HybridBlock, *args: Any) -> Any:
    if isinstance(block, SymbolBlock):
        return stock(block, *args)
    if now.is_eager or now.stage or vars(block).get("_is_piece"):  # a flag in older pickles
        return _call_eagerly(block, args)
    choice = _choices.get(block._scope)
    if choice is None or choice.graph is not block._cached_graph:
        choice = _choices[block._scope] = _choose(block, args)
    if choice.is_recomputed and autograd.is_recording():
        return _call_eagerly(block, args)
    if not choice.is_seeded:
        joins = isinstance(args[0], Deferred) or isinstance(block, dispatch.StartsPlans)
        return _call_eagerly(block, args) if joins and choice.fits_a_plan else stock(block, *args)
    if choice.compiled is None or any(map(layers.has_hooks, blocks.distinct(block)[:-1])):
        return _call_eagerly(block, args)
    built = choice.weights[0].build_together(choice.weights, current_context())
    return stock(choice.compiled, built, *args)


def _call_eagerly(block: HybridBlock, args: tuple[Any, ...]) -> Any:
    """What `HybridBlock.forward` does for a block that is not hybridized."""
    ctx, outer, own = current_context(), now.is_eager, block._reg_params
    for param in filter(parameter.pending, own.values()):
        parameter.infer_and_finish(block, param, list(args))
    try:
        now.is_eager = True
        return block.hybrid_forward(nd, *args, **{name: p.data(ctx) for name, p in own.items()})
    finally:
        now.is_eager = outer


def _choose(block: HybridBlock, args: tuple[Any, ...]) -> _Choice:
    inner, is_seeded = blocks.distinct(block), blocks.is_seeded(block)
    is_recomputed = any(getattr(vars(b).get("forward"), "is_recomputed", False) for b in inner)
    if not is_seeded:
        fits = _count_operators(block, args).keys() <= (_LAYERS | _FREE) - _WEIGHTED
        return _Choice(block._cached_graph, False, is_recomputed, fits)
    block._clear_cached_op()
    needs_arrays = any(
        getattr(b, "needs_arrays", False) or "activation_bits" in vars(b) for b in inner
    )
    may_compile = not needs_arrays and not any(map(layers.has_hooks, inner[:-1]))
    try:
        found = _compile(block, args) if may_compile and _is_small(now.net or block) else ()
    except Exception:  # its code takes only arrays, or the eager call will raise this again
        found = ()
    return _Choice(block._cached_graph, True, is_recomputed, False, *found)


def _is_small(net: Block) -> bool:
    """An extent that is not known yet counts as 1."""
    weights = (p for p in blocks.parameters(net) if isinstance(p, parameter.Virtual))
    return sum(math.prod(max(n, 1) for n in weight.shape) for weight in weights) <= SMALL


def _count_operators(block: HybridBlock, args: tuple[Any, ...]) -> Counter[str]:
    return Counter(re.findall(r'"op": "(\w+)"', block._get_graph(*args)[1].tojson()))


def _compile(block: HybridBlock, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The last fields of a `_Choice`, or none if a plan would be faster."""
    counts = _count_operators(block, args)
    ours = sum(counts[name] for name in _LAYERS)
    if sum(counts[name] for name in counts.keys() - _LAYERS - _FREE - _PACKING) <= ours:
        return ()
    (inputs, outputs), params = block._cached_graph, block.collect_params()
    used = [params[name] for name in outputs.list_inputs() if name in params]
    waiting = list(filter(parameter.pending, used))
    if waiting:
        block.infer_shape(*args)
    weights = [param for param in used if isinstance(param, parameter.Virtual)]
    if not (weights and _is_small(now.net or block)):
        return ()
    for param in waiting:
        parameter.finish(param, param.shape)
    compiled = HybridBlock(prefix="")
    compiled._cached_graph = [*(weight.var() for weight in weights), *inputs], outputs
    compiled._in_format = [[0] * len(weights), *block._in_format]
    compiled._out_format, compiled._flags = block._out_format, block._flags
    compiled._cached_op_args = [(False, param) for param in used if param not in weights]
    compiled._build_cache(*args)
    return compiled, weights


def export(stock: Any, block: HybridBlock, *args: Any, **kwargs: Any) -> Any:
    if blocks.is_seeded(block):
        raise RuntimeError(
            f"{block.name} has seeded weights, which a Symbol file cannot hold. Export "
            "gs.to_dense(net), after calling hybridize() on it and running it once."
        )
    if block._cached_graph and block._cached_op is None:
        # Until it has run compiled, as after `to_dense`, Gluon would write an empty file.
        used = set(block._cached_graph[1].list_inputs())
        block._cached_op_args = [
            (False, p) for p in block.collect_params().values() if p.name in used
        ]
    return stock(block, *args, **kwargs)
