"""The mean of several saved states of one run, exact in the union of their positions."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Union

import numpy as np

from mxnet import gluon

from .. import kernels
from .._mx import blocks
from ..core import Matrix, edits
from ..core.tensors import Copied
from ..files import CheckpointError, reader
from ..files.atomic import PathLike
from . import values

_Saved = Union[Matrix, np.ndarray]


def load_average(
    paths: Iterable[PathLike],
    net: gluon.Block,
    weights: Iterable[float] | None = None,
    *,
    base: PathLike | None = None,
) -> None:
    """Give a net the mean of checkpoints or `.params` files of the same seeds, or the same base.

    A seeded weight then tracks every position that any of the files does, so its values are those
    of the dense mean. `gs.set_budget` can shrink it again. Ordinary Parameters are averaged too,
    but for integers, which are the last file's. If it raises, the net is as it was.

    Args:
        paths: The files, such as the best few epochs.
        net: A seeded or stock net. It need not be initialized.
        weights: How much each file counts. They are scaled to sum to 1.
        base: As for `gs.load_checkpoint`.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"load_average: net must be a Block, not {type(net).__name__}")
    if isinstance(paths, (str, os.PathLike)) or not (paths := list(paths)):
        raise ValueError(f"load_average: paths must be a list of files, not {paths!r}")
    given = [1.0] * len(paths) if weights is None else list(map(float, weights))
    if len(given) != len(paths) or min(given) < 0 or not 0 < sum(given) < math.inf:
        raise ValueError(f"load_average: weights must be {len(paths)} numbers from 0, not {given}")
    shares, named = [weight / sum(given) for weight in given], blocks.named_parameters(net)
    files = [_by_parameter(path, named, base) for path in paths]
    means = {}
    for param, name in {param: name for name, param in named.items()}.items():
        try:
            mean = _mean([file[param] for file in files], shares)
            means[param] = values.checked(param, mean, "the files")
        except ValueError as error:
            raise CheckpointError(f"Cannot average '{name}': {error}") from None
    values.commit(means)


def _by_parameter(
    path: PathLike, named: dict[str, gluon.Parameter], base: PathLike | None
) -> dict[gluon.Parameter, _Saved]:
    saved = reader.contents(path, base).values
    found = {
        named[name]: value.values() if isinstance(value, Copied) else value
        for name, value in saved.items()
        if name in named
    }
    faults = [f"the net has no '{name}'" for name in saved if name not in named]
    faults += (f"it has no values for '{name}'" for name, p in named.items() if p not in found)
    if faults:
        raise CheckpointError(f"Cannot average '{os.fspath(path)}': {faults[0]}")
    return found


def _mean(saved: Sequence[_Saved], shares: Sequence[float]) -> _Saved:
    last, matrices = saved[-1], [value for value in saved if isinstance(value, Matrix)]
    if any(value.shape != last.shape for value in saved):
        raise ValueError("its shape differs between the files")
    if not matrices:
        assert isinstance(last, np.ndarray)
        return _sum(saved, shares).astype(last.dtype) if last.dtype.kind == "f" else last
    if len(matrices) < len(saved):
        raise ValueError("it is seeded in only some of the files")
    w = matrices[-1]
    if all(other.base.is_multiple_of(w.base) for other in matrices):
        union = functools.reduce(np.union1d, (other.indices for other in matrices))
        delta = _sum((edits.at_positions(other, union).delta for other in matrices), shares)
        w = edits.at_positions(w, union)._replace(delta=delta.astype(np.float32))
        if w.base.scale is None:
            return w
        scale = _sum((other.base.scale for other in matrices), shares)  # a Recipe lowers it
        return w._replace(base=w.base.with_scale(float(np.float32(scale))))
    if any(other.positions is not None for other in matrices):
        raise ValueError("the files have different seeds or bases, so their mean is dense")
    dense = _sum((kernels.rows(other, slice(0, w.rows)) for other in matrices), shares)
    return Matrix.dense(dense.reshape(w.shape), w.base.seed)


def _sum(terms: Iterable[object], shares: Sequence[float]) -> np.ndarray:
    return np.asarray(sum(np.asarray(t, np.float64) * share for t, share in zip(terms, shares)))
