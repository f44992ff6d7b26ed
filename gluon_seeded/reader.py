"""Reading saved models with NumPy alone, so that they outlive MXNet."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import kernels
from .codec import CheckpointError, bases, container, params, record
from .core import Matrix


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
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
        kind = f"{_kind(w)}, {len(w.delta):,} stored" if isinstance(w, Matrix) else w.dtype
        return f"<tensor {w.shape}, {kind}>"


class Contents(NamedTuple):
    """What a file holds. Tied names have the same value."""

    values: dict[str, Matrix | np.ndarray]
    waiting: list[str]
    """The layers that had not run."""
    header: dict[str, Any]
    finder: bases.Finder

    @property
    def base_names(self) -> dict[str, tuple[list[str], bool]]:
        """Each Parameter's names in the base, and whether it is transposed there."""
        names = self.header.get("base", {}).get("names", {})
        return {name: ([key, *more], bool(turn)) for name, (key, turn, *more) in names.items()}


def read(path: container.PathLike, *, base: container.PathLike | None = None) -> dict[str, Tensor]:
    """The tensors of a checkpoint or a `.params` file, by name. This works without MXNet.

    Tied names have the same tensor. A file of trainer states has none, and nor has a layer that
    had not run. `base` is for a fine-tune whose base has moved. Any file that cannot be read raises
    `CheckpointError`.
    """
    tensors: dict[int, Tensor] = {}
    values = contents(path, base).values
    return {name: tensors.setdefault(id(value), Tensor(value)) for name, value in values.items()}


def inspect(path: container.PathLike, base: container.PathLike | None = None) -> str:
    """What `python -m gluon_seeded inspect` prints."""
    saved = contents(path, base)
    rows, stored, total = [("Name", "Shape", "Kind", "Stored")], 0, 0
    first_names: dict[int, str] = {}
    for name, w in saved.values.items():
        kind, count = (_kind(w), len(w.delta)) if isinstance(w, Matrix) else (str(w.dtype), w.size)
        if (first := first_names.setdefault(id(w), name)) == name:
            stored, total = stored + count, total + w.size
        else:
            kind, count = f"tied to {first}", 0
        rows.append((name, "x".join(map(str, w.shape)), kind, f"{count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(f"{c:{s}{n}}" for c, s, n in zip(row, "<<<>", widths)) for row in rows]
    lines = [*lines, ""] if saved.values else []
    lines.append(f"{stored:,} of {total:,} values stored, in {os.path.getsize(path):,} bytes.")
    lines += [f"{name} has not run yet, and has no values." for name in saved.waiting]
    with container.blaming(path):
        if (trainer := saved.header.get("trainer")) is not None:
            optimizer, rule = trainer["optimizer"]["class"], trainer["selection"]["class"]
            lines.append(f"A trainer after {trainer['steps']:,} steps of {optimizer}, with {rule}.")
    return "\n".join(lines)


def _kind(w: Matrix) -> str:
    return "on a base" if bases.tensor_of(w) else "seeded"


def contents(path: container.PathLike, base: container.PathLike | None) -> Contents:
    with container.blaming(path), open(path, "rb") as file:
        if file.peek(2)[:2] == params.MAGIC[:2]:
            named, finder = params.parse(file).items(), bases.Finder(base)
            values = {name: _value(name, a, record.is_record(a), finder) for name, a in named}
            return Contents(values, [], {}, finder)
        header, stored = container.parse(file)
        saved = Contents({}, [], header, bases.Finder.for_file(path, header, base))
        distinct: dict[Any, Matrix | np.ndarray] = {}
        for name, item in header.get("net", {}).items():
            ((kind, number),) = item.items()
            if kind == "waiting":
                saved.waiting.append(name)
                continue
            if (kind, number) not in distinct:
                is_seeded = {"seeded": True, "dense": False}[kind]
                distinct[kind, number] = _value(name, stored.get(number), is_seeded, saved.finder)
            saved.values[name] = distinct[kind, number]
        return saved


def _value(name: str, array: np.ndarray, is_seeded: bool, find: record.Find) -> Matrix | np.ndarray:
    try:
        return record.decode(array.tobytes(), find) if is_seeded else array
    except CheckpointError as error:
        raise CheckpointError(f"'{name}': {error}") from None
