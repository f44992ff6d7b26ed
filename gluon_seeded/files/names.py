"""What a checkpoint says of each Parameter's place in its base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .errors import require


class Names(NamedTuple):
    keys: tuple[str, ...]
    """Its names in the base: several for a tied weight, and none for a constant that is absent."""
    is_transposed: bool = False

    @classmethod
    def parse(cls, note: Sequence[Any]) -> Names:
        """From a header, or from a Parameter's `base_name`."""
        keys = (*note[:1], *note[2:])
        require(all(isinstance(key, str) for key in keys), "its base's names are malformed")
        return cls(keys, bool(note and note[1]))

    def plain(self) -> tuple[Any, ...]:
        """Of built-in types, so that a dense copy pickles without this package."""
        return (self.keys[0], self.is_transposed, *self.keys[1:]) if self.keys else ()


def read(header: Mapping[str, Any]) -> dict[str, Names]:
    base = header.get("base", {})
    found = {name: Names.parse(note) for name, note in base.get("names", {}).items()}
    return {**found, **dict.fromkeys(base.get("lacks", []), Names(()))}


def describe(names: Mapping[str, Names]) -> dict[str, Any]:
    fields: dict[str, Any] = {"names": {name: n.plain() for name, n in names.items() if n.keys}}
    lacks = [name for name in names if not names[name].keys]
    return {**fields, "lacks": lacks} if lacks else fields
