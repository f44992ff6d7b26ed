"""The mean of several saved states of one run, exact in the union of their positions."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Union

import numpy as np

from mxnet import gluon

from .. import kernels
from .._mx import base_notes, blocks, origins
from ..core import Matrix, edits
from ..core.interrupts import uninterrupted
from ..core.tensors import Copied
from ..files import CheckpointError, bases, reader, record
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
    named, saved = blocks.named_parameters(net), [reader.contents(path, base) for path in paths]
    files = [_by_parameter(path, each.values, named) for path, each in zip(paths, saved)]
    is_dense = not any(isinstance(value, Matrix) for file in files for value in file.values())
    means = {}
    for param, name in {param: name for name, param in named.items()}.items():
        try:
            mean = _mean([_on_own_base(param, file[param]) for file in files], shares)
            means[param] = values.checked(param, mean, "the files", is_dense)
        except ValueError as error:
            raise CheckpointError(f"Cannot average '{name}': {error}") from None
    notes, copies = None, {}
    if blocks.is_seeded(net):  # a stock net must not come to need the base
        copies = {p: v for file in files for p, v in file.items() if isinstance(v, Copied)}
        if headers := [each.header for each in saved if each.header]:
            notes = base_notes.incoming(named, headers[-1], {**means, **copies})

    @uninterrupted
    def commit() -> None:
        values.commit(means)
        base_notes.give(notes, copies)

    commit()


def _by_parameter(
    path: PathLike, saved: Mapping[str, reader.Value], named: dict[str, gluon.Parameter]
) -> dict[gluon.Parameter, reader.Value]:
    # `export` marks its names, and Gluon's loaders drop the marks.
    saved = {name.removeprefix("arg:").removeprefix("aux:"): v for name, v in saved.items()}
    found: dict[gluon.Parameter, reader.Value] = {}
    faults = [f"the net has no '{name}'" for name in saved if name not in named]
    for name, value in saved.items():
        if name in named and not _are_same(found.setdefault(named[name], value), value):
            faults.append(f"'{name}' is shared only in the net")
    faults += (f"it has no values for '{name}'" for name, p in named.items() if p not in found)
    if faults:
        raise CheckpointError(f"Cannot average '{os.fspath(path)}': {faults[0]}")
    return found


def _are_same(a: reader.Value, b: reader.Value) -> bool:
    """A `.params` file holds a tied Parameter once for each of its names."""
    return a is b or _bytes(a) == _bytes(b)


def _bytes(value: reader.Value) -> bytes:
    if isinstance(value, Matrix):
        return record.encode(value)
    return record.encode_copy(value) if isinstance(value, Copied) else value.tobytes()


def _on_own_base(param: gluon.Parameter, value: reader.Value) -> _Saved:
    """As in any load, a Parameter that is on a base refuses values that are on another."""
    if tensor := value.tensor if isinstance(value, Copied) else bases.tensor_of(value):
        bases.Own(origins.tensor(param), lambda *_: tensor)(tensor.digest, tensor.shape)
    return value.values() if isinstance(value, Copied) else value


def _share_a_base(a: Matrix, b: Matrix) -> bool:
    """Files in different folders may each have their own copy of it."""
    if a.base.tensor and b.base.tensor:
        return a.base.record()._replace(seed=0) == b.base.record()._replace(seed=0)
    return a.base.is_multiple_of(b.base)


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
    if all(_share_a_base(other, w) for other in matrices):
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
