"""The NDArrays in a block's arguments, results and attributes, in whatever containers."""

from __future__ import annotations

import copy
import dataclasses
import random
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np

from mxnet import nd


def _fields(tree: object) -> dict[str, Any] | None:
    """The attributes of an object that is only a record."""
    is_record = dataclasses.is_dataclass(type(tree)) or isinstance(tree, SimpleNamespace)
    return getattr(tree, "__dict__", None) if is_record else None


def _items(tree: object) -> Iterable[Any]:
    if isinstance(tree, (list, tuple, deque)):
        return tree
    return (tree if isinstance(tree, dict) else _fields(tree) or {}).values()


def _walk(tree: object) -> Iterator[Any]:
    """Each distinct part, in an order that depends on the structure alone."""
    stack, seen = [tree], set()
    while stack:
        if id(part := stack.pop()) not in seen:
            seen.add(id(part))
            yield part
            stack += _items(part)


def arrays_in(tree: object) -> list[nd.NDArray]:
    return [part for part in _walk(tree) if isinstance(part, nd.NDArray)]


def has_generator(tree: object) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return any(isinstance(part, kinds) for part in _walk(tree))


def map_arrays(tree: Any, function: Callable[[nd.NDArray], Any]) -> Any:
    """New containers of the same types, with a function of each NDArray in them."""
    if isinstance(tree, nd.NDArray):
        return function(tree)
    if isinstance(tree, tuple):
        items = [map_arrays(item, function) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    if not isinstance(tree, (list, deque, dict)) and _fields(tree) is None:
        return tree
    twin = copy.copy(tree)
    table = twin if isinstance(twin, (list, deque, dict)) else vars(twin)
    for key in table if isinstance(table, dict) else range(len(table)):
        table[key] = map_arrays(table[key], function)
    return twin


class Holders:
    """Remembers which arrays some containers hold, to undo what a second run puts there."""

    def __init__(self, tree: object) -> None:
        tables = (part if _fields(part) is None else vars(part) for part in _walk(tree))
        self._contents = [(t, copy.copy(t)) for t in tables if isinstance(t, (list, deque, dict))]

    def restore(self) -> None:
        for table, before in self._contents:
            if isinstance(table, dict):
                _restore_keys(table, before)
            elif _differ(table, before):
                table.clear()
                table.extend(before)


def _restore_keys(table: dict, before: Any) -> None:
    for key in {**before, **table}:
        old, new = before.get(key), table.get(key)
        if old is not new and _differ(old, new):
            if key in before:
                table[key] = old
            else:
                del table[key]


def _differ(first: object, second: object) -> bool:
    return list(map(id, arrays_in(first))) != list(map(id, arrays_in(second)))
