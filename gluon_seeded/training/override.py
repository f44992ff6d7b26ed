"""Training inside a toolkit that makes its own `gluon.Trainer`."""

from __future__ import annotations

import functools
import inspect
from contextlib import AbstractContextManager
from typing import Any

from mxnet import gluon

from .._mx import toolkit
from .trainer import Trainer


def override_trainer(**options: Any) -> AbstractContextManager[None]:
    """Within this, `gluon.Trainer(...)` on a seeded net gives a `gs.Trainer` with these options.

    Other nets get the stock one. The options are `gs.Trainer`'s, from `kvstore` on, and take the
    place of any that the toolkit gives. It holds for the thread that enters it.

    A toolkit also expects dense values. So here `nd.load` gives those of a seeded file, and a
    seeded weight takes any: those that its budget cannot hold become its base.

    >>> import gluon_seeded as gs
    >>> net = gs.nn.Dense(100, in_units=500)
    >>> net.initialize()
    >>> with override_trainer(recipe=gs.Recipe(1000)):
    ...     isinstance(gluon.Trainer(net.collect_params(), "adam"), gs.Trainer)
    True
    """
    known = list(inspect.signature(Trainer).parameters)
    known = known[known.index("kvstore") :]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"override_trainer takes {', '.join(known)}; not {', '.join(unknown)}")
    return toolkit.running(functools.partial(_become_ours, options))


def _become_ours(options: dict[str, Any], self: gluon.Trainer, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(Trainer).bind(*args, **kwargs).arguments
    self.__class__ = Trainer if type(self) is gluon.Trainer else _with_ours(self.__class__)
    Trainer.__init__(self, **{**given, **options})


@functools.cache
def _with_ours(kind: type[gluon.Trainer]) -> type:
    """A toolkit's subclass, with `gs.Trainer` between itself and the stock class."""
    if replaced := toolkit.private_overrides(kind):
        raise TypeError(
            f"override_trainer: {kind.__name__} replaces gluon.Trainer.{replaced[0]}, which knows "
            "nothing of seeded weights. Use gs.Trainer itself."
        )

    def reduce(self: Trainer, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()  # its name leads to `kind`, and not to it

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, Trainer), members)


def _blank(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_with_ours(kind))
