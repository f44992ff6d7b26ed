"""What `convert(custom=True)` does to users' own classes and blocks, and how to undo it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from mxnet import nd
from mxnet.gluon import Block

from .._mx import blocks, layers
from ..nn.layer import TWINS, SeededLayer, twin_of
from ..weight.materialize import regenerating


@functools.cache
def seeded_class(kind: Any) -> type[SeededLayer]:
    """The twin of a stock class. A user's subclass gets the twin between itself and that class."""
    twin = twin_of(kind)
    assert twin is not None
    if kind in TWINS:
        return twin

    def __reduce_ex__(self: Block, _: int) -> tuple:
        return _blank, (kind,), vars(self)  # pickle cannot find this class by name

    fields = {"__reduce_ex__": __reduce_ex__, "__module__": kind.__module__, "_origin": kind}
    return type(kind.__name__, (kind, twin), fields)


def dense_class(kind: type[SeededLayer]) -> type:
    """The class that a seeded layer has once its weights are ordinary Parameters."""
    if kind.__module__.startswith("gluon_seeded."):
        return kind.stock
    # A subclass that was written on a seeded layer stays one: given arrays, it runs the stock code.
    return vars(kind).get("_origin", kind)


def _blank(kind: type) -> Block:
    return object.__new__(seeded_class(kind))


def release_weights(block: Block) -> None:
    """Put `gs.regenerate` on one block's `forward`."""
    vars(block).setdefault(
        "forward", functools.partial(_forward, block)
    )  # `recompute` may be there


def restore_forward(block: Block) -> None:
    """Undo `release_weights` and `gs.recompute`."""
    function = getattr(vars(block).get("forward"), "func", None)
    if getattr(function, "__module__", "").startswith("gluon_seeded."):
        del vars(block)["forward"]


def _forward(block: Block, *args: Any) -> Any:
    """The block was not written for `regenerate`, so results may leave it by other ways too."""
    before = list(_kept_arrays(block))

    def is_safe() -> bool:
        known = set(map(id, before))
        watched = any(layers.has_hooks(inner) for path, inner in blocks.walk(block) if path)
        return not watched and known.issuperset(map(id, _kept_arrays(block)))

    return regenerating(functools.partial(type(block).forward, block, *args), is_safe)


def _kept_arrays(block: Block) -> Iterator[nd.NDArray]:
    for _, inner in blocks.walk(block):
        for value in vars(inner).values():
            items = value.values() if type(value) is dict else value
            for item in items if type(value) in (dict, list, tuple) else [value]:
                if isinstance(item, nd.NDArray):
                    yield item
