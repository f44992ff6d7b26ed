"""What becomes of the values that a net already holds: a base, a new draw, or a refusal."""

from __future__ import annotations

from collections.abc import Collection

from mxnet import gluon
from mxnet.gluon import Block, Parameter

from ..._mx import blocks, parameter
from ...nn.layer import twin_of
from ...weight import SeededWeight
from .choice import Choice
from .report import is_matrix


def without_values(net: Block) -> set[Parameter]:
    """For `base=True`: the Parameters that have none, and the biases that wait with them."""
    params = [param for param in blocks.first_names(net) if not isinstance(param, SeededWeight)]
    empty = {p for p in params if not parameter.is_initialized(p)}
    is_started = blocks.is_seeded(net) or any(map(parameter.pending, empty))
    if len(empty) == len(params) and not is_started:
        return set()  # nothing was loaded, which is a slip, and each will be reported as missing
    empty = {param for param in empty if not isinstance(param, gluon.Constant)}
    for block in blocks.distinct(net):
        own = set(block.params.values())
        is_layer = twin_of(type(block)) and not isinstance(block, gluon.SymbolBlock)
        if is_layer and empty >= set(filter(is_matrix, own)) and not empty.isdisjoint(own):
            empty |= own
    return empty


def filled(choice: Choice, params: Collection[Parameter]) -> set[Parameter]:
    """Those of these Parameters that are to be seeded, and have values."""
    return {p for p in choice.parts if p in params and parameter.is_initialized(p)}


def started_biases(choice: Choice, redrawn: Collection[Parameter]) -> set[Parameter]:
    """`initialize` fills a bias at once, even while its weight waits. It keeps those values."""
    paths = {path for p, (path, _) in choice.parts.items() if p in redrawn or parameter.pending(p)}
    biases = {p for p, (path, _) in choice.parts.items() if path in paths and choice.is_bias(p)}
    return filled(choice, biases)


def refuse_to_lose(choice: Choice, settled: Collection[Parameter]) -> None:
    lost = filled(choice, choice.parts).difference(settled)
    for param in sorted((p for p in choice.parts if p in lost), key=choice.is_bias):
        raise ValueError(
            f"convert: {param.name} already has values, and a seeded layer starts from its "
            "seed. To train from them, pass base=True. Else convert before initializing, or "
            "pass discard_weights=True."
        )
