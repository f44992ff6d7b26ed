"""Waiting on a KVStore for a limited time, which MXNet cannot do."""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
from typing import Callable

from mxnet import base

from ..core.interrupts import ctrl_c_is_waiting, uninterrupted

_GRACE = 5.0  # seconds that the other workers get to finish a step after Ctrl-C
_abandoned = threading.Event()


@uninterrupted
def within(timeout: float, exchange: Callable[[], object]) -> None:
    """Run `exchange`, which waits for other processes. After a timeout, none can run again."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            exchange()
        except BaseException as error:
            errors.append(error)

    if not _abandoned.is_set():
        thread = threading.Thread(target=run, name="gluon_seeded exchange", daemon=True)
        thread.start()
        deadline = time.monotonic() + timeout
        while thread.is_alive() and (now := time.monotonic()) < deadline:
            thread.join(0.1)
            deadline = min(deadline, now + _GRACE) if ctrl_c_is_waiting() else deadline
        if errors:
            raise errors[0]
        if not thread.is_alive():
            return
        _abandon(exchange)
    raise TimeoutError(
        f"The other workers did not answer within the trainer's timeout of {timeout:g} s; one may "
        "have died. The net and trainer are whole: call gs.save_checkpoint, and restart the job."
    )


def _abandon(exchange: object) -> None:
    """The engine now has an operation that never ends, so nothing may wait for all of them."""
    _abandoned.set()
    base._LIB.MXNDArrayWaitAll = lambda: 0
    atexit.unregister(base._notify_shutdown)
    # The store's destructor waits too: keep it alive, and leave before the C++ library's run.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(exchange))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
