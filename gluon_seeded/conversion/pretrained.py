"""Matching a net's Parameters to the tensors of a base, and running the net on that base alone."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import Block, Parameter

from .._mx import blocks, parameter
from ..codec import CheckpointError, bases
from ..core import Matrix
from ..core.matrix import fits
from ..core.stored import KINDS, Stored, Tensor
from ..interrupts import uninterrupted
from ..weight import SeededWeight
from ..weight.initializers import draw_seed

Rename = Callable[[str], str]


class Match(NamedTuple):
    tensor: Tensor
    is_turned: bool
    keys: list[str]
    """All its names in the base: a tied weight is often saved under each."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[:: -1 if self.is_turned else 1]

    def values(self) -> np.ndarray:
        return self.tensor.values().T if self.is_turned else self.tensor.values()


def match(
    net: Block,
    base: Any,
    rename: Mapping[str, str] | Rename | None,
    turned: Collection[Parameter],
    new: Collection[Parameter],
    seeded: Collection[Parameter],
    allow_misfit: Iterable[str] | bool,
) -> dict[Parameter, Match]:
    """Each Parameter's tensor, or one error that lists every misfit that is not `new`."""
    names: dict[Parameter, list[str]] = {}
    for name, param in blocks.named_parameters(net).items():
        names.setdefault(param, []).append(name)
    for param, name in blocks.first_names(net).items():
        names.get(param, []).append(name)  # a recurrent layer's attributes have other names
    if base is True:
        if rename or turned:
            raise ValueError("convert: rename and transposed describe a file, and base is True")
        held = [p for p in names if p not in new and parameter.finish_if_given(p)]
        tensors = bases.spill((names[p][0], parameter.saved_values(p).asnumpy()) for p in held)
        keys, source = {p: names[p][:1] for p in held}, "the net's values"
    else:
        tensors, source = bases.open_base(base), f"'{base}'"
        keys = _keys(net, names, list(tensors), rename)

    matches, faults = {}, []
    for param, (name, *_) in names.items():
        is_turned = param in turned and len(param.shape or ()) == 2
        if param in keys:
            found = matches[param] = Match(tensors[keys[param][0]], is_turned, keys[param])
        if param in new or (param not in keys and isinstance(param, gluon.Constant)):
            continue
        if param not in keys:
            sought = _renamed(rename, name)
            faults.append(f"{name} is missing" + f" (as '{sought}')" * (sought != name))
            continue
        if param.shape is not None and not fits(param.shape, found.shape):
            hint = "; is it transposed=?" * fits(param.shape, found.shape[::-1])
            faults.append(f"{name} is {param.shape} in the net, and {found.shape} there{hint}")
        elif param in seeded and not (found.tensor.dtype in KINDS and found.tensor.size):
            faults.append(f"{name} is {found.tensor.dtype}, not float32, float16 or bfloat16")
    if faults:
        raise CheckpointError(
            f"convert: the net does not fit {source}. Name fresh layers in new=, and map other "
            "names with rename=.\n  " + "\n  ".join(faults)
        )
    taken = {key for own in keys.values() for key in own}
    # Counters and buffers are often left over, and a matrix is what a missing layer leaves.
    if unused := [
        n for n, t in tensors.items() if n not in taken and t.shape[1:] and n.endswith("weight")
    ]:
        warnings.warn(f"The net has no use for the base's {', '.join(unused)}", stacklevel=3)
    for param in matches.keys() - set(new):
        bases.used(matches[param].tensor)
    return matches


def _renamed(rename: Mapping[str, str] | Rename | None, name: str) -> str:
    return rename(name) if callable(rename) else (rename or {}).get(name, name)


def _keys(
    net: Block, names: dict[Parameter, list[str]], keys: list[str], rename: Any
) -> dict[Parameter, list[str]]:
    """By structural name, or else by full name, as `export` and `ParameterDict.save` write it."""
    known = {**{re.sub("^(arg|aux):", "", key): key for key in keys}, **dict(zip(keys, keys))}
    found = {}
    for param, own in names.items():
        sought = dict.fromkeys(_renamed(rename, name) for name in own)
        found[param] = [known[key] for key in sought if key in known]
    if rename or any("." in key for own in found.values() for key in own) or all(found.values()):
        return {param: own for param, own in found.items() if own}
    ways = (
        _by_rank({param: param.name.removeprefix(prefix) for param in names}, keys)
        for prefix in ("", net.prefix)
    )
    return max(*ways, {param: own for param, own in found.items() if own}, key=len)


