"""Which layer is running, and how many bytes each layer saved in its last recorded pass."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from mxnet import gluon

from .._mx import graph

Entry = tuple[gluon.Block, int]


class _Thread(threading.local):
    layer: gluon.Block | None = None
    entries: list[Entry] | None = None


_thread = _Thread()
# A pass's number, and bytes. The key is a block's `params`, since a Block need not be hashable.
_totals: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


def owns_its_ops(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a layer's `forward`, so that the ops which it runs are charged to that layer."""

    @functools.wraps(forward)
    def charging(layer: gluon.Block, *args: Any) -> Any:
        outer, _thread.layer = _thread.layer, layer
        try:
            return forward(layer, *args)
        finally:
            _thread.layer = outer

    return charging


def running_layer() -> gluon.Block | None:
    return _thread.layer


def charge(block: gluon.Block, size: int) -> None:
    if _thread.entries is not None:
        _thread.entries.append((block, size))
        return
    number, total = _totals.get(block.params, (0, 0))
    is_same_pass = number == graph.pass_number()
    _totals[block.params] = graph.pass_number(), size + total * is_same_pass


@contextlib.contextmanager
def held_back() -> Iterator[list[Entry]]:
    """Collect the charges of a run whose graph may be dropped, and make none of them."""
    outer, _thread.entries = _thread.entries, []
    try:
        yield _thread.entries
    finally:
        _thread.entries = outer


def is_holding_back() -> bool:
    """Whether this thread is in a run that may be recomputed."""
    return _thread.entries is not None


def of_last_pass(named: Iterable[tuple[str, gluon.Block]]) -> dict[str, int]:
    """The bytes of each of these blocks that saved any, under its first name."""
    names: dict[object, str] = {}
    for name, block in named:
        names.setdefault(block.params, name)
    totals = {name: _totals[key] for key, name in names.items() if key in _totals}
    last = max((number for number, _ in totals.values()), default=0)
    return {name: size for name, (number, size) in totals.items() if number == last and size}
