"""What `data()` returns: only a copy, which must not lose a write in silence."""

from __future__ import annotations

import sys
import warnings
import zlib
from typing import Any

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from . import arrays

_ADVICE = "Write to `weight.delta`, or call `weight.set_data`."


class _PassesForItsBase(type):
    """`array[:] = value` refuses a value unless `type(value) == type(array)`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    __hash__ = type.__hash__


class ReadOnly(metaclass=_PassesForItsBase):
    """Refuses writes, which NDArray's own `writable` flag only does for some operators."""

    _watched: tuple[str, tuple[int, int]] | None = None

    def _refuse(self, *_: Any) -> None:
        raise ValueError(
            f"data() of a seeded weight is a copy, so writing to it would change nothing. {_ADVICE}"
        )

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __imod__ = _refuse

    @property
    def grad(self) -> None:
        raise ValueError(
            "data() of a seeded weight is a copy, and has no gradient. Use `weight.grad()`, or "
            "gs.Trainer's clip_global_norm to clip."
        )

    def detach(self) -> nd.NDArray:
        return wrap(nd.NDArray.detach(self))

    def watch(self, name: str) -> None:
        """Remember the values, since `copyto` and `out=` write without asking the array."""
        self._watched = name, _fingerprint(arrays.view(self))

    def check(self) -> None:
        """Warn, once, if the values are no longer those of the weight when they were copied."""
        if self._watched is None:
            return
        name, before = self._watched
        # A private copy, since an operator may be changing this array's layout.
        with autograd.pause():
            values = arrays.writable(self.as_nd_ndarray().copy())  # type: ignore[attr-defined]
        if _fingerprint(values) != before:
            self._watched = None
            message = f"data() of {name} is a copy: a write into it has not changed the weight."
            warnings.warn(f"{message} {_ADVICE}", stacklevel=2)

    def __del__(self, _is_finalizing: Any = sys.is_finalizing) -> None:
        try:
            if not _is_finalizing():
                self.check()
        finally:
            super().__del__()  # type: ignore[misc]


class WeightCopy(ReadOnly, nd.NDArray):
    pass


class NumpyWeightCopy(ReadOnly, mx.np.ndarray):
    pass


def wrap(array: nd.NDArray) -> Any:
    """The same array, in the user's flavour, refusing writes."""
    kind = NumpyWeightCopy if mx.is_np_array() else WeightCopy
    return kind(arrays.new_handle(array), writable=False)


def _fingerprint(values: np.ndarray) -> tuple[int, int]:
    """A sum sees any one change, and a sample's checksum those that cancel in the sum."""
    bits = values.reshape(-1).view(np.uint32)
    return int(bits.sum(dtype=np.uint32)), zlib.crc32(bits[:: len(bits) // 4096 | 1].tobytes())
