"""Sharing the cores with MXNet's OpenMP threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from .. import kernels


@functools.cache
def calm_openmp() -> None:
    """Make MXNet's OpenMP threads sleep after an operator, rather than spin for milliseconds.

    The kernels run just after operators, so the spinning takes a core from them. libgomp reads its
    wait policy when it loads, which may be before we do, but it also stops spinning once it
    manages more threads than there are cores. So we start one team that never has work.
    """
    gomp = _openmp()
    chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if gomp is None or chosen or kernels.threads.offered_threads() == 1:
        return

    def park() -> None:
        gomp.GOMP_parallel(gomp.omp_get_thread_num, None, gomp.omp_get_num_procs() + 1, 0)
        threading.Event().wait()  # a team lives as long as the thread that started it

    threading.Thread(target=park, name="gluon_seeded idle team", daemon=True).start()


def _openmp() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _reclaim_cores() -> None:
    """Under `OMP_PROC_BIND`, loading libgomp binds this thread and all later ones to a core."""
    gomp, cores = _openmp(), set()
    if gomp is None:
        return
    for place in range(gomp.omp_get_num_places()):
        numbers = (ctypes.c_int * gomp.omp_get_place_num_procs(place))()
        gomp.omp_get_place_proc_ids(place, numbers)
        cores.update(numbers)
    if cores:
        kernels.use_cores(cores)


_reclaim_cores()
