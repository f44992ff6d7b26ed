"""Reading saved models with NumPy alone, so that they outlive MXNet."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import kernels
from .codec import CheckpointError, container, params, record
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
        kind = f"seeded, {len(w.delta):,} stored" if isinstance(w, Matrix) else w.dtype
        return f"<tensor {w.shape}, {kind}>"


def read(path: container.PathLike) -> dict[str, Tensor]:
    """The tensors of a checkpoint or a `.params` file, by name. This works without MXNet.

    Tied names have the same tensor. A file of trainer states has none, and nor has a layer that
    had not run. Any file that cannot be read raises `CheckpointError`.
    """
    return _contents(path)[0]


def inspect(path: container.PathLike) -> str:
    """What `python -m gluon_seeded inspect` prints."""
    tensors, notes = _contents(path)
    rows, stored, total = [("Name", "Shape", "Kind", "Stored")], 0, 0
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        w, first = tensor._held, first_names.setdefault(tensor, name)
        kind, count = ("seeded", len(w.delta)) if isinstance(w, Matrix) else (str(w.dtype), w.size)
        if first == name:
            stored, total = stored + count, total + w.size
        else:
            kind, count = f"tied to {first}", 0
        rows.append((name, "x".join(map(str, w.shape)), kind, f"{count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(f"{c:{s}{n}}" for c, s, n in zip(row, "<<<>", widths)) for row in rows]
    lines = [*lines, ""] if tensors else []
    lines.append(f"{stored:,} of {total:,} values stored, in {os.path.getsize(path):,} bytes.")
    return "\n".join([*lines, *notes])


def _contents(path: container.PathLike) -> tuple[dict[str, Tensor], list[str]]:
    with container.blaming(path), open(path, "rb") as file:
        is_params = file.peek(2)[:2] == params.MAGIC[:2]
        if is_params:
            named = params.parse(file).items()
            return {name: _tensor(name, a, record.is_record(a)) for name, a in named}, []
        content, stored = container.parse(file)
        distinct: dict[Any, Tensor] = {}
        tensors, notes = {}, []
        for name, item in content.get("net", {}).items():
            ((kind, number),) = item.items()
            if kind == "waiting":
                notes.append(f"{name} has not run yet, and has no values.")
                continue
            if (kind, number) not in distinct:
                is_seeded = {"seeded": True, "dense": False}[kind]
                distinct[kind, number] = _tensor(name, stored.get(number), is_seeded)
            tensors[name] = distinct[kind, number]
        if (saved := content.get("trainer")) is None:
            return tensors, notes
        optimizer, rule = saved["optimizer"]["class"], saved["selection"]["class"]
        return tensors, [
            *notes,
            f"A trainer after {saved['steps']:,} steps of {optimizer}, with {rule}.",
        ]


def _tensor(name: str, array: np.ndarray, is_seeded: bool) -> Tensor:
    try:
        return Tensor(record.decode(array.tobytes()) if is_seeded else array)
    except CheckpointError as error:
        raise CheckpointError(f"'{name}': {error}") from None
