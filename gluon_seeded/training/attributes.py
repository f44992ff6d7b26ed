"""An optimizer's or scheduler's attributes as JSON, and back, without running a file's code."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from mxnet.lr_scheduler import LRScheduler

from ..files.errors import require

Changes = list[tuple[object, dict[str, Any]]]
"""Objects, each with the attributes to give it."""

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


def plain(owner: object, skipped: Collection[str] = ()) -> dict[str, Any]:
    """The attributes that are numbers, strings, None or lists of them."""
    return {name: value for name, value in _own(owner, skipped).items() if _is_plain(value)}


def describe(owner: object, skipped: Collection[str] = ()) -> dict[str, Any] | None:
    """An object's class and attributes: its settings, and how far it has come."""
    if owner is None:
        return None
    saved: dict[str, Any] = {"class": type(owner).__name__, "attributes": plain(owner, skipped)}
    nested = {
        name: _encoded(value, f"{type(owner).__name__}.{name}")
        for name, value in _own(owner, skipped).items()
        if not _is_plain(value)
    }
    return {**saved, "nested": nested} if nested else saved


def changes(role: str, owner: object, saved: Any, skipped: Collection[str] = ()) -> Changes:
    """Check what `describe` gave against an object, and say how to restore it. It comes first."""
    theirs, mine = saved and saved["class"], None if owner is None else type(owner).__name__
    require(theirs == mine, f"its {role} is {theirs}, and this trainer's is {mine}")
    if owner is None:
        return []
    current, values = _own(owner, skipped), dict(saved["attributes"])
    found: Changes = [(owner, values)]
    require(all(map(_is_plain, values.values())), f"its {role}'s attributes are invalid")
    for name, item in saved.get("nested", {}).items():
        values[name] = _decoded(item, current.get(name), f"{role}'s {name}", found)
    for name, value in values.items():
        # A file may set data, and may not replace a method or any other object.
        settable = name in current or not hasattr(owner, name)
        kinds = {
            type(x) in (int, float, bool) or type(x)
            for x in (current.get(name), value)
            if x is not None
        }
        require(settable and len(kinds) < 2, f"its {role}'s {name} is invalid")
    return found


def _own(owner: object, skipped: Collection[str]) -> dict[str, Any]:
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in vars(owner).items()
        if name not in skipped and not name.startswith("__")
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))


def _encoded(value: Any, where: str, depth: int = 0) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if _is_plain(value):
        return value
    if isinstance(value, LRScheduler):
        return {"scheduler": describe(value)}
    if type(value) in _CONTAINERS.values() and depth < 20:
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [_encoded(item, where, depth + 1) for item in items]}
    if not callable(value):
        warnings.warn(
            f"{where} holds a {type(value).__name__}, which a checkpoint cannot: it is not saved.",
            stacklevel=2,
        )
    return {}


def _decoded(item: Any, current: Any, role: str, found: Changes) -> Any:
    """The value to put in the place of `current`. Objects stay, and `found` gets their changes."""
    if _is_plain(item):
        return item
    if not item:
        return current
    ((kind, content),) = item.items()
    if kind == "scheduler":
        require(
            isinstance(current, LRScheduler), f"its {role} holds a scheduler, and this one's none"
        )
        found += changes(role, current, content)
        return current
    if kind == "dict":
        ours = current if isinstance(current, dict) else {}
        pairs = [
            (_decoded(key, None, role, found), value)
            for key, value in (p["tuple"] for p in content)
        ]
        return {key: _decoded(value, ours.get(key), role, found) for key, value in pairs}
    parts = dict(enumerate(current)) if isinstance(current, (list, tuple)) else {}
    return _CONTAINERS[kind](_decoded(x, parts.get(i), role, found) for i, x in enumerate(content))
