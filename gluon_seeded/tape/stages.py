"""Choosing what to recompute, for `recompute(net, auto=True)`.

`choose` marks a net's Sequentials and its small composite blocks. The stages are then found while
a pass runs, from what it saves. A stage ends once it holds more than its input and its result, and
half as much as the inputs of all stages before it, so memory grows as the square root of the depth
(Chen, Xu, Zhang and Guestrin, 2016).
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

from mxnet import autograd, gluon

from .._mx import arrays, blocks, graph, layers
from . import trees
from .replay import NotReplayable, Replay
from .runs import Arguments, depth

_GAIN = 1.2  # a stage must hold so many times its input, and its result
_LARGEST = 12  # weight matrices in a block that is recomputed whole
_LIBRARIES = "gluon_seeded.", "mxnet.gluon.nn.", "mxnet.gluon.loss"


class _Pass(threading.local):
    number = 0
    kept = 0
    """The bytes of the inputs of its stages so far."""


_pass = _Pass()
# By the `params` of a piece's first block, and by `is_training`: whether it passed its trial.
_verdicts: weakref.WeakKeyDictionary[object, dict[bool, bool]] = weakref.WeakKeyDictionary()


class _Piece(NamedTuple):
    """The least that a stage can take: one block, or a layer and those that follow it."""

    blocks: Sequence[gluon.Block]
    function: Callable[..., Any]
    is_plain: bool = False
    """Whether it is just called, since it has stages of its own."""


def choose(net: gluon.Block) -> list[gluon.Block]:
    """The blocks that may begin a stage, parents first, in the order of their registration."""
    largest, chosen, stack = min(_LARGEST, _count_matrices(net) // 2), [], [net]
    while stack:
        block = stack.pop()
        if _is_layer(block):
            continue
        is_whole = not _is_sequential(block) and _count_matrices(block) <= largest
        if is_whole or _is_sequential(block):
            chosen.append(block)
        if not is_whole:
            stack += reversed(blocks.children(block))
    return chosen


def _count_matrices(block: gluon.Block) -> int:
    return sum(len(param.shape or ()) > 1 for param in blocks.parameters(block))


def _is_sequential(block: gluon.Block) -> bool:
    kind = vars(type(block)).get("stock", type(block))
    return kind in (gluon.nn.Sequential, gluon.nn.HybridSequential) and layers.runs_stock_code(
        block
    )


def _is_layer(block: gluon.Block) -> bool:
    is_recurrent = isinstance(block, gluon.rnn.RecurrentCell) or "gluon.rnn" in block.__module__
    return is_recurrent or (block.__module__.startswith(_LIBRARIES) and not _is_sequential(block))


def run(wrapper: Any, function: Callable[..., Any], given: Arguments) -> Any:
    """A marked block's forward, while recording."""
    block, (args, kwargs) = wrapper.block, given
    if depth():  # it is part of a stage already
        return function(*args, **kwargs)
    if _pass.number != graph.pass_number():
        _pass.number, _pass.kept = graph.pass_number(), 0
    is_chain = _is_sequential(block) and wrapper.inner is None and len(args) == 1 and not kwargs
    pieces = _pieces(block) if is_chain else [_Piece([block], function)]
    results, done = args[0] if is_chain else None, 0
    while done < len(pieces):
        results, count = _stage(wrapper, pieces[done:], given)
        given, done = ((results,), {}), done + count
    return results


def _pieces(sequential: gluon.Block) -> list[_Piece]:
    groups: list[list[gluon.Block]] = []
    for block in _flattened(sequential):
        follows = groups and _is_layer(groups[-1][0]) and _is_layer(block)
        if follows and not _count_matrices(block):
            groups[-1].append(block)
        else:
            groups.append([block])
    in_turn = getattr(sequential, "in_turn", _call_each)  # a twin runs layers as one node
    return [
        _Piece(group, functools.partial(in_turn, group), _has_stages_inside(group[0]))
        for group in groups
    ]


def _flattened(sequential: gluon.Block) -> Iterator[gluon.Block]:
    for child in blocks.children(sequential):
        is_bare = _is_marked(child) and vars(child)["forward"].inner is None
        if is_bare and _is_sequential(child) and not layers.has_hooks(child):
            yield from _flattened(child)
        else:
            yield child


def _is_marked(block: gluon.Block) -> bool:
    return getattr(vars(block).get("forward"), "finds_stages", False)


def _has_stages_inside(block: gluon.Block) -> bool:
    return any(map(_is_marked, blocks.distinct(block)[:-1]))


def _call_each(group: Sequence[gluon.Block], x: Any) -> Any:
    return functools.reduce(lambda y, block: block(y), group, x)


def _stage(wrapper: Any, pieces: Sequence[_Piece], given: Arguments) -> tuple[Any, int]:
    """Run the first few pieces, and recompute them if that pays. Returns how many it took."""
    if not (_may_replay(pieces[0]) and trees.arrays_in(given)):
        return pieces[0].function(*given[0], **given[1]), 1
    replay, size, cost, is_sound = Replay(wrapper.block.name, given), _bytes(given), 0, True
    mode = autograd.is_training()
    for count, piece in enumerate(pieces, 1):
        known = _verdicts.setdefault(piece.blocks[0].params, {})
        if mode not in known and _needs_no_trial(piece):
            known[mode] = True
        is_new = mode not in known
        latest, results = replay.extend(piece.blocks, piece.function, given, is_new)
        if is_new:
            known[mode] = latest.repeats(given, results)
        is_sound &= known[mode]
        # MXNet does not say what its own operators keep. About every second one keeps an array.
        cost += sum(n for _, n in latest.charges) + latest.stock_nodes * _bytes(results) // 2
        is_full = cost >= max(_GAIN * size, _GAIN * _bytes(results), _pass.kept // 2)
        if is_full or count == len(pieces) or not (is_sound and _may_replay(pieces[count])):
            break
        given = (results,), {}
    is_final = wrapper.is_last and count == len(pieces)  # backward would begin by building it again
    if is_sound and cost >= _GAIN * size and not is_final:
        with contextlib.suppress(NotReplayable):
            replay.cut(results, pieces[0].blocks[0])
            _pass.kept += size
            return results, count
    replay.keep()
    _pass.kept *= is_sound  # or each later stage might grow until it met such a piece
    return results, count


def _may_replay(piece: _Piece) -> bool:
    """Not if a hook would see both runs, or a private generator would give other numbers.

    A piece that has failed its trial still ends a stage, as it did in that pass. A resumed run
    makes the trial again, and must draw and round as if it had not.
    """
    if piece.is_plain:
        return False
    inner = blocks.distinct(*piece.blocks)
    return not (any(map(layers.has_hooks, inner)) or trees.has_generator(list(map(vars, inner))))


def _needs_no_trial(piece: _Piece) -> bool:
    """Whether it runs only MXNet's code and ours. A cell may keep a mask between calls."""
    unknown = gluon.nn.Lambda, gluon.nn.HybridLambda, gluon.rnn.RecurrentCell
    for block in blocks.distinct(*piece.blocks):
        own = vars(block).get("forward")
        is_replaced = getattr(own, "inner", own) is not None or not layers.runs_stock_code(block)
        if is_replaced or isinstance(block, unknown):
            return False
    return True


def _bytes(tree: object) -> int:
    return sum(arrays.size_in_bytes(array) for array in trees.arrays_in(tree))
