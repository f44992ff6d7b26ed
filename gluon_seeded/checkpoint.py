"""A net, and its trainer, in one file that is written and loaded whole or not at all."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from mxnet import gluon

from . import values
from ._mx import blocks, graph
from .codec import CheckpointError, bases, container, record
from .codec.errors import require
from .core import Matrix
from .interrupts import uninterrupted
from .training import Trainer, saving, state_of
from .weight import SeededWeight
from .weight.deferred import Deferred
from .weight.settings import warn_of_other_budget


def save_checkpoint(
    path: container.PathLike,
    net: gluon.Block,
    trainer: Trainer | None = None,
    *,
    dtype: Any = None,
    bits: int | None = None,
) -> None:
    """Save a net, and its trainer if given. A crash or a full disk leaves the old file whole.

    To ship a smaller model, `dtype="float16"` rounds the deltas, and `bits`, from 2 to 8, quantizes
    and compresses them, those of biases too. Resuming from such a file is not exact. Ordinary
    Parameters and the trainer's state keep their types.
    """
    _check_arguments(net, trainer)
    dtype = np.dtype(np.float32 if dtype is None else dtype)
    if dtype not in (np.float32, np.float16):
        raise ValueError(f"dtype must be float32 or float16, not {dtype}")
    if bits is not None and not (isinstance(bits, Integral) and 2 <= bits <= 8):
        raise ValueError(f"bits must be a whole number from 2 to 8, not {bits!r}")
    if bits is not None and dtype != np.float32:
        raise ValueError(f"Give bits ({bits}) or dtype ({dtype}), not both")
    bases.refuse_overwriting(path)
    graph.settle()
    stored = container.Arrays()
    named = blocks.named_parameters(net)
    items = {
        param: _item(param, dtype, bits and int(bits), stored)
        for param in dict.fromkeys(named.values())
    }
    content: dict[str, Any] = {"net": {name: items[param] for name, param in named.items()}}
    if trainer is not None:
        content["trainer"] = saving.describe(state_of(trainer), stored)
    is_new = bits or any("waiting" in item for item in items.values())
    version = 2 if is_new else saving.version(content)
    if tensors := [tensor for param in items if (tensor := bases.tensor_of(_matrix(param)))]:
        names = {name: getattr(param, "base_name", [None]) for name, param in named.items()}
        known = {name: pair for name, pair in names.items() if pair[0] is not None}
        version, content["base"] = 3, {"path": tensors[0].file.origin, "names": known}
    container.write(path, content, stored, version)


def _matrix(param: gluon.Parameter) -> Matrix | None:
    return param.slice.matrix if isinstance(param, SeededWeight) and param.is_ready else None


def _item(
    param: gluon.Parameter, dtype: Any, bits: int | None, stored: container.Arrays
) -> dict[str, Any]:
    value = values.value_of(param)
    if isinstance(value, Deferred):
        return {"waiting": value._asdict()}
    if isinstance(value, np.ndarray):
        return {"dense": stored.add(value)}
    try:
        return {"seeded": stored.add(record.encode(value, dtype, bits))}
    except ValueError as error:
        raise ValueError(f"Cannot save {param.name}: {error}") from None


def load_checkpoint(
    path: container.PathLike,
    net: gluon.Block,
    trainer: Trainer | None = None,
    *,
    base: container.PathLike | None = None,
) -> None:
    """Load a net, and its trainer if given. The net need not be initialized.

    The file's seeds, budgets and positions replace the net's own. Any file that cannot be loaded
    raises `CheckpointError`, and leaves the net and the trainer as they were.

    A fine-tune loads only onto the base that it was made on. If the net is on none, that is opened
    where it was, or beside the checkpoint, or at `base`.
    """
    _check_arguments(net, trainer)
    with container.reading(path) as (content, stored):
        require("net" in content, "it holds only a trainer's state; use trainer.load_states")
        incoming = _checked_values(
            blocks.named_parameters(net),
            content["net"],
            stored,
            bases.Finder.for_file(path, content, base),
        )
        base_names = dict(content.get("base", {}).get("names", {}))
        restore_trainer = trainer and saving.prepare(
            state_of(trainer), content.get("trainer"), stored, incoming
        )
    if not (trainer and saving.has_headroom(content["trainer"])):
        warn_of_other_budget(
            [(p.settings, w) for p, w in incoming.items() if isinstance(w, Matrix)]
        )
    _commit(incoming, restore_trainer)
    for name, param in blocks.named_parameters(net).items():
        if name in base_names and not hasattr(param, "base_values"):
            param.base_name = base_names[name]


@uninterrupted
def _commit(incoming: dict[gluon.Parameter, values.Value], restore_trainer: Any) -> None:
    values.commit(incoming)
    if restore_trainer:
        restore_trainer()


def _check_arguments(net: Any, trainer: Any) -> None:
    if not isinstance(net, gluon.Block):
        raise TypeError(f"net must be a Block, not {type(net).__name__}")
    if trainer is not None and not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a gs.Trainer, not {type(trainer)}")


def _checked_values(
    named: dict[str, gluon.Parameter],
    saved: dict[str, Any],
    stored: container.Arrays,
    finder: bases.Finder,
) -> dict[gluon.Parameter, values.Value]:
    other = "it is for another architecture"
    for name in named:
        require(name in saved, f"{other}: it has no '{name}'")
    for name in saved:
        require(name in named, f"{other}: the net has no '{name}'")
    incoming = {}
    items: dict[gluon.Parameter, Any] = {}
    for name, param in named.items():
        if param in items:
            require(saved[name] == items[param], f"{other}: '{name}' is shared only in the net")
            continue
        try:
            value = _value(saved[name], stored, bases.Own(_matrix(param), finder))
            incoming[param] = values.checked(param, value, "the file")
        except ValueError as error:
            raise CheckpointError(f"'{name}': {error}") from None
        items[param] = saved[name]
    return incoming


def _value(item: dict[str, Any], stored: container.Arrays, find: record.Find) -> values.Value:
    ((kind, content),) = item.items()
    if kind == "waiting":
        return Deferred.parse(content)
    require(kind in ("seeded", "dense"), f"it is of an unknown kind, {kind!r}")
    array = stored.get(content)
    return array if kind == "dense" else record.decode(array.reshape(-1).view(np.uint8).data, find)
