"""Which of a base's names belong to which of a net's Parameters."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Callable, TypeVar, Union

from mxnet.gluon import Block, Constant, Parameter

from ..._mx import blocks, origins

Rename = Union[Mapping[str, str], Callable[[str], str], None]
Keys = dict[Parameter, list[str]]
Owner = TypeVar("Owner")


def structural(net: Block) -> Keys:
    """All the names of each Parameter that is saved."""
    names: Keys = {}
    for name, param in blocks.named_parameters(net).items():
        names.setdefault(param, []).append(name)
    return names


def renamed(rename: Rename, name: str) -> str:
    return rename(name) if callable(rename) else (rename or {}).get(name, name)


def bare(key: str) -> str:
    """Without the mark that `export` adds."""
    return re.sub("^(arg|aux):", "", key)


def keys_of(
    net: Block, keys: Collection[str], rename: Rename, new: Collection[Parameter]
) -> tuple[Keys, Keys]:
    """The names that the base has, and those that it would have for the `new` ones that it lacks.

    They are structural names, or else full ones, as `export` and `ParameterDict.save` write them.
    """
    names, others = structural(net), blocks.first_names(net)
    known = {**{bare(key): key for key in keys}, **dict(zip(keys, keys))}
    found = {}
    for param, own in names.items():
        # A recurrent layer's attributes have other names than those that it saves.
        sought = dict.fromkeys(renamed(rename, name) for name in (*own, others[param]))
        if held := [known[key] for key in sought if key in known]:
            found[param] = held
    has_dots = any("." in key for own in found.values() for key in own)
    if not (rename or has_dots or len(found) == len(names)):
        ours = ({p: p.name.removeprefix(prefix) for p in names} for prefix in ("", net.prefix))
        ranked = max((_by_rank(each, keys, new) for each in ours), key=len)
        if ranked and len(ranked) >= len(found):
            lacking = [param for param in names if param in new and param not in ranked]
            return ranked, _full_names(net, ranked, lacking)
    lacking = [param for param in names if param in new and param not in found]
    return found, {p: list(dict.fromkeys(renamed(rename, n) for n in names[p])) for p in lacking}


def _by_rank(ours: dict[Parameter, str], keys: Collection[str], new: Collection[Parameter]) -> Keys:
    """Full names hold counters, which depend on what else the saving process had built.

    So of the names that differ only in their counters, the first meets the first, and so on.
    """
    theirs = {key: bare(key) for key in keys}
    found: dict[Parameter, str] = {}
    files, exact = _ranked(theirs), {name: key for key, name in theirs.items()}
    for kind, params in _ranked(ours).items():
        group = files.get(kind, [])
        paired = params if len(group) == len(params) else [p for p in params if p not in new]
        if len(group) == len(paired):
            found.update(zip(paired, group))
        else:
            found.update({param: exact[ours[param]] for param in params if ours[param] in exact})
    # If only some layers have a bias, the first bias need not be of the same layer on both sides.
    layers = {_layer(ours[p]): _layer(theirs[k]) for p, k in found.items() if k.endswith("weight")}
    return {
        param: [key]
        for param, key in found.items()
        if layers.get(_layer(ours[param])) in (None, _layer(theirs[key]))
    }


def _layer(name: str) -> str:
    return name.rpartition("_")[0]


def _ranked(names: Mapping[Owner, str]) -> dict[str, list[Owner]]:
    groups: dict[str, list[Owner]] = {}
    for owner in sorted(names, key=lambda owner: list(map(int, re.findall(r"\d+", names[owner])))):
        groups.setdefault(re.sub(r"\d+", "", names[owner]), []).append(owner)
    return groups


def _full_names(net: Block, found: Keys, lacking: list[Parameter]) -> Keys:
    """With the prefix that the saving net had, and the marks of an export."""
    prefix = net.prefix
    for param, (key,) in found.items():
        rest = param.name.removeprefix(net.prefix)
        if rest != param.name and bare(key).endswith(rest):
            prefix = bare(key).removesuffix(rest)
            break
    is_export, names = any(bare(key) != key for (key,) in found.values()), {}
    for param in lacking:
        mark = (
            "arg:" if origins.is_learnable(param) or isinstance(param, Constant) else "aux:"
        ) * is_export
        rest = param.name.removeprefix(net.prefix)
        names[param] = [mark + prefix * (rest != param.name) + rest]
    return names
