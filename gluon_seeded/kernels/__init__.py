"""The inner loops, on NumPy arrays: `reference` and its C twin, behind one interface."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Collection
from types import ModuleType

import numpy as np

from . import reference
from .interface import TILE, Base, Weight, position_dtype, spans

__all__ = ["TILE", "Base", "Weight", "position_dtype", "spans"]


_SPARSE_COST = (5, 200)
"""What a multiplication costs in a sparse product, over one in a tiled product: in C, in NumPy."""
_cores: set[int] = set()


def thread_count() -> int:
    """`OMP_NUM_THREADS` if it is set, else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    if hasattr(os, "sched_getaffinity"):
        return len(_cores or os.sched_getaffinity(0))
    return os.cpu_count() or 1


def load(name: str) -> ModuleType:
    """The kernels called `name`, or the best that there are if it is empty."""
    if name not in ("", "native", "numpy"):
        raise ValueError(f"GLUON_SEEDED_BACKEND must be 'native' or 'numpy', not {name!r}")
    if name == "numpy":
        return reference
    try:
        native = importlib.import_module("._native", __name__)
    except ImportError as error:
        problem = f"gluon_seeded's C kernels are not built ({error}); reinstall with a C compiler"
        if name:
            raise ImportError(f"GLUON_SEEDED_BACKEND is 'native', but {problem}") from error
        warnings.warn(f"{problem}. Using the slower NumPy kernels.", RuntimeWarning, stacklevel=2)
        return reference
    native.configure(thread_count(), True)
    return native


_active = load(os.environ.get("GLUON_SEEDED_BACKEND", ""))


def backend() -> str:
    """Which kernels run: "native" or "numpy". The variable `GLUON_SEEDED_BACKEND` forces one."""
    return "numpy" if _active is reference else "native"


def use_cores(cores: Collection[int]) -> None:
    """Run on these cores, though the calling thread has been bound to fewer."""
    _cores.update(cores)
    if _active is not reference:
        for core in cores:
            _active.allow_core(core)
        _active.configure(thread_count(), True)


def _buffer(out: np.ndarray | None, *shape: int) -> np.ndarray:
    return np.empty(shape, np.float32) if out is None else out


def rows(w: Weight, span: slice, out: np.ndarray | None = None) -> np.ndarray:
    """W[span]"""
    out = _buffer(out, span.stop - span.start, w.cols)
    _active.fill(w, span.start * w.cols, out.reshape(-1))
    return out


def take_rows(w: Weight, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """W[ids]"""
    out = _buffer(out, len(ids), w.cols)
    _active.take_rows(w, ids, out)
    return out


def tracked_values(w: Weight, out: np.ndarray | None = None) -> np.ndarray:
    """W.flat[positions]"""
    out = _buffer(out, len(w.delta))
    _active.tracked_values(w, out)
    return out


def commit(
    w: Weight, updated: np.ndarray, ages: np.ndarray, gains: np.ndarray, keep: float
) -> None:
    """Store an optimizer's update of `tracked_values` in the deltas; see `reference.commit`."""
    _active.commit(w, updated, ages, gains, keep)


def matmul(
    w: Weight,
    x: np.ndarray,
    groups: int = 1,
    transposed: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """W @ x, or W.T @ x"""
    out = _buffer(out, groups * w.cols if transposed else w.rows, x.shape[1])
    dearer = _SPARSE_COST[_active is reference]
    is_sparse = w.base.level == 0 and len(w.delta) * dearer < w.rows * w.cols
    (_active.sparse_matmul if is_sparse else _active.matmul)(w, x, out, groups, transposed)
    return out


def sampled(w: Weight, dy: np.ndarray, x: np.ndarray, out: np.ndarray, groups: int = 1) -> None:
    """out += (dy @ x.T).flat[positions]"""
    _active.sampled(w, dy, x, out, groups)


def outer(
    w: Weight, dy: np.ndarray, x: np.ndarray, start: int, out: np.ndarray, groups: int = 1
) -> None:
    """out += (dy @ x.T)[start : start + len(out)]"""
    _active.outer(w, dy, x, start, out, groups)


def transpose(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """A contiguous copy of x.T"""
    out = _buffer(out, *x.shape[::-1])
    _active.transpose(x, out)
    return out
