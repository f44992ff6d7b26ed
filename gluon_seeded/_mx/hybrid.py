"""`hybridize()` on a seeded net: the stock parts compile, and the rest stays eager."""

from __future__ import annotations

import contextlib
from typing import Any

from mxnet.gluon import HybridBlock, SymbolBlock, rnn

from . import blocks
from .patches import wraps


@wraps(HybridBlock)
def hybridize(stock: Any, block: HybridBlock, *args: Any, **kwargs: Any) -> None:
    stock(block, *args, **kwargs)
    _demote(block)


def _demote(block: HybridBlock) -> bool:
    """If a block holds a seeded weight, leave it eager and its stock children compiled."""
    if isinstance(block, SymbolBlock) or not blocks.is_seeded(block):
        return False
    block._active = False
    for child in block._children.values():
        child._is_piece = True
        if isinstance(child, HybridBlock):  # static memory would stay resident
            child._flags = [flag for flag in child._flags if not flag[0].startswith("static_")]
        if isinstance(child, rnn.RecurrentCell):
            blocks.deactivate(child)  # cells keep dropout masks between steps, which a piece cannot
    return True


@wraps(HybridBlock)
def _call_cached_op(stock: Any, block: HybridBlock, *args: Any) -> Any:
    # A seeded layer may have joined the block since it was hybridized.
    if block._cached_op is None and _demote(block):
        return HybridBlock.forward(block, *args)
    if not vars(block).get("_is_piece") or isinstance(block, SymbolBlock):
        return stock(block, *args)
    # Inside its parent's trace, a block could take numbers, or other arguments at each call.
    with contextlib.suppress(Exception):
        if block._cached_op is not None or not _returns_an_input(block, args):
            return stock(block, *args)
    blocks.deactivate(block)
    return HybridBlock.forward(block, *args)


def _returns_an_input(block: HybridBlock, args: tuple[Any, ...]) -> bool:
    """Compiled alone, such a block loses that input's gradient, or fails in backward."""
    _, graph = block._get_graph(*args)
    return not set(graph.list_outputs()).isdisjoint(graph.list_inputs())


@wraps(HybridBlock)
def export(stock: Any, block: HybridBlock, *args: Any, **kwargs: Any) -> Any:
    if blocks.is_seeded(block):
        raise RuntimeError(
            f"{block.name} has seeded weights, which a Symbol file cannot hold. Export "
            "gs.to_dense(net), after calling hybridize() on it and running it once."
        )
    return stock(block, *args, **kwargs)
