"""A subclass of Parameter that changes only what `data()` returns, as weight dropout does."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, Callable

from mxnet import gluon, nd

from . import containers, overrides

_HARMLESS = {"data", "__init__", "__repr__", "__doc__", "__module__", "__annotations__"}


def changes_only_data(kind: type, reserved: Collection[str]) -> bool:
    """Whether the class would work over a seeded weight, which has the `reserved` names."""
    own = [vars(base) for base in kind.__mro__ if base not in gluon.Parameter.__mro__]
    if any(name in reserved and name not in _HARMLESS for members in own for name in members):
        return False
    functions = (f for members in own for name, f in members.items() if name != "__init__")
    used = {name for f in functions for name in getattr(_code(f), "co_names", ())}
    arrays = {name for name in overrides.STOCK_FIELDS & used if name.startswith("_")}
    return not arrays or (arrays == {"_data"} and "_check_and_get" in used)


def _code(member: Any) -> Any:
    return getattr(getattr(member, "fget", member), "__code__", None)


class Underneath:
    """Stands between such a class and a seeded weight, and gives the array that it would read."""

    def _check_and_get(self: Any, arr_list: Any, ctx: Any) -> nd.NDArray | list[nd.NDArray]:
        if not self.is_ready:
            return super()._check_and_get(arr_list, ctx)  # type: ignore[misc]
        return self.list_data() if ctx is list else super().data(ctx)  # type: ignore[misc]

    def list_data(self: Any) -> list[nd.NDArray]:
        """As in Gluon, this does not go through the subclass's `data`."""
        return [self._check_and_get(None, ctx) for ctx in self.slice.contexts]


def data_of(kind: type[gluon.Parameter]) -> Callable[..., nd.NDArray]:
    """The class's method, but for `Block.summary`, which gets a stand-in that has only a size."""

    @functools.wraps(kind.data)
    def data(self: Any, ctx: Any = None) -> nd.NDArray:
        is_sizing = containers.only_sizes_are_wanted()
        return self._check_and_get(None, ctx) if is_sizing else kind.data(self, ctx)

    return data
