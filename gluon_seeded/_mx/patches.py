"""The stock methods that offer no hook, each wrapped once.

For a net without seeded weights or buffers, every wrapper only calls the stock method.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Callable

from mxnet.gluon import Block, ParameterDict

from ..codec import bases
from ..interrupts import uninterrupted
from . import blocks
from .layers import persists
from .parameter import Virtual

_summary = threading.local()


def wraps(owner: type) -> Callable[[Callable[..., Any]], None]:
    """Replace the method of the same name by a function that takes the stock one first."""

    def install(function: Callable[..., Any]) -> None:
        stock = getattr(owner, function.__name__)

        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return function(stock, self, *args, **kwargs)

        setattr(owner, function.__name__, method)

    return install


@wraps(ParameterDict)
def zero_grad(stock: Any, params: ParameterDict) -> None:
    """The stock method clears Gluon's own arrays, and does not ask the Parameters."""
    stock(params)
    for param in params.values():
        if isinstance(param, Virtual):
            param.zero_grad()


@wraps(ParameterDict)
def load_dict(stock: Any, params: ParameterDict, *args: Any, **kwargs: Any) -> Any:
    return _loading(params.values(), stock)(params, *args, **kwargs)


@wraps(Block)
def load_parameters(stock: Any, net: Block, *args: Any, **kwargs: Any) -> Any:
    """A file with no dot in any name is matched to `collect_params()`, transient buffers too."""
    params = blocks.first_names(net)
    if all(map(persists, params)):
        return _loading(params, stock)(net, *args, **kwargs)
    saved = ParameterDict(net.params.prefix)
    saved.update({name: param for name, param in net.collect_params().items() if persists(param)})
    with _shadowing([net], "collect_params", lambda _: saved):
        return _loading(params, stock)(net, *args, **kwargs)


@wraps(ParameterDict)
def save(stock: Any, params: ParameterDict, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(param, Virtual) for param in params.values()):
        bases.refuse_overwriting(filename)
    return stock(params, filename, *args, **kwargs)


@wraps(Block)
def save_parameters(stock: Any, net: Block, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock method would empty a base before it wrote records that need it."""
    if blocks.is_seeded(net):
        bases.refuse_overwriting(filename)
    return stock(net, filename, *args, **kwargs)


@contextlib.contextmanager
def _shadowing(owners: Collection[Block], name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give some blocks another method, for the length of one stock call."""
    try:
        for block in owners:
            vars(block)[name] = functools.partial(method, block)
        yield
    finally:
        for block in owners:
            vars(block).pop(name, None)


def _loading(params: Iterable[Any], stock: Callable[..., None]) -> Callable[..., None]:
    """The stock loaders go Parameter by Parameter, and tell none that the file has ended."""
    before = {param: param.loads for param in params if isinstance(param, Virtual)}

    @uninterrupted
    def load(*args: Any, **kwargs: Any) -> None:
        next(iter(before)).before_loading(list(before))
        stock(*args, **kwargs)
        if loaded := [param for param, loads in before.items() if param.loads != loads]:
            loaded[0].after_loading(loaded)

    return load if before else stock


@wraps(Block)
def summary(stock: Any, net: Block, *inputs: Any) -> Any:
    """The hooks of the stock method call `data()` on every Parameter, just to ask its size."""

    def register(block: Block, hook: Callable[..., None]) -> Any:
        def sizing(*args: Any) -> None:
            _summary.sizing = True
            try:
                hook(*args)
            finally:
                _summary.sizing = False

        return Block.register_forward_hook(block, sizing)

    owners = {
        block
        for _, block in blocks.walk(net)
        if any(isinstance(param, Virtual) for param in block.params.values())
    }
    with _shadowing(owners, "register_forward_hook", register):
        return stock(net, *inputs)


def only_sizes_are_wanted() -> bool:
    """Whether `Block.summary` is counting values."""
    return getattr(_summary, "sizing", False)
