"""Giving a net values that are made from those of several saved files, all or none."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Callable, Union

import numpy as np

from mxnet import gluon

from .._mx import base_notes, blocks, origins
from ..core import Matrix
from ..core.interrupts import uninterrupted
from ..core.tensors import Copied
from ..files import CheckpointError, bases, reader, record
from ..files.atomic import PathLike
from ..files.errors import nearest
from . import reshaping, values

Saved = Union[Matrix, np.ndarray]
Combine = Callable[[str, gluon.Parameter, Sequence[reader.Value]], Saved]
"""From a Parameter's name, itself and its values in each file, to its new values."""


def prepare(
    verb: str,
    net: gluon.Block,
    paths: Sequence[PathLike],
    saved: Sequence[reader.SavedModel],
    combine: Combine,
) -> Callable[[], None]:
    """Make and check every value, and return the function that puts them in place."""
    named = blocks.named_parameters(net)
    names = {param: name for name, param in named.items()}
    files = [_by_parameter(verb, path, each.values, named) for path, each in zip(paths, saved)]
    is_dense = not any(isinstance(value, Matrix) for file in files for value in file.values())
    found, results = {}, {}
    try:
        for param, name in names.items():
            found[param] = combine(name, param, [_on_own_base(param, f[param]) for f in files])
        rows = reshaping.find(net, found) if any(each.models for each in saved) else {}
        for param, name in names.items():  # noqa: B007 (the error names it)
            results[param] = values.checked(param, found[param], "the files", is_dense, rows)
    except ValueError as error:
        raise CheckpointError(f"Cannot {verb} '{name}': {error}") from None
    notes, copies = None, {}
    if blocks.is_seeded(net):  # a stock net must not come to need the base
        copies = {p: v for file in files for p, v in file.items() if isinstance(v, Copied)}
        if headers := [each.header for each in saved if each.header]:
            notes = base_notes.incoming(named, headers[-1], {**results, **copies})

    @uninterrupted
    def commit() -> None:
        values.commit(net, results, rows, is_dense)
        base_notes.give(notes, copies)

    return commit


def _by_parameter(
    verb: str, path: PathLike, saved: Mapping[str, reader.Value], named: dict[str, gluon.Parameter]
) -> dict[gluon.Parameter, reader.Value]:
    # `export` marks its names, and Gluon's loaders drop the marks.
    saved = {name.removeprefix("arg:").removeprefix("aux:"): v for name, v in saved.items()}
    found: dict[gluon.Parameter, reader.Value] = {}
    extra = [name for name in saved if name not in named]
    faults = [f"the net has no '{name}'{nearest(name, named.keys() - saved)}" for name in extra[:1]]
    for name, value in saved.items():
        if name in named and not are_same(found.setdefault(named[name], value), value):
            faults.append(f"'{name}' is shared only in the net")
    faults += (f"it has no values for '{name}'" for name, p in named.items() if p not in found)
    if faults:
        raise CheckpointError(f"Cannot {verb} '{os.fspath(path)}': {faults[0]}")
    return found


def are_same(a: reader.Value, b: reader.Value) -> bool:
    """A `.params` file holds a tied Parameter once for each of its names."""
    return a is b or _bytes(a) == _bytes(b)


def _bytes(value: reader.Value) -> bytes:
    if isinstance(value, Matrix):
        return record.encode(value)
    return record.encode_copy(value) if isinstance(value, Copied) else value.tobytes()


def _on_own_base(param: gluon.Parameter, value: reader.Value) -> reader.Value:
    """As in any load, a Parameter that is on a base refuses values that are on another."""
    if tensor := value.tensor if isinstance(value, Copied) else bases.tensor_of(value):
        bases.Own(origins.tensor(param), lambda *_: tensor)(tensor.digest, tensor.shape)
    return value


def plain(value: reader.Value) -> Saved:
    return value.values() if isinstance(value, Copied) else value


def matrices_among(held: Sequence[reader.Value]) -> list[Matrix]:
    """All of them, or none."""
    matrices = [value for value in held if isinstance(value, Matrix)]
    if 0 < len(matrices) < len(held):
        raise ValueError("it is seeded in only some of the files")
    return matrices


def weighted(terms: Iterable[object], factors: Sequence[float]) -> np.ndarray:
    """Their sum, in float64. A NaN does not survive a factor of zero."""
    return np.asarray(sum(np.asarray(t, np.float64) * f for t, f in zip(terms, factors) if f))
