"""Writing a checkpoint out as a plain model, a tile at a time, with NumPy alone."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from .. import kernels
from ..core import Matrix, dtypes
from ..core.tensors import Copied
from ..kernels import TILE, paging, spans
from . import atomic, bases, container, models, names, params, reader, safetensors
from .atomic import PathLike
from .errors import CheckpointError
from .models import FileModel
from .names import Names
from .params import Contents, Layout, Serialized
from .reader import Value

_FLOAT32 = np.dtype("<f4")


def merge(checkpoint: PathLike, out: PathLike, *, base: PathLike | None = None) -> None:
    """Write base + deltas to a `.params` or `.safetensors` file. This works without MXNet.

    In the base's own format, the result loads wherever the base did: it has its names, layout and
    metadata, and the tensors that the net did not use. In the other it has the net's names and
    shapes. `base` says where the base is.
    """
    suffix = Path(out).suffix.lower()
    if suffix not in (".params", ".safetensors"):
        raise ValueError(f"merge writes .params or .safetensors, and cannot tell from '{out}'")
    saved = reader.contents(checkpoint, base)
    if saved.waiting or not saved.values:
        missing = ", ".join(saved.waiting) or "a net"
        raise ValueError(f"'{os.fspath(checkpoint)}' has no values for {missing}")
    with container.blaming(checkpoint):
        known = names.read(saved.header)
    bases.refuse_overwriting(out)
    model = _model_to_follow(saved, known, suffix == ".params")
    if model is None:
        tensors = {name: _merged(name, value, False) for name, value in saved.values.items()}
        # Only a net under `npx.set_np()` has scalars.
        layout = Layout(any(not value.shape for value in saved.values.values()))
        with atomic.replacing(out) as file:
            if suffix == ".params":
                params.write(file, tensors, layout)
            else:
                safetensors.write(file, tensors, safetensors.PLAIN)
        return
    tuned = _tuned(saved.values, known, model)
    with atomic.replacing(out) as file:
        if model.layout is not None:
            kept = {n: Serialized(models.contents(t).pieces) for n, t in model.serialized.items()}
            params.write(file, {**kept, **tuned}, model.layout)
        else:
            plain = {name: models.contents(tensor) for name, tensor in model.tensors.items()}
            safetensors.write(file, {**plain, **tuned}, model.metadata)


def _model_to_follow(
    saved: reader.SavedModel, known: Mapping[str, Names], is_params: bool
) -> FileModel | None:
    """The base whose place the result is to take: one of its format, with all the tensors."""
    wanted = {}
    for name, value in saved.values.items():
        if tensor := value.tensor if isinstance(value, Copied) else bases.tensor_of(value):
            wanted[name] = next(iter(known[name].keys if name in known else ()), name), tensor
    # Layers that joined a fine-tune may be on their own values. They count as new.
    named = [model for model in saved.models if not bases.is_own(model)]
    wanted = {name: w for name, w in wanted.items() if not (named and bases.is_own(w[1].model))}
    for model in named or saved.models:
        if not isinstance(model, FileModel) or (model.layout is not None) != is_params:
            continue
        absent = [
            f"The base has no '{key}' that '{name}' was tuned from"
            for name, (key, tensor) in wanted.items()
            if key not in model.tensors or model.tensors[key].digest != tensor.digest
        ]
        if not absent:
            return model
        if known and len(saved.models) == 1:
            raise CheckpointError(absent[0])
    return None


def _tuned(
    values: Mapping[str, Value], known: Mapping[str, Names], model: FileModel
) -> dict[str, Contents]:
    """The tensors that are to differ from the base's, by their names there."""
    tensors = {}
    claims: dict[str, str] = {}
    floats = {t.dtype for t in model.tensors.values() if t.shape[1:] and dtypes.is_float(t.dtype)}
    usual = floats.pop() if len(floats) == 1 else _FLOAT32
    for name, value in values.items():
        keys, transpose = known.get(name, Names((name,)))
        for key in keys:
            if not _are_same(values[claims.setdefault(key, name)], value):
                raise ValueError(
                    f"'{claims[key]}' and '{name}' both came from '{key}'; "
                    "merge into the other format, which has the net's names"
                )
            old = model.tensors.get(key)
            is_unchanged = isinstance(value, Copied) and old and old.digest == value.tensor.digest
            if old and is_unchanged and (model.layout or not dtypes.is_float(old.dtype)):
                continue
            # Gluon refuses a tensor of another type than its own. Loaders of safetensors cast.
            dtype = None if model.layout is None else old.dtype if old else usual
            tensors[key] = _merged(key, value, transpose, dtype)
    return tensors


def _are_same(a: Value, b: Value) -> bool:
    return a is b or (isinstance(a, Copied) and isinstance(b, Copied) and a == b)


def _merged(name: str, value: Value, transpose: bool, dtype: np.dtype | None = None) -> Contents:
    """Floats are rounded to `dtype`, if that is a type of float."""
    own = _FLOAT32 if isinstance(value, Matrix) else value.dtype
    kind = dtype if dtype is not None and dtypes.is_float(dtype) and own.kind == "f" else own

    def pieces() -> Iterator[np.ndarray]:
        for tile in _tiles(value, transpose):
            try:
                yield dtypes.rounded(tile.ravel(), kind)
            except ValueError as error:
                raise ValueError(f"Cannot merge '{name}': {error}; use .safetensors") from None

    return Contents(kind, value.shape[::-1] if transpose else value.shape, pieces())


def _tiles(value: Value, transpose: bool) -> Iterator[np.ndarray]:
    if not isinstance(value, Matrix):
        array = value.values() if isinstance(value, Copied) else value
        yield array.T if transpose else array
        return
    if transpose and not value.base.transposed:  # a new layer
        yield from (_columns(value, span) for span in spans(0, value.cols, TILE // value.rows))
        return
    w = value.transposed() if transpose else value
    # Each tile across a file's rows reads all of them, so those are larger.
    size = paging.PAGE if w.base.transposed else TILE
    for span in spans(0, w.rows, size // w.cols):
        yield kernels.rows(w, span)


def _columns(w: Matrix, span: slice) -> np.ndarray:
    """These columns, one after the other."""
    positions = np.add.outer(np.arange(span.start, span.stop), np.arange(w.rows) * w.cols).ravel()
    positions, values = positions.astype(w.position_dtype), np.empty(len(positions), np.float32)
    w.base.gather(positions, values)
    is_tracked = w.tracks(positions)
    values[is_tracked] += w.delta[w.entries_before(positions[is_tracked])]
    return values
