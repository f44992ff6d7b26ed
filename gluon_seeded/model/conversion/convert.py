"""A whole net, from stock layers to seeded ones."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import Block, Parameter

from ..._mx import blocks, hybrid, parameter, rollback
from ...core.interrupts import uninterrupted
from ...files.container import PathLike
from ...kernels.generator import derive_seed
from ...nn.layer import TWINS, is_bias, stand_in
from ...tape import wrapper
from ...weight import SeededWeight, pool
from ...weight.settings import Settings, check_budget, check_seed
from . import carrying, pretrained
from . import custom as own_code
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
    """Turn a net's stock layers into seeded ones, in place, and return it.

    Initialize it next, unless an earlier `initialize` is still waiting for its shapes.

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
    with rollback.undoing(rollback.parts(net)):
        matches = {}
        if has_base:
            matches = pretrained.match(net, base, rename, turned, fresh, choice.parts, allow_misfit)
        kept = set() if discard_weights else _biases_to_keep(choice, budget)
        weights = _stand_ins(choice, seed)
        for param in loaded.intersection(matches, weights):
            weights[param].complete_shape(matches[param].shape)
        if sample is not None:
            _settle_shapes(net, choice.layers, weights, sample)
        if budget and weights:
            # What the user froze on a base needs no deltas.
            learning = [p for p in weights if p not in loaded or p.grad_req != "null"]
            matrices = [weights[p] for p in learning if not _is_bias(choice, p)]
            biases = [weights[p] for p in learning if _is_bias(choice, p)]
            fixed = [(max(bias.shape[0], 0),) * 2 for bias in biases]
            plan(matrices, budget, first_budgets("convert", budget, matrices, fixed))
            plan(biases, 1.0, None)
        for param, weight in weights.items():
            if param in kept:
                carrying.keep_values(param, weight)
            elif param not in loaded:
                carrying.keep_pending(param, weight, finish=has_base)
        firsts = {
            p: pretrained.first_values(weights.get(p), found)
            for p, found in matches.items()
            if p in loaded
        }
        _report(net, choice.reasons)  # before the change, since a warning may be an error

        def load() -> None:
            if has_base:
                with rollback.undoing_writes(param for param in firsts if param not in weights):
                    pretrained.load(net, weights, matches, firsts)

        _replace(net, choice, weights, load)
    return net


def _biases_to_keep(choice: Choice, budget: float) -> set[Parameter]:
    """Refuse to lose values. `initialize` fills a bias at once, even while its weight waits."""
    waiting = {path for param, (path, _) in choice.parts.items() if parameter.pending(param)}
    held = [param for param in choice.parts if parameter.is_initialized(param)]
    for param in sorted(held, key=lambda param: _is_bias(choice, param)):
        if not (budget and _is_bias(choice, param) and choice.parts[param][0] in waiting):
            raise ValueError(
                f"convert: {param.name} already has values, and a seeded layer starts from its "
                "seed. To train from them, pass base=True. Else convert before initializing, or "
                "pass discard_weights=True."
            )
    return set(held)


def _is_bias(choice: Choice, param: Parameter) -> bool:
    return is_bias(choice.parts[param][1]) and len(param.shape) == 1


def _stand_ins(choice: Choice, seed: int | None) -> dict[Parameter, SeededWeight]:
    weights = {}
    for param, (path, part) in choice.parts.items():
        own = None if seed is None else derive_seed(derive_seed(seed, path), part)
        layer = choice.layers.get(path)
        elastic = layer is not None and own_code.seeded_class(layer.__class__).is_elastic(layer)
        weights[param] = stand_in(param, Settings(0, own, elastic=elastic))
        weights[param].__dict__.update(carrying.attributes(param))
    return weights


@uninterrupted
def _replace(
    net: Block, choice: Choice, weights: dict[Parameter, SeededWeight], load: Callable[[], None]
) -> None:
    inner = blocks.distinct(net)
    for block in inner:
        is_own = type(block) not in TWINS and not isinstance(block, gluon.rnn.ModifierCell)
        if is_own and not weights.keys().isdisjoint(block.params.values()):
            wrapper.wrap(block).releases = True
    for layer in choice.layers.values():
        layer.__class__ = own_code.seeded_class(layer.__class__)
        layer.adopt(weights)
    for block in inner:
        blocks.replace_parameters(block, weights)  # a parent may hold an alias
    for param in weights:
        param.__class__ = parameter.Replaced  # so may a block outside the net
    pool.unite(weights.values())
    blocks.clear_graphs(net)
    hybrid.demote(net)
    own_code.give_plain_twins(net)
    rollback.forget_shapes()
    load()
    carrying.redirect_references(net, weights)  # last, since it cannot be undone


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
    if not all(weight.has_shape for weight in weights.values()):
        carrying.check_patches("convert's sample=", net, weights)
    probes = {p: SeededWeight(p.name, p.shape, "zeros", Settings(0, 0)) for p in weights}
    twin = blocks.clone(net, probes, {probes[p]: carrying.attributes(p) for p in probes})
    twin_blocks = dict(blocks.walk(twin))
    for path in paths:
        twin_blocks[path].__class__ = own_code.seeded_class(twin_blocks[path].__class__)
    twin.initialize(mx.init.Zero(), inputs[0].ctx, force_reinit=True)
    with autograd.pause():
        twin(*inputs)
    for param, weight in weights.items():
        weight.complete_shape(probes[param].shape)
