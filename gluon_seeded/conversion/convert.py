"""A whole net, from stock layers to seeded ones."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import Block, Parameter

from .. import rnn  # noqa: F401 (importing it adds its classes to TWINS)
from .._mx import blocks, parameter
from ..interrupts import uninterrupted
from ..kernels.generator import derive_seed
from ..nn.layer import TWINS, SeededLayer, is_bias
from ..selection.start import split_budget
from ..weight import SeededWeight, initializers
from ..weight.settings import Settings, check_budget, check_seed

_NORMALIZERS = (
    gluon.nn.BatchNorm,
    gluon.nn.BatchNormReLU,
    gluon.nn.LayerNorm,
    gluon.nn.InstanceNorm,
    gluon.nn.GroupNorm,
    gluon.nn.PReLU,
)


def convert(
    net: Block,
    budget: float,
    seed: int | None = None,
    sample: Any = None,
    *,
    exclude: Iterable[str | Block | type] = (),
    discard_weights: bool = False,
) -> Block:
    """Turn a net's stock layers into seeded ones, in place, and return it. Initialize it next.

    Args:
        net: A stock net, or one layer.
        budget: For all converted layers together, biases included: a float is a share of their
            values, an int a count. Smaller layers get a higher density.
        seed: Each layer's seed is derived from this and its structural name.
        sample: An input batch, or a tuple of inputs, to settle deferred shapes. A count needs them.
            Without them each weight takes a share for itself, and small ones a little more.
        exclude: Blocks to leave alone, with their children: structural names ("features.0"),
            blocks, or classes.
        discard_weights: Convert even layers that are already initialized or loaded.

    What was left alone, and why, is shown by `gs.summary(net)`. If that includes a weight matrix
    that was not excluded, there is a warning too.

    >>> net = gluon.nn.Sequential()
    >>> net.add(gluon.nn.Dense(300, in_units=784), gluon.nn.Dense(10, in_units=300))
    >>> convert(net, 5000).initialize()
    >>> [len(weight.indices) for weight in net.collect_params().values()]
    [3646, 300, 1044, 10]
    """
    if not isinstance(net, Block):
        raise TypeError(f"convert: net must be a Block, not {type(net).__name__}")
    budget = check_budget("convert", budget)
    seed = None if seed is None else check_seed("convert", seed)
    layers, reasons = _choose(net, exclude)
    parts: dict[Parameter, tuple[str, str]] = {}
    for path, layer in layers.items():
        for part, param in blocks.own_parameters(layer).items():
            parts.setdefault(param, (path, part))
            if parameter.is_initialized(param) and not discard_weights:
                raise ValueError(
                    f"convert: {param.name} already has values, and a seeded layer starts from its "
                    "seed. Convert before initializing, or pass discard_weights=True."
                )

    # Everything that can fail comes before the net is changed.
    weights = {}
    for param, (path, part) in parts.items():
        own = None if seed is None else derive_seed(derive_seed(seed, path), part)
        weights[param] = SeededLayer.seeded(param, Settings(0, own))
    if sample is not None:
        _settle_shapes(net, layers, weights, sample)
    if budget and weights:
        biases = [weights[param] for param, (_, part) in parts.items() if is_bias(part)]
        _split(budget, [weight for weight in weights.values() if weight not in biases], biases)

    _replace(net, layers.values(), weights)
    _report(reasons)
    return net


@uninterrupted
def _replace(net: Block, layers: Iterable[Block], weights: dict[Parameter, SeededWeight]) -> None:
    for layer in layers:
        layer.__class__ = TWINS[type(layer)]
        layer.adopt(weights)
    for _, block in blocks.walk(net):
        blocks.replace_parameters(block, weights)  # a parent may hold an alias
    for param in weights:
        param.__class__ = parameter.Replaced  # so may a block outside the net
    blocks.deactivate(net)


def _choose(net: Block, exclude: Any) -> tuple[dict[str, Block], dict[Block, str]]:
    """The layers to convert, by structural name, and why each other one with Parameters stays."""
    everything = dict(blocks.walk(net))
    excluded = set()
    for item in [exclude] if isinstance(exclude, (str, Block, type)) else exclude:
        matches = [
            block
            for path, block in everything.items()
            if (
                isinstance(block, item)
                if isinstance(item, type)
                else item in (path, block, block.name)
            )
        ]
        if not matches and not isinstance(item, type):
            raise ValueError(f"convert: exclude names {item!r}, which is not a block of this net")
        excluded |= {inner for block in matches for _, inner in blocks.walk(block)}

    layers: dict[str, Block] = {}
    reasons = {}
    owned = {
        p for b in everything.values() for p in b.params.values() if not blocks.is_borrowed(b, p)
    }
    for path, block in everything.items():
        ordinary = [p for p in block.params.values() if not isinstance(p, SeededWeight)]
        # A modifier cell shows its base cell's Parameters as its own.
        if not ordinary or block in layers.values() or isinstance(block, gluon.rnn.ModifierCell):
            continue
        if not owned.issuperset(ordinary):
            reasons[block] = "it shares a Parameter with a block outside this net"
        elif reason := "excluded" if block in excluded else _obstacle(block):
            reasons[block] = reason
        else:
            layers[path] = block
    # A tie is kept whole: if one sharer stays dense, so do the others, and theirs.
    while True:
        staying = {param for block in reasons for param in block.params.values()}
        tied = [path for path, block in layers.items() if staying & set(block.params.values())]
        if not tied:
            return layers, reasons
        for path in tied:
            reasons[layers.pop(path)] = "it shares a Parameter with a block that stays dense"


def _obstacle(block: Block) -> str | None:
    if isinstance(block, _NORMALIZERS):
        return "it has no weight matrix"
    if type(block) not in TWINS:
        return f"{type(block).__name__} has no seeded twin"
    for part, param in blocks.own_parameters(block).items():
        if np.dtype(param.dtype) != "float32":
            return f"it is {np.dtype(param.dtype)}, and seeded layers are float32"
        if param.init and not is_bias(part) and not initializers.is_computable(param.init):
            return f"its {type(mx.init.create(param.init)).__name__} initializer cannot be seeded"
    return TWINS[type(block)].unsupported(block)


def _report(reasons: dict[Block, str]) -> None:
    surprises = []
    for block, reason in reasons.items():
        ordinary = [p for p in block.params.values() if not isinstance(p, SeededWeight)]
        for param in ordinary:
            param.left_dense_because = reason
        if reason != "excluded" and any(
            p.grad_req != "null" and len(p.shape or ()) > 1 for p in ordinary
        ):
            surprises.append(f"{block.name} ({reason})")
    if surprises:
        warnings.warn(f"convert left these dense: {'; '.join(surprises)}", stacklevel=3)


def _settle_shapes(
    net: Block, paths: Iterable[str], weights: dict[Parameter, SeededWeight], sample: Any
) -> None:
    """Give `weights` their shapes, by running the sample through a copy that stores nothing."""
    inputs = sample if isinstance(sample, tuple) else (sample,)
    if not isinstance(inputs[0], mx.nd.NDArray):
        raise TypeError(f"convert: sample must be an NDArray, not {type(inputs[0]).__name__}")
    probes = {p: SeededWeight(p.name, p.shape, "zeros", Settings(0, 0)) for p in weights}
    twin = blocks.clone(net, probes)
    twin_blocks = dict(blocks.walk(twin))
    for path in paths:
        twin_blocks[path].__class__ = TWINS[type(twin_blocks[path])]
    twin.initialize(mx.init.Zero(), inputs[0].ctx, force_reinit=True)
    with autograd.pause():
        twin(*inputs)
    for param, weight in weights.items():
        weight.complete_shape(probes[param].shape)


def _split(budget: float, matrices: list[SeededWeight], biases: list[SeededWeight]) -> None:
    """Give each weight its part of the budget."""
    for bias in biases:
        bias.settings = replace(bias.settings, budget=1.0)
    if not all(weight.has_shape for weight in matrices + biases):
        if isinstance(budget, int):
            raise ValueError(
                f"convert: splitting a budget of {budget} values needs every shape, and some are "
                "deferred. Pass an input batch as sample=, or give the budget as a share."
            )
        for weight in matrices:
            weight.settings = replace(weight.settings, budget=budget, spare_small=True)
        return
    fixed = sum(math.prod(bias.shape) for bias in biases)
    shapes = [weight.shape for weight in matrices]
    size, least = fixed + sum(map(math.prod, shapes)), fixed + len(shapes)
    if isinstance(budget, float):
        # The biases must not eat a tiny share whole.
        asked = round(budget * size)
        budget = max(asked, least + round(budget * (size - least) / 2))
        if budget > asked:
            message = f"convert raised the budget from {asked} to {budget} values, for the biases"
            warnings.warn(message, stacklevel=3)
    elif not least <= budget <= size:
        raise ValueError(
            f"convert: budget {budget} must be from {least} (the biases, and one value for each "
            f"weight) to {size} (all values)"
        )
    for weight, count in zip(matrices, split_budget(budget - fixed, shapes)):
        weight.settings = replace(weight.settings, budget=count)
