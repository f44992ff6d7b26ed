"""The part of a saved trainer that concerns its seeded weights, checked and ready to put back."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mxnet import gluon

from ..core import Matrix
from ..core.columns import Column
from ..files.container import Arrays
from ..files.errors import require
from ..weight import SeededWeight, allowance
from ..weight.allowance import Allowance
from ..weight.softening import share_left
from . import candidates
from . import recipe as formulas
from .entries import History
from .slots import SeededSlot, Slot
from .state import State

Item = dict[str, Any]
"""A parameter's object in a file's header."""


def describe(state: State, slot: SeededSlot, stored: Arrays) -> Item:
    """A seeded weight's own keys. Its arrays are added to `stored`."""
    weight, item = slot.param, Item()
    if weight in state.tables:
        history = state.tables[weight].history()
        item["positions"] = _fingerprint(history.positions)
        item["ages"] = stored.add(history.ages)
        item["state"] = [stored.add(leaf.values) for leaf in history.state]
        item["decayed"] = None if history.decayed is None else stored.add(history.decayed.values)
        if history.squares is not None:
            item["squares"] = stored.add(history.squares.values)
        if slot.index in state.candidates:
            item.update(state.candidates[slot.index].describe(stored.add))
    if weight.is_ready and (state.adaptation or weight.allowance.first_new_row is not None):
        item["allowance"], item["full_scale"] = weight.allowance._asdict(), weight.full_scale
        if weight.allowance.surplus > 0 and weight.allowance.is_certain:
            item["loan"] = [weight.allowance.surplus] * 2
    return item


@dataclass
class Progress:
    steps: int
    peak_rate: float
    histories: dict[SeededWeight, History] = field(default_factory=dict)
    gathered: dict[int, candidates.Candidates] = field(default_factory=dict)
    notes: dict[SeededWeight, tuple[Allowance, float | None]] = field(default_factory=dict)
    """Each weight's `allowance` and `full_scale`."""
    loans: dict[SeededWeight, int] | None = None
    """For a Recipe that was saved without those notes: the headroom that each weight held."""

    @classmethod
    def read(
        cls,
        saved: dict[str, Any],
        slots: Sequence[Slot],
        stored: Arrays,
        incoming: Mapping[gluon.Parameter, object],
        with_candidates: bool = True,
    ) -> Progress:
        """`incoming` holds the values that the same file is about to give the Parameters."""
        progress = cls(saved["steps"], float(saved.get("recipe", {}).get("peak_rate", 0)))
        loans = {}
        for slot, item in zip(slots, saved["entries"]):
            if not isinstance(slot, SeededSlot):
                continue
            weight, values = slot.param, incoming.get(slot.param)
            if "state" in item:
                is_given = isinstance(values, Matrix)
                require(is_given or slot.is_ready, f"load {slot.name}'s values first")
                w = values if isinstance(values, Matrix) else weight.slice.matrix
                progress.histories[weight] = _history(slot.name, item, stored, w)
                if with_candidates and (held := candidates.restored(w, item, stored.get)):
                    progress.gathered[slot.index] = held
            if "allowance" in item:
                progress.notes[weight] = _notes(slot, item)
            if "loan" in item:
                lent, left = item["loan"]
                is_sound = type(lent) is type(left) is int and 0 <= left <= lent
                require(is_sound, "its headroom is invalid")
                loans[weight] = left
        if "recipe" in saved and not progress.notes:
            progress.loans = loans
        return progress

    def give_to(self, state: State) -> None:
        """The weights must have their values by now."""
        state.steps, state.candidates = self.steps, self.gathered
        if state.adaptation:
            state.adaptation.peak_rate = self.peak_rate
        for weight, (own, full_scale) in self.notes.items():
            if weight.is_ready:
                weight.allowance, weight.full_scale = own, full_scale
        if self.loans is not None:
            _infer_notes(state, self.loans)
        state.tables.clear()
        state.attach()
        state.add_tables(self.histories)


def _infer_notes(state: State, loans: Mapping[SeededWeight, int]) -> None:
    weights = [slot.param for slot in state.seeded if slot.is_ready]
    for pool in allowance.pools(weights):
        surplus, held = sum(loans.get(w, 0) for w in pool), sum(len(w.slice) for w in pool)
        # If it was split between the weights as the net's own is, the run goes on exactly.
        firsts = [w.settings.first_count(w.shape) for w in pool]
        if sum(firsts) + surplus == held:
            for weight, first in zip(pool, firsts):
                weight.allowance = Allowance(first, loans.get(weight, 0))
        else:
            allowance.set_surplus(pool, surplus)
    share = formulas.base_gain(state.adaptation.recipe, state.steps) if state.adaptation else 0
    for weight in weights if share else []:
        w = weight.slice.matrix
        if w.base.scale is not None and share_left(w, weight.full_scale) is None:
            weight.full_scale = w.base.scale / share


def _notes(slot: Slot, item: Item) -> tuple[Allowance, float | None]:
    own, scale = Allowance(**item["allowance"]), item["full_scale"]
    row = own.first_new_row
    require(
        type(own.budget) is type(own.surplus) is int
        and 0 <= own.budget < 2**48
        and abs(own.surplus) < 2**48
        and type(own.is_certain) is bool
        and (row is None or (type(row) is int and row > 0)),
        f"the budget of {slot.name} is invalid",
    )
    is_sound = scale is None or (type(scale) is float and math.isfinite(scale))
    require(is_sound, f"the scale of {slot.name} is invalid")
    return own, scale


def _fingerprint(positions: np.ndarray | None) -> int | None:
    return None if positions is None else zlib.crc32(positions.data)


def _history(name: str, item: Item, stored: Arrays, w: Matrix) -> History:
    state = [Column.of(stored.get(number)) for number in item["state"]]
    if not item["seeded"]:  # it was an ordinary Parameter then
        require(w.positions is None, f"load {name}'s values first")
        ages = np.full(w.size, min(item["updates"] or 0, 2**16 - 1), np.uint16)
        return History(None, ages, [Column.of(leaf.values.reshape(-1)) for leaf in state])
    ages = stored.get(item["ages"])
    require(
        item["positions"] == _fingerprint(w.positions) and ages.shape == w.delta.shape,
        f"it was saved when {name} tracked other positions; load the parameters that were "
        "saved with it first",
    )
    require(ages.dtype == np.uint16, f"the ages of {name} are invalid")
    records = {}
    for key in (key for key in ("decayed", "squares") if item.get(key) is not None):
        values = stored.get(item[key])
        is_sound = values.shape == ages.shape and values.dtype in (np.float32, np.uint16)
        require(is_sound, f"the '{key}' of {name} are invalid")
        records[key] = Column.of(values)
    return History(w.positions, ages, state, **records)
