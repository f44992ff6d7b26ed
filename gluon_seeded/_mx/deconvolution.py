"""The stock Deconvolution's backward crashes unless its weight is a leaf, which no `data()` is."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from mxnet import autograd, nd

from .copies import Copy

_replacements: list[Callable[..., nd.NDArray]] = []
_signature = functools.cache(inspect.signature)


def redirect(replacement: Callable[..., nd.NDArray]) -> None:
    """Have recorded calls on a seeded weight's copy go to `replacement`, with named arguments."""
    _replacements[:] = [replacement]


def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = {**dict(zip(_signature(stock).parameters, args)), **kwargs}
    weight = named.get("weight")
    if isinstance(weight, Copy) and weight.weight and autograd.is_recording():
        return _replacements[0](**{**named, "weight": weight.weight})
    return stock(*args, **kwargs)
