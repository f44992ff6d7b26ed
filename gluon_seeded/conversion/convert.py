"""A whole net, from stock layers to seeded ones."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Callable

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import Block, Parameter

from .._mx import blocks, parameter, routes
from ..codec.container import PathLike
from ..interrupts import uninterrupted
from ..kernels.generator import derive_seed
from ..nn.layer import TWINS, is_bias, stand_in
from ..weight import SeededWeight, pool
from ..weight.settings import Settings, check_budget, check_seed
from . import custom as own_code
from . import pretrained
from .budget import first_budgets, plan
from .choice import Choice, choose, parameters_named


def convert(
    net: Block,
    budget: float,
    seed: int | None = None,
    sample: Any = None,
    *,
    exclude: Iterable[str | Block | Parameter | type] = (),
    discard_weights: bool = False,
    custom: bool = False,
    base: PathLike | bool | None = None,
    new: Iterable[str | Block | Parameter | type] = (),
    transposed: Iterable[str | Block | Parameter | type] = (),
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    allow_misfit: Iterable[str] | bool = (),
) -> Block:
    """Turn a net's stock layers into seeded ones, in place, and return it. Initialize it next.

    Args:
        net: A stock net, or one layer.
        budget: For all converted layers together, biases included: a float is a share of their
            values, an int a count. Smaller layers get a higher density.
        seed: Each layer's seed is derived from this and its structural name.
        sample: An input batch, or a tuple of inputs, to settle deferred shapes. A count needs them.
            Without them each weight takes a share for itself, and small ones a little more.
        exclude: Blocks to leave alone, with their children, and Parameters: their names,
            their structural names ("features.0"), the objects, or classes of blocks.
        discard_weights: Convert even layers that are already initialized or loaded.
        custom: Also seed subclasses of stock layers, and the weight matrices of your own Blocks.
            Those are built for each forward pass, and released until backward.
        base: Pretrained values to train from, in place of seeded ones: the path of a `.params` or
            safetensors file, or True for the net's own. It then needs no `initialize`.
        new: Blocks and Parameters, named as in `exclude`, that the base lacks. They are seeded.
        transposed: Those whose matrices the base holds transposed.
        rename: From a Parameter's structural name ("features.0.weight") to its name in the base.
        allow_misfit: The base's tensors, by their names there, that are meant not to fit: a bias
            that the net drops, a second tensor of a tie, or integers. True allows all.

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
    if blocks.is_seeded(net):
        warnings.warn(
            "convert leaves seeded weights as they are; gs.set_budget changes their budget",
            stacklevel=2,
        )
    fresh, turned = (
        parameters_named(net, new, "new", alone=True),
        parameters_named(net, transposed, "transposed"),
    )
    has_base = base is not None and base is not False
    if not has_base and (fresh or turned or rename or allow_misfit):
        raise ValueError(
            "convert: new, transposed, rename and allow_misfit describe a base, and there is none"
        )
    if not budget and fresh:
        raise ValueError(
            "convert: budget=0 would freeze the new layers too; give the others grad_req 'null'"
        )
    if has_base and blocks.is_seeded(net):
        raise ValueError("convert: a base needs a net of stock layers, and this one is seeded")
    loaded = set(blocks.first_names(net)) - fresh if has_base else set()
    discard_weights = discard_weights or has_base
    choice = choose(net, exclude, custom, discard_weights, loaded)
    matches = {}
    if has_base:
        matches = pretrained.match(net, base, rename, turned, fresh, choice.parts, allow_misfit)

    # Everything that can fail comes before the net is changed.
    weights, biases = {}, []
    for param, (path, part) in choice.parts.items():
        if parameter.is_initialized(param) and not discard_weights:
            raise ValueError(
                f"convert: {param.name} already has values, and a seeded layer starts from its "
                "seed. To train from them, pass base=True. Else convert before initializing, or "
                "pass discard_weights=True."
            )
        own = None if seed is None else derive_seed(derive_seed(seed, path), part)
        layer = choice.layers.get(path)
        elastic = layer is not None and own_code.seeded_class(layer.__class__).is_elastic(layer)
        weights[param] = stand_in(param, Settings(0, own, elastic=elastic))
        biases += [weights[param]] * (is_bias(part) and len(param.shape) == 1)
        if param in loaded and param in matches:
            weights[param].complete_shape(matches[param].shape)
    if sample is not None:
        _settle_shapes(net, choice.layers, weights, sample)
    if budget and weights:
        # What the user froze on a base needs no deltas.
        frozen = [weights[p] for p in weights if p in loaded and p.grad_req == "null"]
        matrices = [weight for weight in weights.values() if weight not in biases + frozen]
        biases = [bias for bias in biases if bias not in frozen]
        sizes = [max(bias.shape[0], 0) for bias in biases]
        plan(matrices, budget, first_budgets("convert", budget, matrices, list(zip(sizes, sizes))))
        plan(biases, 1.0, None)

    firsts = {
        p: pretrained.first_values(weights.get(p), found)
        for p, found in matches.items()
        if p in loaded
    }

    _replace(
        net, choice, weights, has_base and partial(pretrained.load, net, weights, matches, firsts)
    )
    _report(net, choice.reasons)
    return net


@uninterrupted
def _replace(net: Block, choice: Choice, weights: dict[Parameter, SeededWeight], load: Any) -> None:
    for _, block in blocks.walk(net):
        is_own = type(block) not in TWINS and not isinstance(block, gluon.rnn.ModifierCell)
        if is_own and not weights.keys().isdisjoint(block.params.values()):
            own_code.release_weights(block)
    for layer in choice.layers.values():
        layer.__class__ = own_code.seeded_class(layer.__class__)
        layer.adopt(weights)
    for _, block in blocks.walk(net):
        blocks.replace_parameters(block, weights)  # a parent may hold an alias
    for param in weights:
        param.__class__ = parameter.Replaced  # so may a block outside the net
    pool.unite(weights.values())
    blocks.deactivate(net)
    routes.mark(net)
    if load:
        load()


def _report(net: Block, reasons: dict[Parameter, str]) -> None:
    layers = [block for _, block in blocks.walk(net) if type(block) in TWINS]
    owners = {param: layer for layer in reversed(layers) for param in layer.params.values()}
    surprises = []
    for param, reason in reasons.items():
        param.left_dense_because = reason
        is_matrix = sum(n != 1 for n in param.shape or ()) > 1
        if "excluded" not in reason and param.grad_req != "null" and is_matrix:
            owner = f" of {owners[param].name}" if param in owners else ""
            surprises.append(f"{param.name}{owner} ({reason})")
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
        twin_blocks[path].__class__ = own_code.seeded_class(twin_blocks[path].__class__)
    twin.initialize(mx.init.Zero(), inputs[0].ctx, force_reinit=True)
    with autograd.pause():
        twin(*inputs)
    for param, weight in weights.items():
        weight.complete_shape(probes[param].shape)
