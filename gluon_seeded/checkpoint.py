"""A net, and its trainer, in one file that is written and loaded whole or not at all."""

from __future__ import annotations

from typing import Any

import numpy as np

import mxnet as mx
from mxnet import gluon

from ._mx import arrays, blocks, graph, parameter
from .codec import CheckpointError, container, record
from .codec.errors import require
from .core import Matrix
from .core.matrix import fits
from .interrupts import uninterrupted
from .trainer import Trainer, saving, state_of
from .weight import SeededWeight
from .weight.settings import warn_of_other_budget


def save_checkpoint(
    path: container.PathLike, net: gluon.Block, trainer: Trainer | None = None, *, dtype: Any = None
) -> None:
    """Save a net, and its trainer if given. A crash or a full disk leaves the old file whole.

    `dtype="float16"` rounds the deltas, to ship a smaller model. Resuming from such a file is not
    exact. Ordinary Parameters and the trainer's state keep their types.
    """
    _check_arguments(net, trainer)
    dtype = np.dtype(np.float32 if dtype is None else dtype)
    if dtype not in (np.float32, np.float16):
        raise ValueError(f"dtype must be float32 or float16, not {dtype}")
    graph.settle()
    stored = container.Arrays()
    items: dict[gluon.Parameter, dict[str, int]] = {}
    named = blocks.named_parameters(net)
    for param in dict.fromkeys(named.values()):
        if not isinstance(param, SeededWeight):
            items[param] = {"dense": stored.add(parameter.saved_values(param).asnumpy())}
            continue
        saved = param.slice.read()
        try:
            items[param] = {"seeded": stored.add(record.encode(saved, dtype))}
        except ValueError as error:
            raise ValueError(f"Cannot save {param.name}: {error}") from None
    content = {"net": {name: items[param] for name, param in named.items()}}
    if trainer is not None:
        content["trainer"] = saving.describe(state_of(trainer), stored)
    container.write(path, content, stored)


def load_checkpoint(
    path: container.PathLike, net: gluon.Block, trainer: Trainer | None = None
) -> None:
    """Load a net, and its trainer if given. The net need not be initialized.

    The file's seeds, budgets and positions replace the net's own. Any file that cannot be loaded
    raises `CheckpointError`, and leaves the net and the trainer as they were.
    """
    _check_arguments(net, trainer)
    with container.reading(path) as (content, stored):
        require("net" in content, "it holds only a trainer's state; use trainer.load_states")
        incoming = _checked_values(blocks.named_parameters(net), content["net"], stored)
        restore_trainer = trainer and saving.prepare(
            state_of(trainer), content.get("trainer"), stored, incoming
        )
    warn_of_other_budget([(p.settings, w) for p, w in incoming.items() if isinstance(w, Matrix)])
    _commit(incoming, restore_trainer)


@uninterrupted
def _commit(incoming: dict[gluon.Parameter, Matrix | np.ndarray], restore_trainer: Any) -> None:
    graph.settle()
    for param, values in incoming.items():
        if isinstance(values, Matrix):
            param.restore(values)
        else:
            parameter.load_values(param, arrays.flavoured(arrays.from_numpy(values, mx.cpu())))
    if restore_trainer:
        restore_trainer()


def _check_arguments(net: Any, trainer: Any) -> None:
    if not isinstance(net, gluon.Block):
        raise TypeError(f"net must be a Block, not {type(net).__name__}")
    if trainer is not None and not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a gs.Trainer, not {type(trainer)}")


def _checked_values(
    named: dict[str, gluon.Parameter], saved: dict[str, Any], stored: container.Arrays
) -> dict[gluon.Parameter, Matrix | np.ndarray]:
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
            incoming[param] = _checked(param, saved[name], stored)
        except CheckpointError as error:
            raise CheckpointError(f"'{name}': {error}") from None
        items[param] = saved[name]
    return incoming


def _checked(
    param: gluon.Parameter, item: dict[str, Any], stored: container.Arrays
) -> Matrix | np.ndarray:
    kind = "seeded" if isinstance(param, SeededWeight) else "dense"
    require(kind in item, f"it is {kind} in the net, but not in the file")
    array = stored.get(item[kind])
    values: Matrix | np.ndarray = array
    if kind == "seeded":
        require(array.dtype == np.uint8 and array.ndim == 1, "it is not a seeded weight")
        values = record.decode(array.data)
    else:
        dtype = np.dtype(param.dtype)
        require(array.dtype == dtype, f"it is {dtype} in the net, and {array.dtype} in the file")
        require(array.size, "it is empty")
    known = values.shape if param.shape is None else param.shape
    require(
        fits(known, values.shape),
        f"its shape is {known} in the net, and {values.shape} in the file",
    )
    return values
