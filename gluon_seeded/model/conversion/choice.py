"""Which of a net's Parameters `convert` seeds, and why each other one stays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import Block, Parameter

from ... import rnn  # noqa: F401 (importing it adds its classes to TWINS)
from ..._mx import blocks, parameter
from ...nn.layer import TWINS, SeededLayer, is_bias, twin_of
from ...weight import SeededWeight, initializers
from . import carrying


class Choice(NamedTuple):
    layers: dict[str, Block]
    """The blocks whose class changes, by structural name."""
    parts: dict[Parameter, tuple[str, str]]
    """The Parameters to seed, each with its first block's structural name and its name there."""
    reasons: dict[Parameter, str]
    """Why each other one stays."""


def named(net: Block, items: Any, argument: str) -> set[Block | Parameter]:
    """The blocks and Parameters that an argument such as `exclude` names."""
    items = [items] if isinstance(items, (str, Block, Parameter, type)) else list(items)
    index = _index(net) if items else {}
    found: set[Block | Parameter] = set()
    for item in items:
        is_key = isinstance(item, (str, Block, Parameter, type))
        if not is_key or not (item in index or isinstance(item, type)):
            raise ValueError(
                f"convert: {argument} names {item!r}, which is no block or Parameter of this net"
            )
    kinds = tuple({item for item in items if isinstance(item, type)})
    found.update(block for block in blocks.distinct(net) if isinstance(block, kinds))
    found.update(match for item in set(items) for match in index.get(item, ()))
    return found.union(blocks.distinct(*(item for item in found if isinstance(item, Block))))


def _index(net: Block) -> dict[str | Block | Parameter, set[Block | Parameter]]:
    """What each name, structural name and object stands for."""
    index = defaultdict(set)
    first = ((name, param) for param, name in blocks.first_names(net).items())
    for path, item in (*blocks.walk(net), *blocks.named_parameters(net).items(), *first):
        for key in (path, item, item.name):
            index[key].add(item)
    return index


def parameters_named(net: Block, items: Any, argument: str, alone: bool = False) -> set[Parameter]:
    """With `alone`, a block does not stand for what it shares with one that is not named."""
    found = named(net, items, argument)
    inside = {p for item in found if isinstance(item, Block) for p in item.params.values()}
    outside = {p for _, b in blocks.walk(net) if b not in found for p in b.params.values()}
    return (inside - outside if alone else inside) | {p for p in found if isinstance(p, Parameter)}


def choose(
    net: Block, exclude: Any, custom: bool, discard_weights: bool, loaded: Collection[Parameter]
) -> Choice:
    """`loaded` Parameters will have a base, so their initializers do not matter."""
    everything = dict(blocks.walk(net))
    excluded = named(net, exclude, "exclude")
    owned = {p for b in everything.values() for p in set(b.params.values()) - blocks.borrowed(b)}
    obstacles = carrying.obstacles(net)
    layers: dict[str, Block] = {}
    groups: list[tuple[str, dict[Parameter, str]]] = []  # each is seeded whole, or not at all
    reasons: dict[Parameter, str] = {}
    for path, block in _distinct(everything):
        for group, reason in _groups(block, custom, discard_weights, loaded):
            reason = next((obstacles[param] for param in group if param in obstacles), reason)
            if block in excluded or excluded >= set(group):
                reason = "excluded"
            elif excluded & set(group):
                reason = "another part of its layer is excluded"
            elif not owned.issuperset(group):
                reason = "it is shared with a block outside this net"
            if reason:
                reasons.update(dict.fromkeys(group, reason))
            else:
                groups.append((path, group))
    _spread_to_ties([group for _, group in groups], reasons)
    groups = [(path, group) for path, group in groups if reasons.keys().isdisjoint(group)]
    parts: dict[Parameter, tuple[str, str]] = {}
    for path, group in groups:
        block = everything[path]
        if twin_of(type(block)) and set(group) == set(_layer_parts(block)):
            layers[path] = block
        for param, part in group.items():
            parts.setdefault(param, (path, part))
    return Choice(layers, parts, reasons)


def _spread_to_ties(groups: Iterable[Collection[Parameter]], reasons: dict[Parameter, str]) -> None:
    """If one sharer stays dense, so do the others, and theirs."""
    sharers = defaultdict(list)
    for group in groups:
        for param in group:
            sharers[param].append(group)
    dense, seen = list(reasons), set()
    while dense:
        for group in sharers.pop(dense.pop(), ()):
            if id(group) in seen:
                continue
            seen.add(id(group))
            dense += group
            for param in group:
                if reasons.get(param, "excluded") == "excluded":
                    reasons[param] = "its layer shares a Parameter with a block that stays dense"


def _distinct(everything: dict[str, Block]) -> list[tuple[str, Block]]:
    first: dict[Block, str] = {}
    for path, block in everything.items():
        first.setdefault(block, path)
    return [(path, block) for block, path in first.items()]


def _groups(
    block: Block, custom: bool, discard_weights: bool, loaded: Collection[Parameter]
) -> Iterator[tuple[dict[Parameter, str], str | None]]:
    """A block's ordinary Parameters with their names, in groups, each with any obstacle."""
    # A modifier cell shows its base cell's Parameters as its own.
    if isinstance(block, gluon.rnn.ModifierCell):
        return
    names = {p: name.removeprefix(block.params.prefix) for name, p in block.params.items()}
    names.update({p: name for name, p in blocks.own_parameters(block).items() if p in names})
    ordinary = {p: name for p, name in names.items() if not isinstance(p, SeededWeight)}
    is_stock, hint = (
        type(block) in TWINS,
        f"{type(block).__name__} is no stock layer; pass custom=True",
    )
    if twin_of(type(block)) and not isinstance(block, SeededLayer):
        group = {p: part for p, part in _layer_parts(block).items() if p in ordinary}
        faults = (
            _fault(param, is_bias(part) or param in loaded, discard_weights)
            for param, part in group.items()
        )
        yield group, next(filter(None, faults), None) or (None if is_stock or custom else hint)
        ordinary = {param: name for param, name in ordinary.items() if param not in group}
    for param, name in ordinary.items():
        if sum(n != 1 for n in param.shape or ()) < 2 or param.grad_req == "null":
            yield {param: name}, "it is no weight matrix that learns"
        elif isinstance(block, gluon.SymbolBlock):
            yield {param: name}, "a SymbolBlock cannot be seeded"
        else:
            fault = _fault(param, param in loaded, discard_weights)
            yield {param: name}, fault or (None if custom else hint)


def _layer_parts(layer: Block) -> dict[Parameter, str]:
    """The Parameters that the stock class made, and not those that a subclass added."""
    twin = twin_of(type(layer))
    assert twin is not None
    return {
        p: part for part, p in blocks.own_parameters(layer).items() if twin.parts.fullmatch(part)
    }


def _fault(param: Parameter, needs_no_seed: bool, discard_weights: bool) -> str | None:
    if np.dtype(param.dtype) != "float32":
        return f"it is {np.dtype(param.dtype)}, and seeded weights are float32"
    if parameter.is_sparse(param):
        return "it has sparse storage"
    waiting = None if discard_weights else parameter.pending(param)
    init = waiting.init if waiting else param.init
    if init and not needs_no_seed and not initializers.is_computable(init):
        return f"its {type(mx.init.create(init)).__name__} initializer cannot be seeded"
    return None
