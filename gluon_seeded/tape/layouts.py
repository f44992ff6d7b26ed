"""Which arrays are known not to be in MKLDNN's layout, so that NumPy can read them in place.

MXNet does not say. But our nodes' results are not, and elementwise operators keep a layout.
"""

from __future__ import annotations

import numpy as np

from mxnet import nd

from .._mx import arrays, graph, topology
from . import saved

_ELEMENTWISE = {"Activation", "relu", "broadcast_add", "elemwise_add", "Reshape"}
_known: dict[int, set[str | None]] = {}  # autograd's names, for the latest pass alone


def _names() -> set[str | None]:
    if graph.pass_number() not in _known:
        _known.clear()
    return _known.setdefault(graph.pass_number(), set())


def vouch_for(array: nd.NDArray) -> None:
    if name := topology.name_of(array):
        _names().add(name)


def is_viewable(array: nd.NDArray) -> bool:
    if found := arrays.is_plain(array) and topology.derives_from(array, _names(), _ELEMENTWISE):
        vouch_for(array)
    return found


def values_of(array: nd.NDArray) -> np.ndarray:
    """A float32 host array's values, to read at once."""
    return (arrays.finished if is_viewable(array) else saved.copied)(array, array.shape)
