"""An ordinary Parameter's tie to its tensor in a base.

While the Parameter still holds that tensor's values, files and pickles name them by their hash.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np

import mxnet as mx
from mxnet import gluon, nd

from ..core.tensors import Copied, Model, Tensor
from ..files import bases, models
from . import arrays
from .parameter import Virtual


@dataclass(frozen=True, eq=False)
class Origin:
    """Kept as a Parameter's `base_values`. Older pickles have the values themselves there."""

    tensor: Tensor
    is_transposed: bool
    is_frozen: bool = False
    """Whether it is a matrix that was not to be trained."""
    is_of_a_dense_copy: bool = False
    """The pickle of what `to_dense` makes must need neither the base nor this package."""

    def __deepcopy__(self, _: dict) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_of_a_dense_copy:
            named = bases.Reference(self.tensor), self.tensor.digest, self.tensor.shape
            return _origin, (*named, self.is_transposed, self.is_frozen)
        return (type(None), ()) if self.is_frozen else (np.array, (self.values(),))

    def values(self) -> np.ndarray:
        return self.tensor.values().T if self.is_transposed else self.tensor.values()


def tie(param: gluon.Parameter, source: Tensor, is_transposed: bool) -> None:
    is_frozen = param.grad_req == "null" and len(source.shape) > 1
    param.base_values = Origin(bases.used(source), is_transposed, is_frozen)


def untie(params: Iterable[gluon.Parameter]) -> None:
    """Have the Parameters of a dense copy save and pickle their own values."""
    for param in params:
        if (origin := of(param)) is not None:
            param.base_values = replace(origin, is_of_a_dense_copy=True)


def of(param: gluon.Parameter) -> Origin | None:
    origin = getattr(param, "base_values", None)
    return origin if isinstance(origin, Origin) else None


def tensor(param: gluon.Parameter) -> Tensor | None:
    """The tensor of a base that a weight is on, or that a Parameter took its values from."""
    if isinstance(param, Virtual):
        return param.slice.matrix.base.tensor if param.is_ready else None
    origin = of(param)
    return None if origin is None else origin.tensor


def is_learnable(param: gluon.Parameter) -> bool:
    """Whether it is a weight, frozen or not, and no constant or running statistic."""
    return param._differentiable and not isinstance(param, gluon.Constant)


def is_tied(param: gluon.Parameter) -> bool:
    """Whether it is surely part of a fine-tune, and not of a dense copy."""
    origin = of(param)
    return origin is not None and not origin.is_of_a_dense_copy


def retie(named: dict[gluon.Parameter, str], model: Model | None) -> None:
    """Tie those that have only the base's values to its tensors. `model` is that of their net."""
    loose = [p for p in named if isinstance(getattr(p, "base_values", None), np.ndarray)]
    if not loose or model is None:
        return
    if model.origin is None:
        model = models.spill((named[param], param.base_values) for param in loose)
    for param in loose:
        key, is_transposed, *_ = getattr(param, "base_name", None) or (None, False)
        source = model.tensors.get(key or named[param])
        if source and np.array_equal(Origin(source, is_transposed).values(), param.base_values):
            tie(param, source, is_transposed)


def unchanged(param: gluon.Parameter) -> Copied | None:
    """What names its values, if those are still the base's, bit for bit, in every context."""
    origin, held = of(param), param._data or []
    if origin is None or not held or not origin.tensor.size or np.dtype(held[0].dtype).names:
        return None
    if param._stype != "default" or not origin.tensor.is_intact():
        return None
    copied = Copied(origin.tensor, origin.is_transposed, np.dtype(held[0].dtype))
    if copied.shape != held[0].shape:
        return None
    expected = copied.values().ravel().view(np.uint8)
    is_same = (np.array_equal(array.asnumpy().ravel().view(np.uint8), expected) for array in held)
    return copied if all(is_same) else None


def pickled_state(param: gluon.Parameter, state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "_data": _Arrays(param)} if param._data else state


class _Arrays(list):
    """A Parameter's arrays. A pickle leaves them out if the base has them, and a copy does not."""

    def __init__(self, param: gluon.Parameter) -> None:
        super().__init__(param._data)
        self._param = param

    def __deepcopy__(self, memo: dict) -> list[nd.NDArray]:
        return copy.deepcopy(list(self), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if (copied := unchanged(self._param)) is None:
            return list, (list(self),)
        kind = copied.dtype.str, isinstance(self[0], mx.np.ndarray)
        return _arrays, (of(self._param), *kind, [array.ctx for array in self])


# Pickles name these two functions.


def _origin(named: Any, digest: bytes, shape: tuple[int, ...], *flags: bool) -> Origin:
    return Origin(bases.follow(named)(digest, shape), *flags)


def _arrays(
    origin: Origin, dtype: str, is_numpy: bool, contexts: Iterable[mx.Context]
) -> list[nd.NDArray]:
    values = origin.values().astype(dtype, copy=False)
    made = [arrays.from_numpy(values, ctx) for ctx in contexts]
    return [array.as_np_ndarray() for array in made] if is_numpy else made
