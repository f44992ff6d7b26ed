"""`hybridize()` on a seeded net: the stock parts compile, and the rest stays eager."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable

from mxnet import autograd
from mxnet.gluon import Block, HybridBlock, SymbolBlock, rnn

from . import blocks, rollback

# By a block's name scope, since a user's Block need not be hashable.
_hiding: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


def hybridize(stock: Callable[..., None], net: Block, *args: Any, **kwargs: Any) -> None:
    with rollback.outermost("hybridize") as is_first:
        if not (is_first and blocks.is_seeded(net)):
            stock(net, *args, **kwargs)
            return
        with rollback.undoing(blocks.distinct(net)):
            stock(net, *args, **kwargs)
            demote(net)


def demote(net: Block) -> None:
    """Leave the blocks that hold a seeded weight eager, and their stock children compiled."""
    seeded: set[int] = set()
    for block in blocks.distinct(net):
        if blocks.holds_seeded(block) or not seeded.isdisjoint(map(id, blocks.children(block))):
            seeded.add(id(block))
            if isinstance(block, HybridBlock) and not isinstance(block, SymbolBlock):
                _split(block)


def _split(block: HybridBlock) -> None:
    block._active = False
    for child in block._children.values():
        child._is_piece = True
        if isinstance(child, HybridBlock):  # static memory would stay resident
            child._flags = [flag for flag in child._flags if not flag[0].startswith("static_")]
        if isinstance(child, rnn.RecurrentCell):
            blocks.deactivate(child)  # cells keep dropout masks between steps, which a piece cannot


def call_compiled(stock: Any, block: HybridBlock, *args: Any) -> Any:
    if isinstance(block, SymbolBlock):
        return stock(block, *args)
    is_compiled = block._cached_op is not None
    if not is_compiled and blocks.is_seeded(block):  # a seeded layer has joined since `hybridize`
        demote(block)
        return HybridBlock.forward(block, *args)
    if autograd.is_recording() and _has_a_recomputed_block(block):
        return _call_in_pieces(block, args)
    if not vars(block).get("_is_piece"):
        return stock(block, *args)
    # Inside its parent's trace, a block could take numbers, or other arguments at each call.
    with contextlib.suppress(Exception):
        if is_compiled or not _returns_an_input(block, args):
            return stock(block, *args)
    if not is_compiled:
        block._clear_cached_op()
    # If the call fails eagerly too, the input was at fault, and the block stays compiled.
    with rollback.undoing(blocks.distinct(block)):
        blocks.deactivate(block)
        return HybridBlock.forward(block, *args)


def look_again() -> None:
    """Some block now `needs_arrays`, and does not know its parents."""
    _hiding.clear()


def _has_a_recomputed_block(block: HybridBlock) -> bool:
    if block._cached_op is None or block._scope not in _hiding:
        forwards = (vars(inner).get("forward") for inner in blocks.distinct(block))
        _hiding[block._scope] = any(getattr(f, "needs_arrays", False) for f in forwards)
    return _hiding[block._scope]


def _call_in_pieces(block: HybridBlock, args: tuple[Any, ...]) -> Any:
    """For this call alone, so that the block still compiles to predict, and exports."""
    if not block._cached_graph:
        with contextlib.suppress(Exception), autograd.pause():
            block._get_graph(*args)
    _split(block)
    try:
        return HybridBlock.forward(block, *args)
    finally:
        block._active = True


def _returns_an_input(block: HybridBlock, args: tuple[Any, ...]) -> bool:
    """Compiled alone, such a block loses that input's gradient, or fails in backward."""
    _, graph = block._get_graph(*args)
    return not set(graph.list_outputs()).isdisjoint(graph.list_inputs())


def export(stock: Any, block: HybridBlock, *args: Any, **kwargs: Any) -> Any:
    if blocks.is_seeded(block):
        raise RuntimeError(
            f"{block.name} has seeded weights, which a Symbol file cannot hold. Export "
            "gs.to_dense(net), after calling hybridize() on it and running it once."
        )
    if isinstance(block, SymbolBlock) and block._cached_op is None:
        # Until it has run, as after `to_dense`, the stock method would write an empty file.
        block._cached_op_args = [(False, param) for param in block.params.values()]
    return stock(block, *args, **kwargs)
