"""The ways in which a base can load into a net and still not be that net's model."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mxnet.gluon import Parameter

from ..._mx import origins
from ...core import dtypes
from ...core.tensors import Tensor
from ...files.errors import a_few, nearest
from .naming import bare

_LINES = 6
_PARTNERS = {"bias": ("weight", "kernel", "gamma", "scale"), "beta": ("gamma",), "b": ("w", "g")}
_SCALE = re.compile(r"[._]scales?(_inv)?$")
_BUFFER = re.compile(r"(mask|inv_freq|position_ids|num_batches_tracked)$")


def allowed(names: Iterable[str] | bool, tensors: Collection[str]) -> set[str]:
    """The tensors that `allow_misfit` names."""
    if isinstance(names, bool):
        return set(tensors if names else ())
    known = {**{bare(key): key for key in tensors}, **dict(zip(tensors, tensors))}
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in known]:
        listed, hint = a_few(list(map(repr, unknown)), 3), nearest(str(unknown[0]), tensors)
        raise ValueError(f"convert: allow_misfit names {listed}, which the base lacks{hint}")
    return {known[name] for name in names}


def of_tie(first: Tensor, others: Iterable[Tensor]) -> Iterator[str]:
    for other in others:
        is_alike = other.shape == first.shape and other.digest == first.digest
        if not is_alike and other.dtype != first.dtype and dtypes.is_readable(other.dtype):
            is_alike = np.array_equal(other.values(), first.values())
        if not is_alike:
            yield f"'{other.name}' differs from '{first.name}', and the net ties them"


def of_type(param: Parameter, tensor: Tensor, has_scales: bool) -> Iterator[str]:
    """Quantized weights are codes, which mean nothing without the scales saved beside them."""
    own, kind = np.dtype(param.dtype or np.float32), dtypes.name(tensor.dtype)
    is_small = dtypes.bits(tensor.dtype) < 16
    is_codes = not dtypes.is_float(tensor.dtype) or (is_small and has_scales)
    if is_codes and dtypes.is_float(own) and origins.is_learnable(param):
        yield f"'{tensor.name}' is {kind}, which holds codes and not weights"
        return
    if own.names or np.can_cast(tensor.dtype, own) or (own == np.float32 and is_small):
        return
    if own == np.float32 and dtypes.is_float(tensor.dtype):
        return  # it may be too large to read at once, and only rounds
    values = tensor.values()
    with np.errstate(all="ignore"):
        cast = values.astype(own)
    is_rounded = own.kind == "f" and dtypes.is_float(tensor.dtype)
    if not np.array_equal(*((np.isinf(cast), np.isinf(values)) if is_rounded else (cast, values))):
        yield f"'{tensor.name}' is {kind}, and has values that the net's {own} cannot hold"


def is_scale(key: str) -> bool:
    return bool(_SCALE.search(key))


def of_dropped(unused: Iterable[str], used: Collection[str]) -> Iterator[str]:
    """Without its bias or its scale, a layer computes something else."""
    for key in unused:
        parts = re.split(r"([._:/])", key)
        partners = [
            "".join([*parts[:place], word, *parts[place + 1 :]])
            for place, part in enumerate(parts)
            for word in _PARTNERS.get(part, ())
        ]
        partners += [_SCALE.sub("", key)] * is_scale(key)
        if partner := next((name for name in partners if name in used), None):
            yield f"'{key}' belongs with '{partner}', and the net has no place for it"


def worth_a_warning(unused: Mapping[str, Tensor]) -> list[str]:
    """What a missing layer leaves. Counters, masks and other buffers are often left over."""

    def is_learned(key: str, tensor: Tensor) -> bool:
        is_mask = key.endswith("bias") and len(tensor.shape) > 3  # GPT-2's has this name
        is_floats = dtypes.is_float(tensor.dtype) and not is_mask and not _BUFFER.search(key)
        return bool(tensor.shape and tensor.size) and (is_floats or key.endswith("weight"))

    learned = [key for key, tensor in unused.items() if is_learned(key, tensor)]
    return sorted(learned, key=lambda key: len(unused[key].shape) == 1)  # matrices first


def shortened(lines: Sequence[str]) -> list[tuple[str, str]]:
    """A few lines of a long list, each with a note of how many differ from it only in numbers."""
    if len(lines) <= _LINES:
        return [(line, "") for line in lines]
    groups: dict[str, list[str]] = {}
    for line in lines:
        groups.setdefault(re.sub(r"\d+", "", line), []).append(line)
    shown = list(groups.values())[: _LINES - 1]
    found = [(g[0], f", and {len(g) - 1} more like it" * (len(g) > 1)) for g in shown]
    rest = len(lines) - sum(map(len, shown))
    return found + [(f"... and {rest} more", "")] * bool(rest)


def of_names(missing: Sequence[str], unused: Collection[str], is_renamed: bool) -> Iterator[str]:
    """What the base has in the place of the names that were sought in vain."""
    if not missing or not unused:
        return
    yield f"The base has {a_few(list(map(repr, unused)), 3)} that the net does not use."
    first = missing[0]
    for key in unused:
        if key.endswith(first):
            prefix = key.removesuffix(first)
            mended, code = [prefix + name for name in missing], f"{prefix!r} + name"
        elif first.endswith(key):
            prefix = first.removesuffix(key)
            mended = [name.removeprefix(prefix) for name in missing]
            code = f"name.removeprefix({prefix!r})"
        else:
            continue
        if 2 * (count := sum(name in unused for name in mended)) > len(missing):
            advice = (
                f"have rename return {code}" if is_renamed else f"try rename=lambda name: {code}"
            )
            yield f"{count} of the {len(missing)} missing tensors are there: {advice}"
            return
