"""Fine-tunes of one base, scaled and added, in the union of their positions."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mxnet import gluon

from .._mx import base_notes, origins
from ..core import Matrix, edits
from ..core.tensors import Copied
from ..files import bases, container, names, reader
from ..files.atomic import PathLike
from ..files.errors import a_few, require
from . import combining
from .combining import Saved


def load_sum(
    paths: PathLike | Iterable[PathLike],
    net: gluon.Block,
    scales: float | Iterable[float] = 1.0,
    *,
    base: PathLike | None = None,
) -> None:
    """Give a net `base + sum(scale * (fine_tune - base))`, without building a weight.

    `new` layers and added rows have no base to differ from. They come unscaled from the first file
    that has them, with a warning if another has others. If it raises, the net is as it was.

    Args:
        paths: One checkpoint of a fine-tune, or several of one base.
        net: A seeded or stock net. It need not be initialized.
        scales: One for each file, or one for all. A negative one takes a fine-tune away.
        base: As for `gs.load_checkpoint`.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"load_sum: net must be a Block, not {type(net).__name__}")
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    factors = list(map(float, scales if isinstance(scales, Iterable) else [scales] * len(paths)))
    if not paths or len(factors) != len(paths) or not all(map(math.isfinite, factors)):
        raise ValueError(
            f"load_sum takes files and a finite scale for each, not {len(paths)} and {factors}"
        )
    saved = [reader.contents(path, base) for path in paths]
    places = []
    for path, each in zip(paths, saved):
        with container.blaming(path):
            require("base" in each.header, "it is no checkpoint of a fine-tune")
            places.append(names.read(each.header))
    clashes: list[str] = []

    def add(name: str, param: gluon.Parameter, held: Sequence[reader.Value]) -> Saved:
        starts = [_start(name, param, *file) for file in zip(held, saved, places)]
        result, has_clash = _combined(param, held, starts, factors)
        clashes.extend([name] * has_clash)
        return result

    commit = combining.prepare("add", net, paths, saved, add)
    if clashes:  # before the change, since a warning may be an error
        warnings.warn(
            f"New layers and added rows cannot be added. Those of {a_few(clashes, 3)} are from "
            "the first file that has any.",
            stacklevel=2,
        )
    commit()


def _start(
    name: str,
    param: gluon.Parameter,
    value: reader.Value,
    saved: reader.SavedModel,
    known: Mapping[str, names.Names],
) -> Copied | None:
    """The base's values that a file's were tuned from. None for a `new` layer."""
    if isinstance(value, Copied):
        return value
    if isinstance(value, Matrix):
        if (tensor := value.base.tensor) is None or bases.is_incidental(tensor):
            return None
        return Copied(tensor, bool(value.base.transposed), np.dtype(np.float32))
    origin = base_notes.origin_in(saved.header, name, value.shape, saved.models, known)
    if "tuned" not in saved.header["base"]:  # its net did not know, but this one may
        origin = origin or origins.of(param)
    start = origin and Copied(origin.tensor, origin.is_transposed, value.dtype)
    return start if start and start.shape == value.shape else None


def _combined(
    param: gluon.Parameter,
    held: Sequence[reader.Value],
    starts: Sequence[Copied | None],
    scales: Sequence[float],
) -> tuple[Saved, bool]:
    """A Parameter's values, and whether some that a file had learned were left out."""
    known = [start for start in starts if start is not None]
    if len(known) < len(starts):
        new = held[starts.index(None)]
        others = (v for v in held if not _is_base(v) and not combining.are_same(v, new))
        return combining.plain(new), next(others, None) is not None
    if len({(start.tensor.digest, start.is_transposed) for start in known}) > 1:
        raise ValueError("the files are fine-tunes of different bases")
    if matrices := combining.matrices_among(held):
        return _sum_of_deltas(matrices, scales)
    start, arrays = known[0].values(), [np.asarray(combining.plain(value)) for value in held]
    if start.dtype.kind != "f":
        return arrays[0], False
    if not origins.is_learnable(param):
        # Running statistics are only blended, or a variance could turn negative.
        scales = [max(scale, 0) / max(1, sum(max(s, 0) for s in scales)) for scale in scales]
    change = combining.weighted((array - start.astype(np.float64) for array in arrays), scales)
    return (start + change).astype(start.dtype), False


def _is_base(value: reader.Value) -> bool:
    if isinstance(value, Matrix):
        return value.base.tensor is not None and not value.delta.any()
    return isinstance(value, Copied)


def _sum_of_deltas(matrices: Sequence[Matrix], scales: Sequence[float]) -> tuple[Matrix, bool]:
    rows = matrices[0].base.rows
    assert rows is not None
    total = edits.weighted_sum([edits.first_rows(w, rows) for w in matrices], scales)
    taller = [w for w in matrices if w.rows > rows]
    if not taller:
        return total, False
    first, *others = (edits.with_rows_of(total, w) for w in taller)
    return first._replace(pinned=taller[0].pinned), not all(
        combining.are_same(first, other) for other in others
    )
