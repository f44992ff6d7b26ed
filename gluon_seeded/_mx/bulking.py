"""MXNet runs backward in bulks of 15 operators, and frees a bulk's arrays only when it has ended.

That doubles the peak of a residual sum, or of attention. The size is read from the environment
once, and no call sets it. So a pass over large arrays sets the field itself, and puts it back.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from mxnet.base import _LIB

from . import topology


class _Imperative(ctypes.Structure):
    """The fields of `mxnet::Imperative` in release 1.9.1."""

    _fields_ = (
        ("is_np_shape", ctypes.c_bool),
        ("node_count", ctypes.c_uint64),
        ("variable_count", ctypes.c_uint64),
        ("backward_bulk_size", ctypes.c_int),
    )


_is_wanted = False


@functools.cache
def _fields() -> _Imperative | None:
    """None in a build that hides the object, or whose count of nodes is not where we expect it."""
    getter = getattr(_LIB, "_ZN5mxnet10Imperative3GetEv", None)
    if getter is None:
        return None
    getter.restype = ctypes.POINTER(_Imperative)
    fields = getter().contents
    return fields if topology.now() + 1 == fields.node_count else None


def avoid_in_next_pass() -> None:
    """While recording."""
    global _is_wanted
    _is_wanted = _fields() is not None


@contextlib.contextmanager
def as_wanted() -> Iterator[None]:
    """Around a backward pass."""
    global _is_wanted
    fields = _fields() if _is_wanted else None
    if fields is None:
        yield
        return
    size, fields.backward_bulk_size = fields.backward_bulk_size, 0
    try:
        yield
    finally:
        fields.backward_bulk_size, _is_wanted = size, False
