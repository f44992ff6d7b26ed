"""The stock Deconvolution's backward crashes unless its weight is a leaf, which no `data()` is."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from mxnet import autograd, nd, npx

from .copies import Copy


def redirect(replacement: Callable[..., nd.NDArray]) -> None:
    """Have recorded calls on a seeded weight's copy go to `replacement`, with named arguments."""
    for module, name in ((nd, "Deconvolution"), (nd.op, "Deconvolution"), (npx, "deconvolution")):
        setattr(module, name, _guarded(getattr(module, name), replacement))


def _guarded(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(stock).parameters)

    @functools.wraps(stock)
    def deconvolution(*args: Any, **kwargs: Any) -> Any:
        named = {**dict(zip(names, args)), **kwargs}
        weight = named.get("weight")
        if isinstance(weight, Copy) and weight.weight and autograd.is_recording():
            return replacement(**{**named, "weight": weight.weight})
        return stock(*args, **kwargs)

    return deconvolution
