"""Changes that a signal must not cut in half."""

from __future__ import annotations

import _signal  # `signal` without its enums, which would cost 0.1 ms a step
import functools
import signal
import threading
from typing import Any, Callable, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Ctrl-C, and those whose handlers usually raise or save a checkpoint. Windows lacks most.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_held: list[tuple[int, Any]] = []


def uninterrupted(function: Function) -> Function:
    """Run Python's handlers for any signals that arrive during a call only once it has ended."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _on_main_thread() or _signal.getsignal(signal.SIGINT) is _hold:
            return function(*args, **kwargs)
        handlers = {n: handler for n in _SIGNALS if callable(handler := _signal.getsignal(n))}
        try:
            for number in handlers:
                _signal.signal(number, _hold)
            return function(*args, **kwargs)
        finally:
            try:
                for number, handler in reversed(handlers.items()):
                    _signal.signal(number, handler)
            finally:
                arrived, _held[:] = dict(_held), []
            for number, frame in arrived.items():
                handlers[number](number, frame)

    return cast(Function, wrapper)


def ctrl_c_is_waiting() -> bool:
    """Whether a wait of unknown length, inside an uninterrupted call, should give up."""
    return _on_main_thread() and any(number == signal.SIGINT for number, _ in _held)


def _hold(number: int, frame: Any) -> None:
    _held.append((number, frame))


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
