"""What backward keeps of a weight's gradient for selection: all of it, or some positions."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..kernels import TILE
from .columns import Column, Format, Gaps, rounding_key
from .matrix import Matrix
from .sources import GradientSpill, Source

_PROBES = 64
_PART = TILE // 2
_PER_COLUMN = 32  # positions in a part, for each column of the weight, that repay copying an input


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
        self._askers: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()  # the uses of one weight may run back on several threads
        self._held: dict[int, _Sum] = {}

    def request(self, asker: object, lookups_only: bool = False) -> None:
        """Stay open until `asker` withdraws or is collected, perhaps only to a table's lookups."""
        self._askers[asker] = lookups_only

    def withdraw(self, asker: object) -> None:
        self._askers.pop(asker, None)

    @property
    def keeps_all(self) -> bool:
        return not all(self._askers.values())

    def add(
        self, w: Matrix, source: Source, replica: int, sweep: int, use: int, overwrite: bool
    ) -> None:
        """Note what backward pass number `sweep` gave one context's gradient, through one use.

        With `overwrite`, a pass replaces the earlier ones, as it does in the gradient array.
        """
        if not (self._held or self._askers):
            return
        with self._lock:
            total = self._held.get(replica)
            if total is None or (overwrite and total.sweep != sweep):
                total = self._held[replica] = _Sum()
            total.sweep = sweep
            if self.keeps_all or (self._askers and source.rows is not None):
                total.terms[sweep, use, len(total.terms)] = source.kept(w, total.spill)

    def sources(self) -> list[Source]:
        """Over all contexts, in an order that does not depend on the threads' timing."""
        sums = [self._held[replica] for replica in sorted(self._held)]
        return [total.terms[key] for total in sums for key in sorted(total.terms)]

    def clear(self, replica: int | None = None) -> None:
        """Forget one context's sources, or all."""
        if self._held:
            self._held = {r: total for r, total in self._held.items() if replica not in (None, r)}


class _Sum:
    def __init__(self) -> None:
        self.sweep = 0
        self.terms: dict[tuple[int, int, int], Source] = {}
        self.spill = GradientSpill()


class _Term(NamedTuple):
    """What one use of the weight adds."""

    gradient: Source | Column
    probes: np.ndarray


class Watch:
    """One step's gradient at the untracked positions that selection watches.

    Like a `Capture`, it follows `grad_req`, and is cleared at each step. A use leaves whichever is
    smaller: its gradient's two factors, or its samples in `format`.
    """

    def __init__(self, positions: Gaps, format: Format) -> None:
        self.positions, self._format = positions, format
        self._lock = threading.Lock()  # the uses of one weight may run back on several threads
        self._terms: dict[int, dict[tuple[int, int, int], _Term]] = {}
        """By context, and then by backward pass, use and arrival."""

    def add(
        self,
        w: Matrix,
        source: Source,
        gradient: np.ndarray,
        replica: int,
        sweep: int,
        use: int,
        overwrite: bool,
    ) -> Source:
        """`Capture.add`. It also samples the tracked `gradient`, since the two share work.

        Returns the source, or the copy that it made of it.
        """
        with self._lock:
            terms = self._terms.setdefault(replica, {})
            if terms and max(terms)[0] != sweep:
                self._end_pass(w, terms, overwrite)
        kept = source.kept_if_small(self.positions.size)
        if kept is not None:
            source.sample(w, gradient)
        term = _Term(kept or self._sample(w, source, gradient), probes(gradient).copy())
        with self._lock:
            terms[sweep, use, len(terms)] = term
        return kept or source

    def take(self, w: Matrix) -> tuple[np.ndarray, Iterator[tuple[slice, np.ndarray]]]:
        """End a step, and give up what its uses and contexts add up to.

        That is the `probes` of the tracked gradient as backward left it, before any clipping, and
        a stream of the gradient at the watched positions.
        """
        held, self._terms = self._terms, {}
        # The order must not depend on the threads' timing.
        terms = [held[replica][key] for replica in sorted(held) for key in sorted(held[replica])]
        marks = [term.probes for term in terms] or [np.zeros_like(probes(w.delta))]
        return sum(marks[1:], marks[0]), self._sums(w, terms)

    def clear(self, replica: int | None = None) -> None:
        """Forget one context's gradient, or all."""
        if self._terms:
            self._terms = {r: own for r, own in self._terms.items() if replica not in (None, r)}

    def _sample(self, w: Matrix, source: Source, gradient: np.ndarray) -> Column:
        # From malloc, whose pages the next step can use again.
        samples, first = Column(self._format, np.empty(self.positions.size, self._format.dtype)), 0
        if w.positions is None:
            source.sample(w, gradient)
        for span, positions in self.positions.parts(
            w.position_dtype, max(_PART, _PER_COLUMN * w.cols)
        ):
            values = np.zeros(len(positions), np.float32)
            targets = [(w.untouched(positions), values)]
            if w.positions is not None:
                is_last = span.stop == self.positions.size
                own = slice(
                    first, None if is_last else int(w.positions.searchsorted(positions[-1]))
                )
                part = w._replace(positions=w.positions[own], delta=w.delta[own])
                targets, first = [(part, gradient[own]), *targets], own.stop
            source.sample_each(targets)
            samples.write(span, values, rounding_key(span.start))
        return samples

    def _sums(self, w: Matrix, terms: Sequence[_Term]) -> Iterator[tuple[slice, np.ndarray]]:
        if len(terms) == 1 and isinstance(samples := terms[0].gradient, Column):
            for span in self.positions.spans(_PART):
                yield span, samples.read(span)
            return
        for span, positions in self.positions.parts(w.position_dtype, _PART):
            total = np.zeros(len(positions), np.float32)
            for gradient, _ in terms:
                if isinstance(gradient, Column):
                    total += gradient.read(span)
                else:
                    gradient.sample(w.untouched(positions), total)
            yield span, total

    def _end_pass(self, w: Matrix, terms: dict[tuple[int, int, int], _Term], drop: bool) -> None:
        """Drop the earlier passes' terms, or merge them, so that accumulating takes no memory."""
        keys = sorted(terms)
        earlier = [terms.pop(key) for key in keys]
        if drop:
            return
        if len(earlier) == 1:
            terms[keys[0]] = earlier[0]
            return
        total = Column.zeros(self._format, self.positions.size)
        marks = np.sum([term.probes for term in earlier], 0)
        for span, values in self._sums(w, earlier):
            total.write(span, values, rounding_key(span.start, marks.tobytes().hex()))
        terms[keys[-1]] = _Term(total, marks)


def probes(gradient: np.ndarray) -> np.ndarray:
    """A few values from all over a slice's gradient."""
    return gradient[:: len(gradient) // _PROBES + 1]
