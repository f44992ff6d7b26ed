"""Gluon's own ways to save and load, for a seeded net: whole, or not at all.

MXNet writes straight over the old file and may not notice a full disk. Gluon loads Parameter by
Parameter, and stops at the first that fails.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import Parameter

from ..core import Capture
from ..core.interrupts import uninterrupted
from ..core.tensors import Copied
from ..files import CheckpointError, atomic, bases, params, record
from ..files.atomic import PathLike
from ..files.needs import Needs
from . import arrays, origins, parameter
from .parameter import Virtual


def is_ours(param: Parameter) -> bool:
    return isinstance(param, Virtual) or origins.is_tied(param)


def save(path: PathLike, named: Mapping[str, Parameter]) -> None:
    """Write what `nd.save` would, but for the values that a base holds."""
    path = os.fspath(path).removeprefix("file://")
    bases.refuse_overwriting(path)
    distinct = dict.fromkeys(named.values())
    # Without seeded weights, as in a part of a net, it stays a file that any net can load.
    is_seeded = any(isinstance(param, Virtual) for param in distinct)
    copies = {param: copy for param in distinct if is_seeded and (copy := origins.unchanged(param))}
    on_base = [origins.tensor(p) for p in distinct if p in copies or isinstance(p, Virtual)]
    needs = Needs(path, filter(None, on_base), None)
    contents = {name: params.Serialized(_serialized(p, copies.get(p))) for name, p in named.items()}
    with atomic.replacing(path) as file:
        params.write(file, contents, params.Layout(mx.is_np_shape()))
        file.flush()
        needs.write_own_values()


def _serialized(param: Parameter, copy: Copied | None) -> Iterator[np.ndarray]:
    if copy is None:
        array = parameter.saved_values(param)
    else:
        array = arrays.from_numpy(np.frombuffer(record.encode_copy(copy), np.uint8), mx.cpu())
    yield np.frombuffer(array.__getstate__()["handle"], np.uint8)


class _Load(NamedTuple):
    """One call of `Parameter._load_init`."""

    param: Parameter
    data: nd.NDArray
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> None:
        self.param._load_init(self.data, *self.args, **self.kwargs)

    def record(self) -> memoryview | None:
        if self.data.dtype != np.uint8 or self.data.ndim != 1:
            return None
        values = arrays.read(self.data)
        return values.data if record.is_record(values) else None


def load(among: Collection[Parameter], stock: Callable[[], None], path: PathLike | None) -> None:
    """Run a stock loader. It chooses what each Parameter gets, and they get it only if all can."""
    # One loader may call the other.
    if not any(map(is_ours, among)) or any("_load_init" in vars(param) for param in among):
        return stock()
    return _load(among, stock, path)


@uninterrupted
def _load(among: Collection[Parameter], stock: Callable[[], None], path: PathLike | None) -> None:
    finder = bases.Finder() if path is None else bases.Finder.for_file(path, {}, None)
    loads, copies = [], {}
    for wanted in _asked_for(among, stock):
        if (copy := _copy_in(wanted, finder)) is not None:
            copies[wanted.param] = copy
            values = arrays.flavoured(arrays.from_numpy(copy.values(), mx.cpu()))
            wanted = wanted._replace(data=values)
        loads.append(wanted)
    parameter.refuse_if_showing([each.param for each in loads], "load values")
    weights = [param for param in among if isinstance(param, Virtual)]

    def run() -> None:
        if weights:
            weights[0].before_loading(weights)
        for each in loads:
            each.run()

    with autograd.pause():
        with _on_scratch_copies({*weights, *(each.param for each in loads)}):
            run()
        run()
    for param, copy in copies.items():
        if origins.of(param) is None:
            origins.tie(param, copy.tensor, copy.is_transposed)
    if loaded := [p for p in dict.fromkeys(each.param for each in loads) if isinstance(p, Virtual)]:
        loaded[0].after_loading(loaded)


def _asked_for(among: Collection[Parameter], stock: Callable[[], None]) -> list[_Load]:
    loads: list[_Load] = []

    def note(param: Parameter, data: nd.NDArray, *args: Any, **kwargs: Any) -> None:
        loads.append(_Load(param, data, args, kwargs))

    try:
        for param in among:
            vars(param)["_load_init"] = functools.partial(note, param)
        stock()
    finally:
        for param in among:
            vars(param).pop("_load_init", None)
    return loads


def _copy_in(wanted: _Load, finder: bases.Finder) -> Copied | None:
    """What a record names for an ordinary Parameter. For a weight, `finder` opens its base."""
    param, tensor = wanted.param, origins.tensor(wanted.param)
    is_seeded = isinstance(param, Virtual)
    if (is_seeded and tensor is not None) or (data := wanted.record()) is None:
        return None
    try:
        if is_seeded:
            if record.may_name_a_tensor(data):
                record.decode(data, finder)
        elif record.is_copy(data):
            return record.decode_copy(data, bases.Own(tensor, finder))
        elif np.dtype(param.dtype or np.uint8) != np.uint8:
            raise CheckpointError("it is dense in the net, but not in the file")
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {param.name}: {error}") from None
    return None


@contextlib.contextmanager
def _on_scratch_copies(among: Collection[Parameter]) -> Iterator[None]:
    """Whatever is loaded into these Parameters meanwhile is gone afterwards."""
    before = {param: dict(vars(param)) for param in among}
    try:
        for param in among:
            param._trainer = None
            if isinstance(param, Virtual):
                param.capture = Capture()
                if param.is_ready:
                    own = param.slice
                    parts = own.name, own.read(), own.contexts, own.grad_req, param.capture
                    param._slice = type(own)(*parts)
            elif param._data is not None:
                param._data = [array.copy() for array in param._data]
        yield
    finally:
        for param, attributes in before.items():
            vars(param).clear()
            vars(param).update(attributes)
