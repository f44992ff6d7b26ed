"""The private classes that pickles of release 0.1.0 name, each of which upgrades what it held."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from .codec import record
from .core import Matrix, Seeded
from .trainer.arena import History
from .trainer.slots import BareArray, SeededSlot, Slot
from .trainer.state import State
from .weight import SeededWeight


def _slice(matrix: Matrix, contexts: list, _grad_req: str) -> tuple[bytes, list]:
    return record.encode(matrix), contexts


class _Tensor(tuple):
    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Record(tuple):
    def __new__(cls, shape: tuple[int, ...], tensor: tuple, pinned: bool) -> Any:
        seed, kind, scale, _, _, positions, delta = tensor
        return Matrix(Seeded(kind, seed, scale), shape, positions, delta, pinned)


class _Weight(SeededWeight):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = SeededWeight
        state.update(seed=state.pop("_seed"), settings=state["settings"].plain())
        state.update(record=state["_slice"], _slice=None, _grad=None)
        del state["watchers"]
        self.__setstate__(state)


class _Entry:
    param: Any
    index: int

    @staticmethod
    def upgrade(old: dict[str, Any]) -> dict[str, Any]:
        """A Trainer's attributes."""
        slots = [
            (SeededSlot if isinstance(entry.param, SeededWeight) else Slot)(
                entry.param, entry.index
            )
            for entry in old.pop("_entries")
        ]
        settings = (old.pop(name) for name in ("selection", "_clip_global_norm", "_delta_decay"))
        state = State(slots, old["_optimizer"], *settings, steps=old.pop("_steps"))  # type: ignore[misc]
        state.ordinary = {entry.index: held for entry, held in old.pop("_dense_states").items()}
        if arena := old.pop("_arena"):
            arrays, decayed = [array.asnumpy() for array in arena._states], arena._decayed
            state.build_arena(
                {
                    weight: History(
                        member.positions,
                        arena._ages[member.span],
                        [array[member.span] for array in arrays],
                        None if decayed is None else decayed[member.span],
                    )
                    for weight, member in arena.members.items()
                }
            )
        state.attach()
        del old["_seeded"], old["_selecting"]
        return {**old, "_state": state, "_rows": {}, "_params": [slot.param for slot in slots]}


_NAMES: dict[str, dict[str, Any]] = {
    "weight.handle": {"SeededWeight": _Weight},
    "weight.slice": {"Slice": _slice},
    "kernels.tensor": {"Tensor": _Tensor},
    "codec.record": {"Record": _Record},
    "conversion.to_dense": {"_already_complete": tuple},
    "trainer.entries": {"Entry": _Entry, "SeededEntry": _Entry, "BareArray": BareArray},
}
for _name, _classes in _NAMES.items():
    _path = f"{__package__}.{_name}"
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_classes)
