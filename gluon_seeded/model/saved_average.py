"""The mean of several saved states of one run, exact in the union of their positions."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence

import numpy as np

from mxnet import gluon

from .. import kernels
from ..core import Matrix, edits
from ..files import reader
from ..files.atomic import PathLike
from . import combining
from .combining import Saved, weighted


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
        weights: How much each file counts. They are scaled to sum to 1. One of 0 is not read.
        base: As for `gs.load_checkpoint`.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"load_average: net must be a Block, not {type(net).__name__}")
    if isinstance(paths, (str, os.PathLike)) or not (paths := list(paths)):
        raise ValueError(f"load_average: paths must be a list of files, not {paths!r}")
    given = [1.0] * len(paths) if weights is None else list(map(float, weights))
    if len(given) != len(paths) or min(given) < 0 or not 0 < sum(given) < math.inf:
        raise ValueError(f"load_average: weights must be {len(paths)} numbers from 0, not {given}")
    # A file that does not count is not read: a NaN in it would survive a share of zero.
    paths = [path for path, weight in zip(paths, given) if weight]
    shares = [weight / sum(given) for weight in given if weight]
    saved = [reader.contents(path, base) for path in paths]
    commit = combining.prepare(
        "average", net, paths, saved, lambda _, __, held: _mean(held, shares)
    )
    commit()


def _share_a_base(a: Matrix, b: Matrix) -> bool:
    """Files in different folders may each have their own copy of it."""
    if a.base.tensor and b.base.tensor:
        return a.base.record()._replace(seed=0) == b.base.record()._replace(seed=0)
    return a.base.is_multiple_of(b.base)


def _mean(held: Sequence[reader.Value], shares: Sequence[float]) -> Saved:
    saved = list(map(combining.plain, held))
    last = saved[-1]
    if any(value.shape != last.shape for value in saved):
        raise ValueError("its shape differs between the files")
    if not (matrices := combining.matrices_among(saved)):
        assert isinstance(last, np.ndarray)
        return weighted(saved, shares).astype(last.dtype) if last.dtype.kind == "f" else last
    w = matrices[-1]
    if all(_share_a_base(other, w) for other in matrices):
        w = edits.weighted_sum(matrices, shares)
        if w.base.scale is None:
            return w
        scale = weighted((other.base.scale for other in matrices), shares)  # a Recipe lowers it
        return w._replace(base=w.base.with_scale(float(np.float32(scale))))
    if any(other.positions is not None for other in matrices):
        raise ValueError("the files have different seeds or bases, so their mean is dense")
    dense = weighted((kernels.rows(other, slice(0, w.rows)) for other in matrices), shares)
    return Matrix.dense(dense.reshape(w.shape), w.base.seed)
