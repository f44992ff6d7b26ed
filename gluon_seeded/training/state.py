"""All that a trainer is, as one value. The Trainer only checks arguments and takes steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from ..selection import Selection
from ..weight import SeededWeight
from .adapting import Adaptation
from .arena import Arena, History
from .candidates import Candidates, Watch
from .slots import SeededSlot, Slot


@dataclass(eq=False)
class State:
    slots: list[Slot]
    optimizer: Optimizer
    rule: Selection
    clip_global_norm: float | None = None
    delta_decay: float = 0.0
    steps: int = 0
    adaptation: Adaptation | None = None
    selects_next: bool = False
    arena: Arena | None = None
    """What is kept for each entry of the seeded weights."""
    ordinary: dict[int, Any] = field(default_factory=dict)
    """The optimizer's state for each other slot, by index."""
    candidates: dict[int, Candidates] = field(default_factory=dict)
    """What the next selection will know of each weight's untracked positions, by index."""
    statistics: list[Parameter] = field(default_factory=list)
    """The running statistics that a refused step must put back."""

    @property
    def seeded(self) -> list[SeededSlot]:
        return [slot for slot in self.slots if isinstance(slot, SeededSlot)]

    def attach(self) -> None:
        """Show the optimizer its Parameters, and tell the weights about the next step."""
        self.optimizer.param_dict = {slot.index: slot.param for slot in self.slots}
        self.announce()

    def announce(self) -> None:
        """Have backward keep whole gradients if the next step selects, and else what is watched."""
        self.selects_next = self.rule.is_due(self.steps + 1)
        for slot in self.seeded:
            weight, held = slot.param, self.candidates.get(slot.index)
            if self.selects_next or (self.rule.sums_lookups and weight.pool == "rows"):
                weight.capture.request(self, lookups_only=not self.selects_next)
            else:
                weight.capture.withdraw(self)
            if weight.is_ready:
                weight.slice.watch(held.positions if isinstance(held, Watch) else None)

    def histories(self) -> dict[SeededWeight, History]:
        return {} if self.arena is None else self.arena.histories()

    def build_arena(self, histories: Mapping[SeededWeight, History]) -> None:
        # A weight that is frozen for a while stays, to keep its optimizer state.
        indices = {
            slot.param: slot.index
            for slot in self.seeded
            if slot.is_ready and len(slot.param.slice) and (slot.learns or slot.param in histories)
        }
        self.arena = Arena(indices, self.optimizer, histories) if indices else None

    def ordinary_state(self, slot: Slot) -> Any:
        if slot.index not in self.ordinary:
            first = self.optimizer.create_state_multi_precision(slot.index, slot.data()[0])
            self.ordinary[slot.index] = first
        return self.ordinary[slot.index]
