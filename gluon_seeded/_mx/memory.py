"""Which of the process's pages stay resident. Without glibc, most of this does nothing."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os

import numpy as np

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def discard(values: np.ndarray) -> None:
    """Give a buffer's pages back to the system. It stays valid, but its values are lost."""
    _advise(values, mmap.MADV_DONTNEED)


def _advise(values: np.ndarray, advice: int) -> None:
    start = -(-values.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (values.ctypes.data + values.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def use_huge_pages(values: np.ndarray) -> None:
    """As NumPy does for its own large arrays: they take far fewer faults to fill."""
    if values.nbytes >= 1 << 22 and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(values, mmap.MADV_HUGEPAGE)


def release_freed() -> None:
    """Give back the pages of freed arrays, which malloc keeps resident in each thread's heap."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(ctypes.c_size_t(0))


@functools.cache
def favour_speed() -> None:
    """Keep freed activations for the next step: faulting them in can take a quarter of it."""
    _tune({_TRIM_THRESHOLD: 256, _TOP_PAD: 8, _MMAP_THRESHOLD: 16})


@functools.cache
def favour_size() -> None:
    """From now on, return large arrays at once. Each thread's heap would else keep its own peak."""
    favour_speed()  # so that it has had its one turn
    _tune({_TRIM_THRESHOLD: 2, _TOP_PAD: 0, _MMAP_THRESHOLD: 1})


def _tune(megabytes: dict[int, int]) -> None:
    if _IS_GLIBC and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        for option, value in megabytes.items():
            _LIBC.mallopt(option, value << 20)
