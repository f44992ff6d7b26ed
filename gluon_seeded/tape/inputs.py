"""From an NDArray to a `Value`, by what is known of where the array came from."""

from __future__ import annotations

import math
import weakref

import numpy as np

from mxnet import nd

from .._mx import arrays, topology
from . import saved
from .saved import Borrowed, Kept, Saved, Value


class Origin:
    """Says that one of our nodes made an array, and perhaps how to make it again."""

    def __init__(self, result: nd.NDArray, values: np.ndarray, remade: Saved | None) -> None:
        self._remade, self._checksum = remade, remade and arrays.checksum(values)
        _origins[topology.name_of(result)] = self

    def remade(self, values: np.ndarray) -> Saved | None:
        """None if the user has written to the array since."""
        return self._remade if self._remade and self._checksum == arrays.checksum(values) else None


# By autograd's name for the array. The nodes that made or saved these keep them alive.
_origins: weakref.WeakValueDictionary[str | None, Origin] = weakref.WeakValueDictionary()
_snapshots: weakref.WeakValueDictionary[str | None, Saved] = weakref.WeakValueDictionary()


def read(x: nd.NDArray, is_recording: bool) -> Value:
    shape = x.shape
    if not (is_recording and math.prod(shape) >= saved.LARGE and arrays.is_plain(x)):
        return Value.kept(saved.copied(x, shape))
    name = topology.name_of(x)
    if name is None or topology.is_leaf(name):
        return _snapshot(x, shape, name)
    origin = _origins.get(name)
    borrowed = Borrowed(x, is_ours=origin is not None)
    values = borrowed.load()
    return Value(values, (origin and origin.remade(values)) or borrowed)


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
