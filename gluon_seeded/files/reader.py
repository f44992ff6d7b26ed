"""Reading saved models with NumPy alone, so that they outlive MXNet."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np

from .. import kernels
from ..core import Matrix
from ..core.tensors import Copied, Find, Model, Tensor
from . import bases, container, params, record
from .errors import CheckpointError

Value = Union[Matrix, Copied, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class SavedTensor:
    """One saved Parameter. A seeded one is not built until `to_numpy` is called."""

    _held: Matrix | np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self._held.shape

    def to_numpy(self) -> np.ndarray:
        """A new array of all its values."""
        w = self._held
        if isinstance(w, Matrix):
            return kernels.rows(w, slice(0, w.rows)).reshape(w.shape)
        return w.copy()

    def __repr__(self) -> str:
        w = self._held
        kind = "{}, {:,} stored".format(*_kind(w)) if isinstance(w, Matrix) else w.dtype
        return f"<tensor {w.shape}, {kind}>"


class SavedModel(NamedTuple):
    """What a file holds. Tied names have the same value."""

    values: dict[str, Value]
    waiting: list[str]
    """The layers that had not run."""
    header: dict[str, Any]
    models: list[Model]
    """Its bases."""


def read(
    path: container.PathLike, *, base: container.PathLike | None = None
) -> dict[str, SavedTensor]:
    """The tensors of a checkpoint or a `.params` file, by name. This works without MXNet.

    Tied names have the same tensor. A file of trainer states has none, and nor has a layer that
    had not run. `base` says where a fine-tune's base is. Any file that cannot be read raises
    `CheckpointError`.
    """
    values = contents(path, base).values
    distinct = {id(value): value for value in values.values()}
    tensors = {
        n: SavedTensor(v.values() if isinstance(v, Copied) else v) for n, v in distinct.items()
    }
    return {name: tensors[id(value)] for name, value in values.items()}


def inspect(path: container.PathLike, base: container.PathLike | None = None) -> str:
    """What `python -m gluon_seeded inspect` prints. It opens a base only if that is given."""
    saved = contents(path, base, opens_base=base is not None)
    rows, held, total = [("Name", "Shape", "Kind", "Stored")], 0, 0
    first_names: dict[int, str] = {}
    for name, w in saved.values.items():
        kind, count = (str(w.dtype), w.size) if isinstance(w, np.ndarray) else _kind(w)
        if (first := first_names.setdefault(id(w), name)) == name:
            held, total = held + count, total + w.size
        else:
            kind, count = f"tied to {first}", 0
        rows.append((name, "x".join(map(str, w.shape)), kind, f"{count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(f"{c:{s}{n}}" for c, s, n in zip(row, "<<<>", widths)) for row in rows]
    lines = [*lines, ""] if saved.values else []
    lines.append(f"{held:,} of {total:,} values stored, in {os.path.getsize(path):,} bytes.")
    lines += [f"{name} has not run yet, and has no values." for name in saved.waiting]
    with container.blaming(path):
        lines += [f"Its base is {place}." for place in bases.named_in(saved.header)]
        if (trainer := saved.header.get("trainer")) is not None:
            optimizer, rule = trainer["optimizer"]["class"], trainer["selection"]["class"]
            lines.append(f"A trainer after {trainer['steps']:,} steps of {optimizer}, with {rule}.")
    return "\n".join(lines)


def _kind(w: Matrix | Copied) -> tuple[str, int]:
    """A label for `inspect`, and how many of its values the file holds."""
    if isinstance(w, Copied):
        return "in the base", 0
    return "on a base" if w.base.tensor else "seeded", len(w.delta)


def contents(
    path: container.PathLike, base: container.PathLike | None, opens_base: bool = True
) -> SavedModel:
    with container.blaming(path), open(path, "rb") as file:
        is_params = file.peek(2)[:2] == params.MAGIC[:2]
        header, arrays = ({}, container.Arrays()) if is_params else container.parse(file)
        finder = bases.Finder.for_file(path, header, base)
        find: Find = finder if opens_base else _Absent
        saved = SavedModel({}, [], header, finder.models)
        for name, array in params.parse(file).items() if is_params else ():
            saved.values[name] = _decoded(name, array, find) if record.is_record(array) else array
        distinct: dict[Any, Value] = {}
        for name, item in header.get("net", {}).items():
            ((kind, number),) = item.items()
            if kind == "waiting":
                saved.waiting.append(name)
                continue
            if (kind, number) not in distinct:
                is_record = {"seeded": True, "copied": True, "dense": False}[kind]
                array = arrays.get(number)
                distinct[kind, number] = _decoded(name, array, find) if is_record else array
            saved.values[name] = distinct[kind, number]
        return saved


def _decoded(name: str, array: np.ndarray, find: Find) -> Matrix | Copied:
    data = array.tobytes()
    try:
        return record.decode_copy(data, find) if record.is_copy(data) else record.decode(data, find)
    except CheckpointError as error:
        raise CheckpointError(f"'{name}': {error}") from None


class _Absent(Tensor):
    """Stands for a tensor of a base that is not opened. It cannot be read."""

    def __init__(self, digest: bytes, shape: tuple[int, ...]) -> None:
        self._digest, self.shape, self.size = digest, shape, math.prod(shape)
