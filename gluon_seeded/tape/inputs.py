"""From an NDArray to a `Value`, by what is known of where the array came from."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator

import numpy as np

from mxnet import autograd, nd

from .._mx import arrays, topology
from . import layouts, saved
from .saved import Borrowed, Kept, Saved, Value


class Origin:
    """How to make the result of one of our nodes again."""

    def __init__(self, result: nd.NDArray, values: np.ndarray, remade: Saved) -> None:
        self._remade, self._checksum = remade, arrays.checksum(values)
        _origins[topology.name_of(result)] = self

    def remade(self, values: np.ndarray) -> Saved | None:
        """None if the user has written to the array since."""
        return self._remade if self._checksum == arrays.checksum(values) else None


# By autograd's name for the array. The nodes that made or saved these keep them alive.
_origins: weakref.WeakValueDictionary[str | None, Origin] = weakref.WeakValueDictionary()
_snapshots: weakref.WeakValueDictionary[str | None, Saved] = weakref.WeakValueDictionary()
_borrowed: weakref.WeakValueDictionary[object, Saved] = weakref.WeakValueDictionary()
_steady: set[str | None] = set()  # leaves that nobody writes to
_KEEP_THEIR_RESULT = {"Activation", "relu", "sigmoid", "tanh", "softmax", "Pooling"}


def read(x: nd.NDArray, is_recording: bool, will_compress: bool) -> Value:
    shape = x.shape
    if not (is_recording and math.prod(shape) >= saved.LARGE and arrays.is_plain(x)):
        return Value.kept(saved.copied(x, shape))
    name = topology.name_of(x)
    if name is None or (topology.is_leaf(name) and name not in _steady):
        return _snapshot(x, shape, name)
    origin, (operator, number) = _origins.get(name), topology.producer(x)
    borrowed = Borrowed(x, layouts.is_viewable(x))
    values = borrowed.load()
    if remade := origin and origin.remade(values):
        return Value(values, remade)
    if will_compress and name not in _steady and operator not in _KEEP_THEIR_RESULT:
        return Value(values, Kept(values, (name, number)))
    return Value(values, _borrowed.setdefault((name, number), borrowed))


def held(x: nd.NDArray) -> nd.NDArray:
    """An array's values as they are now, outside the graph. A user's own array is copied."""
    name = topology.name_of(x)
    if x.stype == "default" and name and (name in _steady or not topology.is_leaf(name)):
        return x.detach()
    with autograd.pause():
        return x.copy()


@contextlib.contextmanager
def borrowing(leaves: list[nd.NDArray]) -> Iterator[None]:
    """Spare these arrays a copy. The caller holds them, unchanged, until backward has ended."""
    names = set(map(topology.name_of, leaves))
    _steady.update(names)
    try:
        yield
    finally:
        _steady.difference_update(names)


def _snapshot(x: nd.NDArray, shape: tuple[int, ...], name: str | None) -> Value:
    """The user may fill an array of their own with the next batch before backward."""
    value, earlier = Value.kept(saved.copied(x, shape)), name and _snapshots.get(name)
    if earlier and np.array_equal(earlier.load(), value.array):
        return Value(earlier.load(), earlier)
    return value


def share_snapshot(x: nd.NDArray, snapshot: Saved) -> None:
    """Offer what `read` gave to the array's next readers. By now it has a name."""
    if isinstance(snapshot, Kept) and snapshot.load().size >= saved.LARGE:
        _snapshots[topology.name_of(x)] = snapshot
