"""A weight's budget, apart from the entries that it holds now, which headroom adds to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from .storage import Slice


class Allowance(NamedTuple):
    """Selection moves entries within a pool, so only a pool's sums of these are meaningful.

    Its weights hold the sum of their budgets plus the sum of their surpluses.
    """

    budget: int
    surplus: int = 0
    is_certain: bool = True
    """False once a load has changed the count. A file does not say whether it holds headroom."""
    first_new_row: int | None = None
    """Where the rows start that `resize` added, while they lack their part of the entries."""


class Holder(Protocol):
    """What this module needs of a `SeededWeight`."""

    pool: str
    allowance: Allowance

    @property
    def is_ready(self) -> bool: ...

    @property
    def slice(self) -> Slice: ...


Weight = TypeVar("Weight", bound=Holder)


def can_vary(weight: Holder) -> bool:
    """Whether headroom may change its count: it is not pinned, nor meant to be tracked in full."""
    w, allowance = weight.slice.matrix, weight.allowance
    is_full = w.positions is None and not allowance.surplus and allowance.budget >= w.size
    return not (w.pinned or is_full)


def pools(weights: Iterable[Weight]) -> list[list[Weight]]:
    """The groups within which budget moves."""
    groups: dict[Weight | None, list[Weight]] = {}
    for weight in weights:
        if weight.is_ready and can_vary(weight):
            groups.setdefault(None if weight.pool == "shared" else weight, []).append(weight)
    return list(groups.values())


def recount(weights: Iterable[Holder]) -> None:
    """After a load, note by how much each pool is off the budget that it had."""
    for pool in pools(weights):
        if not all(weight.allowance.is_certain for weight in pool):
            excess = sum(len(weight.slice) - weight.allowance.budget for weight in pool)
            set_surplus(pool, excess, is_certain=not excess)


def set_surplus(pool: Sequence[Holder], surplus: int, is_certain: bool = True) -> None:
    """Take so many of a pool's entries as headroom, and the others as its budget."""
    left = sum(len(weight.slice) for weight in pool)
    for weight in pool:
        count = len(weight.slice)
        own = surplus * count // max(left, 1)
        surplus, left = surplus - own, left - count
        weight.allowance = Allowance(count - own, own, is_certain, weight.allowance.first_new_row)
