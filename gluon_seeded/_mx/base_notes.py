"""What a net knows of its base, into a checkpoint's header and back.

`convert` leaves two notes on a Parameter: `base_name`, its names in the base, and `base_values`,
an ordinary Parameter's `Origin`. A weight on the base has None there, if the others' are all known.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mxnet.gluon import Parameter

from ..core.tensors import Copied, Model
from ..files import bases, names
from ..files.atomic import PathLike
from ..files.names import Names
from ..files.needs import Needs
from . import origins
from .origins import Origin
from .parameter import Virtual

Named = Mapping[str, Parameter]
Notes = dict[Parameter, dict[str, Any]]


class Saving:
    """The part of a checkpoint that is about its base."""

    def __init__(self, path: PathLike, named: Named, base: PathLike | None) -> None:
        self._named = named
        first_names = {named[name]: name for name in reversed(list(named))}
        weights = {p: t for p in first_names if isinstance(p, Virtual) and (t := origins.tensor(p))}
        origins.retie(first_names, next((tensor.model for tensor in weights.values()), None))
        copies = {param: copy for param in first_names if (copy := origins.unchanged(param))}
        needed = [*weights.values(), *(copy.tensor for copy in copies.values())]
        # `base_only` needs those of trained Parameters too.
        nameless = [t for t in map(origins.tensor, first_names) if t and not t.model.origin]
        self.needs = Needs(path, needed and [*needed, *nameless], base)
        for param, tensor in weights.items():
            if not self.needs.has(tensor):
                raise ValueError(f"'{base}' is not the base of this net: it lacks {param.name}")
        self.copies = {param: copy for param, copy in copies.items() if self.needs.has(copy.tensor)}
        """The ordinary Parameters whose values stay in the base."""
        self._weights = weights

    def header(self) -> dict[str, Any] | None:
        if not self._weights and not self.copies:
            return None
        notes = {name: getattr(param, "base_name", None) for name, param in self._named.items()}
        known = {
            name: Names.parse(n) for name, n in notes.items() if n is not None and None not in n
        }
        header = {**self.needs.header(), **names.describe(known)}
        values = [getattr(param, "base_values", None) for param in self._named.values()]
        is_known = all(hasattr(weight, "base_values") for weight in self._weights)
        if is_known and not any(isinstance(each, np.ndarray) for each in values):
            header["tuned"] = {
                name: origin.tensor.digest.hex()
                for name, param in self._named.items()
                if (origin := origins.of(param)) and param not in self.copies
            }
        return header


def incoming(named: Named, header: Mapping[str, Any], values: Mapping[Parameter, Any]) -> Notes:
    """The notes that a checkpoint gives a net. Those that `convert` made for this base stay."""
    on_base = {p for p in named.values() if (t := origins.tensor(p)) and not bases.is_incidental(t)}
    if on_base and ("base" in header or not any(isinstance(p, Virtual) for p in on_base)):
        # A head that was `new` in this net may be the base's own in the file.
        is_known = all(hasattr(p, "base_values") for p in on_base if isinstance(p, Virtual))
        joined = (p for p, v in values.items() if isinstance(p, Virtual) and bases.tensor_of(v))
        changed: dict[Parameter, Origin | None] = {p: None for p in joined if p not in on_base}
        changed.update(_other_origins(named, header, values, on_base))
        return {
            param: {"base_name": getattr(param, "base_name", None), "base_values": origin}
            for param, origin in changed.items()
            if is_known
        }
    known, notes = names.read(header), Notes({param: {} for param in named.values()})
    weights = {param: t for param, value in values.items() if (t := bases.tensor_of(value))}
    copies = {param: value for param, value in values.items() if isinstance(value, Copied)}
    tensors = [*weights.values(), *(copy.tensor for copy in copies.values())]
    models = list(dict.fromkeys(tensor.model for tensor in tensors))
    digests = header.get("base", {}).get("tuned")
    is_complete = digests is not None or bool(known)
    for name, param in named.items():
        own = known.get(name, Names(()))
        if name in known:
            notes[param]["base_name"] = own.plain()
        if isinstance(param, Virtual) or param in copies:
            continue
        if (origin := origin_in(header, name, values[param].shape, models, known)) is not None:
            notes[param]["base_values"] = origin
        elif name in (digests or ()):
            is_complete = False
    for param in weights if is_complete else ():
        notes[param]["base_values"] = None
    return notes


def _other_origins(
    named: Named,
    header: Mapping[str, Any],
    values: Mapping[Parameter, Any],
    on_base: Iterable[Parameter],
) -> Iterator[tuple[Parameter, Origin | None]]:
    """For the ordinary Parameters that are `new` in only one of the net and the file."""
    if (tuned := header.get("base", {}).get("tuned")) is None:
        return
    models = list(dict.fromkeys(t.model for t in map(origins.tensor, on_base) if t))
    for name, param in named.items():
        is_plain = isinstance(values.get(param), np.ndarray) and not isinstance(param, Virtual)
        if is_plain and (name in tuned) == (origins.of(param) is None):
            yield param, origin_in(header, name, values[param].shape, models, names.read(header))


def origin_in(
    header: Mapping[str, Any],
    name: str,
    shape: tuple[int, ...],
    models: Sequence[Model],
    known: Mapping[str, Names],
) -> Origin | None:
    """What a checkpoint says that an ordinary Parameter was tuned from. `known` is its `names`."""
    own, digests = known.get(name, Names(())), header.get("base", {}).get("tuned")
    shape = shape[:: -1 if own.is_transposed else 1]
    if digests is None:  # an older file, which has only the names
        named = (model.tensors.get(key) for model in models for key in own.keys)
        found = [tensor for tensor in named if tensor and tensor.shape == shape]
    else:
        sought = [bytes.fromhex(digests[name])] if name in digests else []
        found = [t for model in models for digest in sought if (t := model.find(digest, shape))]
    return Origin(bases.used(found[0]), own.is_transposed) if found else None


def give(notes: Notes | None, copies: Mapping[Parameter, Copied]) -> None:
    for param, own in (notes or {}).items():
        for name in ("base_name", "base_values"):
            vars(param).pop(name, None)
        vars(param).update(own)
    for param, copy in copies.items():
        if origins.of(param) is None:
            origins.tie(param, copy.tensor, copy.is_transposed)