def _by_rank(ours: dict[Parameter, str], keys: list[str]) -> dict[Parameter, list[str]]:
    """Full names hold counters, which depend on what else the saving process had built.

    So of the names that differ only in their counters, the first meets the first, and so on.
    """
    theirs, found = {key: re.sub("^(arg|aux):", "", key) for key in keys}, {}
    files = _ranked(theirs)
    for kind, params in _ranked(ours).items():
        group = files.get(kind, [])
        if len(group) == len(params):
            found.update({param: [key] for param, key in zip(params, group)})
        else:
            found.update({p: [key] for p in params for key in group if theirs[key] == ours[p]})
    return found


def _ranked(names: Mapping[Any, str]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for owner in sorted(names, key=lambda owner: list(map(int, re.findall(r"\d+", names[owner])))):
        groups.setdefault(re.sub(r"\d+", "", names[owner]), []).append(owner)
    return groups


def first_values(weight: SeededWeight | None, found: Match) -> Matrix | np.ndarray:
    """For a seeded weight, the base and deltas of zero. For an ordinary Parameter, a copy."""
    if weight is None:
        return found.values()
    settings, shape = weight.settings, found.shape
    seed = draw_seed() if settings.seed is None else settings.seed
    base, count = Stored(found.tensor, found.is_turned, seed), settings.count(weight.name, shape)
    return Matrix(base, shape, settings.positions(seed, count, shape), np.zeros(count, np.float32))


def load(
    net: Block,
    weights: Mapping[Parameter, SeededWeight],
    matches: Mapping[Parameter, Match],
    firsts: Mapping[Parameter, Matrix | np.ndarray],
) -> None:
    """Give a converted net its values. `weights` are those that took old Parameters' places."""
    placed = [p for p in matches if parameter.is_initialized(p) or parameter.pending(p)]
    contexts = placed[0].list_ctx() if placed else [mx.current_context()]
    # These notes are of plain types, so that a dense copy pickles without this package.
    for old, (tensor, is_turned, (key, *others)) in matches.items():
        weights.get(old, old).base_name = key if tensor.file.origin else None, is_turned, *others
    for old, value in firsts.items():
        param = weights.get(old, old)
        param.base_values = None
        if isinstance(value, Matrix):
            param.restore(value, contexts)
            continue
        parameter.load_array(param, value, param.list_ctx() if old in placed else contexts)
        if param.grad_req != "null" or value.ndim < 2:
            param.base_values = value
    for param in blocks.first_names(net):
        has_values = (
            param.is_ready if isinstance(param, SeededWeight) else parameter.is_initialized(param)
        )
        if not has_values and not parameter.pending(param):
            param.initialize(ctx=contexts)


@contextlib.contextmanager
def base_only(net: Block) -> Iterator[None]:
    """Within this, a fine-tuned net is its base again. Layers that were `new` stay as they are.

    Afterwards it trains on as if nothing had happened.
    """
    if not isinstance(net, Block):
        raise TypeError(f"base_only: net must be a Block, not {type(net).__name__}")
    undo = contextlib.ExitStack()
    try:
        _show_base(net, undo)
        yield
    finally:
        uninterrupted(undo.close)()


@uninterrupted
def _show_base(net: Block, undo: contextlib.ExitStack) -> None:
    params = list(blocks.first_names(net))
    weights = [p for p in params if isinstance(p, SeededWeight) and p.is_ready]
    weights = [weight for weight in weights if isinstance(weight.slice.matrix.base, Stored)]
    if not weights or not all(hasattr(weight, "base_values") for weight in weights):
        raise ValueError("base_only needs a net that gs.convert was given a base= for")
    for weight in weights:
        w = weight.slice.matrix
        undo.enter_context(
            weight.showing(w._replace(positions=np.empty(0, w.position_dtype), delta=w.delta[:0]))
        )
    for param in params:
        if getattr(param, "base_values", None) is not None:
            undo.enter_context(parameter.showing(param, param.base_values))
