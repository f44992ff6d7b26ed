from __future__ import annotations

from collections.abc import Sequence


class CheckpointError(ValueError):
    """A file that cannot be loaded. The message names the file or weight, and the cause."""

    __module__ = "gluon_seeded"  # pickles name it there


def require(condition: object, cause: str) -> None:
    if not condition:
        raise CheckpointError(cause)


def require_version(what: str, found: int, known: int) -> None:
    require(
        1 <= found <= known,
        f"it uses {what} version {found}, and this release reads up to version {known}; "
        "if it is from a newer release, upgrade gluon_seeded",
    )


def a_few(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:count]) + f" and {len(names) - count} more" * (len(names) > count)
