"""While a toolkit runs a seeded net: its `gluon.Trainer(...)` makes another trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Callable

from mxnet import gluon
from mxnet.gluon import ParameterDict

from .parameter import Virtual

Initializer = Callable[..., None]
_replacement: ContextVar[Initializer | None] = ContextVar("replacement", default=None)


@contextlib.contextmanager
def running(replacement: Initializer) -> Iterator[None]:
    """Within this, `replacement` is the stock trainer's `__init__` for a seeded net."""
    token = _replacement.set(replacement)
    try:
        yield
    finally:
        _replacement.reset(token)


def is_running() -> bool:
    """Whether this thread is inside `gs.override_trainer`."""
    return _replacement.get() is not None


def init_trainer(
    stock: Initializer, trainer: gluon.Trainer, params: Any, *args: Any, **kwargs: Any
) -> None:
    listed = list(params.values()) if isinstance(params, (dict, ParameterDict)) else params
    is_seeded = isinstance(listed, (list, tuple)) and any(isinstance(p, Virtual) for p in listed)
    return ((is_seeded and _replacement.get()) or stock)(trainer, params, *args, **kwargs)


def private_overrides(kind: type[gluon.Trainer]) -> list[str]:
    """The stock trainer's private methods that a subclass replaces, as Horovod's does."""
    private = (name for name in vars(gluon.Trainer) if name[0] == "_" and name[1] != "_")
    return [name for name in private if getattr(kind, name) is not getattr(gluon.Trainer, name)]
