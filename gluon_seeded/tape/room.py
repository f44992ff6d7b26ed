"""When to give freed pages back to the system.

Those of the pool and of malloc make the next step faster, but neither can use the other's. So they
go before work that could else set a peak. It takes so many bytes from `inside` the pool, and so
many from `outside`.
"""

from __future__ import annotations

from typing import NamedTuple

from .._mx import memory
from . import buffers

_SLACK = 1 << 24  # bytes of free pages that are cheaper to keep than to fault in at every step


class _Reading(NamedTuple):
    resident: int
    peak: int


_ceiling = 0  # a little over the most bytes that the process has been thought to need
_surge = 0  # the most bytes that stock operators have been seen to take between two nodes
_hand_over: _Reading | None = None  # as of the last call, if stock operators came next


def make(outside: int, inside: int) -> None:
    """The peak may rise a little, so that steps which are alike give nothing back."""
    global _ceiling
    spare = buffers.spare_bytes()
    need = outside + max(0, inside - spare)
    if not need or (excess := memory.resident() + need - _ceiling) <= 0:
        return
    buffers.release_some(min(excess, max(0, spare - inside)))
    for give_back in (memory.release_freed, buffers.release):
        if memory.resident() + need <= _ceiling:
            return
        give_back()
    _ceiling = max(_ceiling, memory.resident() + outside + inside + _SLACK)


def make_frugally(outside: int, inside: int = 0) -> None:
    """All free pages go if the peak is near. With nothing `inside`, stock operators come next.

    What those take cannot be told from shapes: attention's scores dwarf the arrays around them.
    Each guess that fell short would raise the peak, and so leave more pages for the next time.
    """
    global _surge, _hand_over
    peak = memory.peak()
    if _hand_over and peak > _hand_over.peak:
        _surge = max(_surge, peak - _hand_over.resident)
    need = outside + inside if inside else max(outside, _surge)
    for give_back in (buffers.release, memory.release_freed):
        if 0 < peak < memory.resident() + need:
            give_back()
    _hand_over = None if inside else _Reading(memory.resident(), peak)
