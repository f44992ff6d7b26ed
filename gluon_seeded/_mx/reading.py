"""`nd.load` of this package's files: for Gluon's loaders, and for a toolkit that reads them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Callable

import numpy as np

import mxnet as mx
from mxnet import nd

from ..files import CheckpointError, bases, container, params, reader, record
from ..files.atomic import PathLike
from . import arrays, toolkit

_in_loader = ContextVar("in_loader", default=False)


@contextlib.contextmanager
def for_loader() -> Iterator[None]:
    """Within this, `nd.load` keeps records as they are, and also opens checkpoints."""
    token = _in_loader.set(True)
    try:
        yield
    finally:
        _in_loader.reset(token)


def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    path: Any = next(iter([*args, *kwargs.values()]), None)
    if _in_loader.get() and is_checkpoint(path):
        with container.reading(path) as (content, stored):
            items = ((name, *item.popitem()) for name, item in content.get("net", {}).items())
            return {name: _array(stored.get(n)) for name, kind, n in items if kind != "waiting"}
    if not _in_loader.get() and toolkit.is_running() and is_seeded(path):
        return {name: _array(tensor.to_numpy()) for name, tensor in reader.read(path).items()}
    return stock(*args, **kwargs)


def _array(values: np.ndarray) -> nd.NDArray:
    return arrays.flavoured(arrays.from_numpy(values, mx.cpu()))


def is_checkpoint(path: Any) -> bool:
    if not _is_file(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(container.MAGIC)) == container.MAGIC


def is_seeded(path: Any) -> bool:
    """Whether a file holds a record. It reads only the arrays that could be one."""
    if not _is_file(path):
        return False
    if is_checkpoint(path):
        with container.reading(path) as (content, _):
            return any("dense" not in item for item in content.get("net", {}).values())
    with contextlib.suppress(CheckpointError, UnicodeError), open(path, "rb") as file:
        for dtype, shape, offset, _ in params.locate(file)[0].values():
            if dtype == np.uint8 and len(shape) == 1 and offset is not None:
                file.seek(offset)
                if record.is_record(np.frombuffer(file.read(shape[0]), np.uint8)):
                    return True
    return False


def _is_file(path: Any) -> bool:
    """Anything else, and whatever cannot be read, is left to MXNet and its errors."""
    return (
        isinstance(path, (str, os.PathLike)) and os.path.isfile(path) and os.access(path, os.R_OK)
    )


def record_in(array: nd.NDArray) -> memoryview | None:
    if not isinstance(array, nd.NDArray) or array.dtype != np.uint8 or array.ndim != 1:
        return None
    values = arrays.read(array)
    return values.data if record.is_record(values) else None


def finder(path: PathLike | None) -> bases.Finder:
    """For the bases that a file needs."""
    header: Mapping[str, Any] = {}
    if path is not None and is_checkpoint(path):
        with container.reading(path) as (header, _):
            pass
    return bases.Finder() if path is None else bases.Finder.for_file(path, header, None)
