"""Writing a checkpoint out as a plain model, a tile at a time, with NumPy alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import kernels, reader
from .codec import CheckpointError, bases, container, params, safetensors
from .codec.container import PathLike
from .codec.params import Contents
from .core import Matrix
from .core.stored import Tensor
from .kernels import TILE, paging, spans

_WRITERS = {".params": params.write, ".safetensors": safetensors.write}


def merge(checkpoint: PathLike, out: PathLike, *, base: PathLike | None = None) -> None:
    """Write base + deltas to a `.params` or `.safetensors` file. This works without MXNet.

    In the base's own format, the result can take the base's place: it has its names, its transposed
    tensors, and those that the net did not use. In another it has the net's names and shapes.
    `base` is for one that has moved.
    """
    suffix = Path(out).suffix.lower()
    if suffix not in _WRITERS:
        raise ValueError(f"merge writes .params or .safetensors, and cannot tell from '{out}'")
    saved = reader.contents(checkpoint, base)
    if saved.waiting or not saved.values:
        missing = ", ".join(saved.waiting) or "a net"
        raise ValueError(f"'{os.fspath(checkpoint)}' has no values for {missing}")
    bases.refuse_overwriting(out)
    originals = saved.finder.tensors() if saved.base_names else {}
    if {bases.is_params(tensor.file) for tensor in originals.values()} == {suffix == ".params"}:
        tensors = {name: _copied(tensor) for name, tensor in originals.items()}
        claims: dict[str, str] = {}
        for name, value in saved.values.items():
            keys, turn = saved.base_names.get(name, ([name], False))
            own = bases.tensor_of(value)
            if own and getattr(originals.get(keys[0]), "digest", None) != own.digest:
                raise CheckpointError(f"The base has no '{keys[0]}' that '{name}' was tuned from")
            for key in keys:
                if saved.values[claims.setdefault(key, name)] is not value:
                    raise ValueError(
                        f"'{claims[key]}' and '{name}' both came from '{key}'; "
                        f"merge into another format than {suffix}"
                    )
                tensors[key] = _merged(value, turn)
    else:
        tensors = {name: _merged(value, False) for name, value in saved.values.items()}
    with container.replacing(out) as file:
        _WRITERS[suffix](file, tensors)


def _copied(tensor: Tensor) -> Contents:
    tiles = (tensor.read(s.start, s.stop - s.start) for s in spans(0, tensor.size, TILE))
    return Contents(tensor.dtype, tensor.shape, tiles)


def _merged(value: Matrix | np.ndarray, turn: bool) -> Contents:
    shape = value.shape[::-1] if turn else value.shape
    if isinstance(value, np.ndarray):
        return Contents(value.dtype, shape, [value.T if turn else value])

    def tiles() -> Iterator[np.ndarray]:
        w = paging.turned(value) if turn else value
        # Each tile across a file's rows reads all of them, so those are larger.
        size = paging.PAGE if getattr(w.base, "turned", None) else TILE
        for span in spans(0, w.rows, size // w.cols):
            yield kernels.rows(w, span)

    return Contents(np.dtype("<f4"), shape, tiles())
