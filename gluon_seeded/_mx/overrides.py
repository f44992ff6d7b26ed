"""Telling a user's methods and attributes from MXNet's and this package's."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from mxnet import gluon

STOCK_FIELDS = frozenset(vars(gluon.Parameter("")))


def author(method: Any) -> str:
    """The top-level package in which a function was written. `functools.wraps` cannot hide it."""
    return getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]


def is_foreign(method: Any) -> bool:
    """Whether this method, or one that our wrappers go on to call, is a user's."""
    if isinstance(method, FunctionType):
        return _is_foreign_function(method)
    return method is not None and _follow(method)


def _follow(method: Any) -> bool:
    while author(method) == "gluon_seeded":
        method = getattr(method, "__wrapped__", None)
    return method is not None and author(method) != "mxnet"


_is_foreign_function = functools.lru_cache(maxsize=256)(_follow)  # every call of a layer asks


def changes_forward(stock: type[gluon.HybridBlock]) -> bool:
    """Whether a stock class has been patched in a method that its seeded twin does not call."""
    return (
        is_foreign(stock.hybrid_forward)
        or is_foreign(stock.forward)
        or is_foreign(gluon.HybridBlock.forward)  # a cell's own `forward` goes on to this one
        or is_foreign(getattr(stock, "_forward_kernel", None))
    )


def patched_for_all(names: Iterable[str]) -> list[str]:
    """Those of these methods and properties that have been replaced on the Parameter class."""
    members = ((name, vars(gluon.Parameter).get(name)) for name in names if name[:2] != "__")
    return [name for name, member in members if is_foreign(getattr(member, "fget", member))]


def added(param: gluon.Parameter) -> dict[str, Any]:
    """A Parameter's attributes, other than those that every stock one has."""
    return {name: value for name, value in vars(param).items() if name not in STOCK_FIELDS}


def array_ids(param: gluon.Parameter) -> list[int]:
    """The identity of a Parameter's arrays. A wrapper may hold those of the one that it wraps."""
    return [id(array) for array in param._data or ()]


def is_differentiable(param: gluon.Parameter) -> bool:
    return param._differentiable
