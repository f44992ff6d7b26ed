"""Matching a net's Parameters to the tensors of a base, and running the net on that base alone."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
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
) -> dict[Parameter, Match]:
    """The tensor of each Parameter that is not new, or one error that lists every misfit."""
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
        keys, source = {p: names[p][0] for p in held}, "the net's values"
    else:
        tensors, source = bases.open_base(base), f"'{base}'"
        keys = _keys(net, names, list(tensors), rename)

    matches, faults = {}, []
    for param, (name, *_) in names.items():
        if param in new or (param not in keys and isinstance(param, gluon.Constant)):
            continue
        if param not in keys:
            sought = _renamed(rename, name)
            faults.append(f"{name} is missing" + f" (as '{sought}')" * (sought != name))
            continue
        found = matches[param] = Match(
            tensors[keys[param]], param in turned and len(param.shape or ()) == 2
        )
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
    taken = {
        *keys.values(),
        *(_renamed(rename, name) for group in names.values() for name in group),
    }
    # Counters and buffers are often left over, and a matrix is what a missing layer leaves.
    if unused := [
        n for n, t in tensors.items() if n not in taken and t.shape[1:] and n.endswith("weight")
    ]:
        warnings.warn(f"The net has no use for the base's {', '.join(unused)}", stacklevel=3)
    for found in matches.values():
        bases.used(found.tensor)
    return matches


def _renamed(rename: Mapping[str, str] | Rename | None, name: str) -> str:
    return rename(name) if callable(rename) else (rename or {}).get(name, name)


def _keys(
    net: Block, names: dict[Parameter, list[str]], keys: list[str], rename: Any
) -> dict[Parameter, str]:
    """By structural name, or else as `export` names them."""
    plain = {re.sub("^(arg|aux):", "", key): key for key in keys}
    found = {
        param: plain.get(key, key)
        for param, own in names.items()
        for key in reversed([*(_renamed(rename, name) for name in own), param.name])
        if key in plain or key in plain.values()
    }
    # Full names hold counters, which depend on what else the saving process had built.
    ours = [param for param in net.collect_params().values() if param in names]
    is_full = not rename and not any(name in plain for own in names.values() for name in own)
    if is_full and [_kind(param.name) for param in ours] == list(map(_kind, plain)):
        return dict(zip(ours, keys))
    return found


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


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
    for old, value in firsts.items():
        param, (tensor, is_turned) = weights.get(old, old), matches[old]
        # These notes are of plain types, so that a dense copy pickles without this package.
        param.base_name = tensor.name if tensor.file.origin else None, is_turned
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
    if not weights:
        raise ValueError("base_only: the net has no base; give gs.convert one as base=")
    for weight in weights:
        w = weight.slice.matrix
        undo.enter_context(
            weight.showing(w._replace(positions=np.empty(0, w.position_dtype), delta=w.delta[:0]))
        )
    for param in params:
        if hasattr(param, "base_values"):
            undo.enter_context(parameter.showing(param, param.base_values))
