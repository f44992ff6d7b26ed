"""Selection's demand for a weight's whole gradient."""

from __future__ import annotations

import threading
import weakref

from .sources import Shelf, Source


class Capture:
    """The sources whose sum is a weight's gradient, kept while a step that selects is next.

    | State   | `add`             | Left by                                              |
    | ------- | ----------------- | ---------------------------------------------------- |
    | Idle    | Keeps nothing     | `request`, to open                                   |
    | Open    | Keeps the source  | `add`, to holding; the last `withdraw`, to idle      |
    | Holding | Keeps the source  | `clear`, at a step, `zero_grad` or a load, to open   |

    Reading a capture never changes it.
    """

    def __init__(self) -> None:
        self._askers: weakref.WeakSet = weakref.WeakSet()
        self._lock = threading.Lock()  # the uses of one weight may run back on several threads
        self._held: dict[int, _Sum] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._askers)

    def request(self, asker: object) -> None:
        """Stay open until `asker` withdraws, or is collected."""
        self._askers.add(asker)

    def withdraw(self, asker: object) -> None:
        self._askers.discard(asker)

    def add(self, source: Source, replica: int, sweep: int, use: int, overwrite: bool) -> None:
        """Note what backward pass number `sweep` gave one context's gradient, through one use.

        With `overwrite`, a pass replaces the earlier ones, as it does in the gradient array.
        """
        with self._lock:
            total = self._held.get(replica)
            if total is None or (overwrite and total.sweep != sweep):
                total = self._held[replica] = _Sum()
            total.sweep = sweep
            if self.is_open:
                total.terms[sweep, use, len(total.terms)] = source.kept(total.shelf)

    def sources(self) -> list[Source]:
        """Over all contexts, in an order that does not depend on the threads' timing."""
        sums = [self._held[replica] for replica in sorted(self._held)]
        return [total.terms[key] for total in sums for key in sorted(total.terms)]

    def clear(self, replica: int | None = None) -> None:
        """Forget one context's sources, or all."""
        self._held = {r: total for r, total in self._held.items() if replica not in (None, r)}


class _Sum:
    def __init__(self) -> None:
        self.sweep = 0
        self.terms: dict[tuple[int, int, int], Source] = {}
        self.shelf = Shelf()
