"""One flat array for each thing that a trainer keeps per entry: ages, optimizer state, scratch.

Budget then moves between weights without allocating these, and small weights share one update.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from mxnet import nd
from mxnet.optimizer import Optimizer

from .. import kernels
from .._mx import arrays, memory
from .._mx import trainer as private
from ..core import MAX_ARRAY
from ..selection.moves import Move
from ..selection.rule import Nominees
from ..tape import buffers
from ..weight import SeededWeight
from . import optimizers
from .calls import Calls

_MEMORY = 0.999
_REMEMBERED = (1 - _MEMORY ** np.maximum(np.arange(2**14), 1)).astype(np.float32)


class History(NamedTuple):
    """What the trainer knows of one weight's entries, apart from their deltas."""

    positions: np.ndarray | None
    ages: np.ndarray
    state: list[np.ndarray]
    decayed: np.ndarray | None = None
    """The share of each seeded value that weight decay has removed."""
    squares: np.ndarray | None = None
    """A running sum of squared gradients, which a Recipe keeps."""


class Member:
    """A weight's place in the arena, for as long as it has these positions."""

    def __init__(self, weight: SeededWeight, index: int, span: slice) -> None:
        self.weight, self.index, self.span = weight, index, span
        self.positions = weight.slice.matrix.positions
        self.has_newcomers = False


class Arena:
    def __init__(
        self,
        indices: Mapping[SeededWeight, int],
        optimizer: Optimizer,
        histories: Mapping[SeededWeight, History],
    ) -> None:
        """Make room for these weights, with any history that they have."""
        self._optimizer = optimizer
        spans = _spans([len(weight.slice) for weight in indices])
        self.members = {w: Member(w, i, span) for (w, i), span in zip(indices.items(), spans)}
        self._home = arrays.host_context(next(iter(indices)).list_ctx()[0])
        self._scratch = arrays.Shared(nd.empty(spans[-1].stop, self._home))
        self._ages = np.zeros(spans[-1].stop, np.uint16)
        self._records: dict[str, np.ndarray] = {}
        """The optional arrays of a `History`, each made when it is first needed."""
        self._states: list[arrays.Shared] = []
        for member in self.members.values():
            self._start(member)
            if member.weight in histories:
                self._recall(member, histories[member.weight])
        self.tidy()

    def is_current(self) -> bool:
        """Whether every weight still has the entries that it had: loading may change them."""
        return all(
            w.slice.matrix.positions is member.positions
            and len(w.slice) == member.span.stop - member.span.start
            and arrays.host_context(w.slice.contexts[0]) == self._home
            for w, member in self.members.items()
        )

    def tidy(self) -> None:
        """Shrink the process, so that the next phase's temporaries do not add to the last one's."""
        if len(self._ages) > kernels.TILE:
            memory.discard(self._scratch.finished())
            memory.release_freed()
            buffers.release()

    def history(self, member: Member) -> History:
        state = [array.finished()[member.span] for array in self._states]
        records = {name: array[member.span] for name, array in self._records.items()}
        return History(member.positions, self._ages[member.span], state, **records)

    def histories(self) -> dict[SeededWeight, History]:
        return {weight: self.history(member) for weight, member in self.members.items()}

    def learning(self) -> list[SeededWeight]:
        """The weights that are not frozen."""
        return [weight for weight in self.members if weight.slice.learns and weight.lr_mult]

    def note_gradient(self, member: Member, scale: float) -> None:
        squares = self._record("squares")[member.span]
        kernels.accumulate(_gradient(member), scale * math.sqrt(1 - _MEMORY), squares, _MEMORY)

    def mean_square(self, member: Member, pending: int = 0) -> np.ndarray:
        """Of each entry's gradient. `pending` is 1 between `note_gradient` and `commit`."""
        weights = _REMEMBERED[pending:].take(self._ages[member.span], mode="clip")
        return self._record("squares")[member.span] / weights

    def bytes_of(self, weight: SeededWeight) -> int:
        member = self.members[weight]
        _, ages, state, *records = self.history(member)
        held = [ages, *state, *records, self._scratch.unsynchronized()[member.span]]
        return sum(array.nbytes for array in held if array is not None)

    def runs(self, members: Sequence[Member]) -> list[list[Member]]:
        """Group small neighbours that the optimizer would treat alike, to share one call."""
        counts, plain = private.update_counts(self._optimizer), optimizers.is_plain(self._optimizer)
        runs: list[list[Member]] = []
        last: tuple | None = None
        for member in members:
            shown = self._optimizer.param_dict[member.index]
            alone = member.weight.lazy_rows and member
            rates = shown.lr_mult, shown.wd_mult, counts.get(member.index), alone
            alike = plain and last == (member.span.start, rates)
            if not alike or member.span.stop - runs[-1][0].span.start > kernels.TILE // 2:
                runs.append([])
            runs[-1].append(member)
            last = member.span.stop, rates
        return runs

    def optimize(
        self, run: Sequence[Member], boost: Callable[[Member], np.ndarray | None], calls: Calls
    ) -> None:
        """Queue the optimizer's update of base + delta, in the scratch array.

        `boost` gives factors for a member's gradient, if there are any.
        """
        # No wait: the updates queued before this one work on other spans.
        scratch = self._scratch.unsynchronized()
        for member in run:
            kernels.tracked_values(member.weight.slice.read(), scratch[member.span])
        span, index = slice(run[0].span.start, run[-1].span.stop), run[0].index
        with self._sparing_idle_rows(run[0], calls):
            if optimizers.is_stock_adam(self._optimizer):
                numbers = optimizers.adam_numbers(self._optimizer, index)
                means, squares = (state.finished() for state in self._states)
                for member in run:
                    own = member.span
                    kernels.adam(scratch[own], _gradient(member), means[own], squares[own], numbers)
            else:
                grad = self._joined_gradient(run, [boost(member) for member in run])
                calls.add(index, self._scratch.part(span), grad, self._state(span))
        if len(run) > 1:
            calls.flush()  # the others take the count that this update leaves
        counts = private.update_counts(self._optimizer)
        counts.update({member.index: counts[index] for member in run[1:]})

    def _joined_gradient(self, run: Sequence[Member], factors: list[Any]) -> nd.NDArray:
        if len(run) == 1 and factors[0] is None:
            return run[0].weight.slice.grads[0]
        grad, joined = arrays.allocate((run[-1].span.stop - run[0].span.start,), self._home)
        parts = [_gradient(m) if f is None else f * _gradient(m) for m, f in zip(run, factors)]
        np.concatenate(parts, out=joined)
        return grad

    @contextlib.contextmanager
    def _sparing_idle_rows(self, member: Member, calls: Calls) -> Iterator[None]:
        """Undo an update in the rows that have no gradient, where a stock one would be lazy."""
        if not (member.weight.lazy_rows and optimizers.is_lazy(self._optimizer)):
            yield
            return
        stored, held = member.weight.slice, [self._scratch, *self._states]
        w, moved = stored.matrix, np.flatnonzero(_gradient(member))
        rows = np.unique((moved if w.positions is None else w.positions[moved]) // w.cols)
        live = w.entries_in_rows(rows.astype(np.int64))[0]
        before = [array.finished()[member.span].copy() for array in held]
        yield
        calls.flush()
        for array, values in zip(held, before):
            values[live] = array.finished()[member.span][live]
            array.finished()[member.span] = values

    def commit(
        self, members: Sequence[Member], delta_decay: float, gain: Callable[[Member], float]
    ) -> None:
        """Turn what `optimize` did to these members, times their `gain`, into new deltas."""
        optimizer, scratch = self._optimizer, self._scratch.finished()
        states = [array.finished() for array in self._states]
        for member in members:
            stored, span = member.weight.slice, member.span
            state, ages = [array[span] for array in states], self._ages[span]
            lr, wd = private.rates(optimizer, member.index)
            # Only an entry that arrived late is younger than its array.
            late = stored.movable or member.has_newcomers
            updates = private.update_counts(optimizer).get(member.index, 1) if late else 1
            step = optimizers.Step(
                stored, scratch[span], ages, state, lr, wd, updates, gain(member)
            )
            lr *= step.gain
            keep = max(0.0, 1 - lr * delta_decay * member.weight.wd_mult)
            optimizers.commit(optimizer, step, keep)
            if wd and stored.movable:
                decayed = self._record("decayed")[span]
                decayed *= keep
                decayed += (1 - decayed) * optimizers.decay_rate(optimizer, lr, wd, state)

    def move(
        self, moves: Mapping[SeededWeight, Move], watched: Mapping[SeededWeight, Nominees | None]
    ) -> None:
        """Give weights new positions, and have everything that is kept per entry follow them."""
        members = list(self.members.values())
        spans = _spans(
            [len(moves[w].positions) if w in moves else len(w.slice) for w in self.members]
        )
        # Optimizers may start a state from the weight's value, as DCASGD does.
        firsts = {w: self._newcomers_state(w, move) for w, move in moves.items()}
        scratch = self._scratch.finished()

        def rearrange(array: np.ndarray, fresh: Mapping[SeededWeight, Any]) -> None:
            # The scratch array serves, unless a state has a wider type than it.
            fits = array.itemsize <= scratch.itemsize
            new = scratch.view(array.dtype)[: len(array)] if fits else np.empty_like(array)
            for member, span in zip(members, spans):
                if member.weight in moves:
                    old = array[member.span]
                    moves[member.weight].apply(old, fresh.get(member.weight, 0), new[span])
                else:
                    new[span] = array[member.span]
            array[:] = new

        for number, state in enumerate(self._states):
            fresh = {w: first[number] for w, first in firsts.items() if first}
            rearrange(state.finished(), fresh)
        for array in (self._ages, *self._records.values()):
            rearrange(array, {})
        firsts.clear()
        self.tidy()
        for member, span in zip(members, spans):
            if member.weight in moves:
                member.weight.slice.move(moves[member.weight])
            member.span, member.positions = span, member.weight.slice.matrix.positions
            if nominees := watched.get(member.weight):
                self._warm(member, moves[member.weight], nominees)

    def _warm(self, member: Member, move: Move, nominees: Nominees) -> None:
        """Give newcomers that were watched the history that they would have had by now."""
        entries, steps = np.flatnonzero(~move.is_old), nominees.steps
        theirs = np.searchsorted(nominees.positions, move.positions[entries])
        found = theirs < len(nominees.positions)
        found[found] = nominees.positions[theirs[found]] == move.positions[entries[found]]
        entries, theirs, history = entries[found], theirs[found], self.history(member)
        mean, square = (part[theirs] / max(steps, 1) for part in (nominees.sums, nominees.squares))
        lr = private.rates(self._optimizer, member.index)[0]
        if state := optimizers.warm_state(self._optimizer, mean, square, steps, lr):
            for array, values in zip(history.state, state):
                array[entries] = values
            history.ages[entries] = min(steps, 2**16 - 1)
            if history.squares is not None:
                history.squares[entries] = square * (1 - _MEMORY**steps)

    def _state(self, span: slice) -> Any:
        return optimizers.rebuilt(self._state_form, (array.part(span) for array in self._states))

    def _record(self, name: str) -> np.ndarray:
        if name not in self._records:
            self._records[name] = np.zeros(len(self._ages), np.float32)
        return self._records[name]

    def _newcomers_state(self, weight: SeededWeight, move: Move) -> list[np.ndarray]:
        if not self._states or optimizers.starts_at_zero(self._optimizer) or move.is_old.all():
            return []
        positions = move.positions[~move.is_old]
        delta = np.zeros(len(positions), np.float32) + move.delta
        values = nd.empty(len(positions), self._home)
        newcomers = weight.slice.matrix._replace(positions=positions, delta=delta)
        kernels.tracked_values(newcomers, arrays.view(values))
        state = optimizers.first_state(self._optimizer, self.members[weight].index, values)
        return [arrays.writable(leaf) for leaf in optimizers.leaves(state)]

    def _start(self, member: Member) -> None:
        w, span = member.weight.slice.read(), member.span
        kernels.tracked_values(w, self._scratch.finished()[span])
        state = optimizers.first_state(self._optimizer, member.index, self._scratch.part(span))
        first = optimizers.leaves(state)
        if not span.start:
            self._state_form = optimizers.rebuilt(state, itertools.count())
            self._states = [
                arrays.Shared(nd.empty(len(self._ages), self._home, leaf.dtype)) for leaf in first
            ]
        if len(first) != len(self._states):
            name = type(self._optimizer).__name__
            raise ValueError(f"{name} cannot run on slices: its state differs between weights")
        for array, leaf in zip(self._states, first):
            array.finished()[span] = arrays.writable(leaf)

    def _recall(self, member: Member, history: History) -> None:
        """Take over the history of those positions that are still tracked."""
        old: Any = slice(None)
        new: Any = slice(None)
        if history.positions is not member.positions or len(history.ages) != len(
            member.weight.slice
        ):
            before = (
                np.arange(len(history.ages)) if history.positions is None else history.positions
            )
            _, old, new = np.intersect1d(before, member.weight.indices, True, return_indices=True)
        pairs = [
            (self._ages, history.ages),
            *zip((state.finished() for state in self._states), history.state),
        ]
        records = {"decayed": history.decayed, "squares": history.squares}
        pairs += [(self._record(name), held) for name, held in records.items() if held is not None]
        for array, values in pairs:
            array[member.span][new] = values[old]
        member.has_newcomers = bool(np.ptp(self._ages[member.span]))


def _gradient(member: Member) -> np.ndarray:
    return member.weight.slice.gradient()


def _spans(counts: list[int]) -> list[slice]:
    edges = [0, *itertools.accumulate(counts)]
    if edges[-1] > MAX_ARRAY:
        raise ValueError(f"{edges[-1]} tracked values are past a trainer's limit of 2^31 - 1")
    return [slice(*pair) for pair in zip(edges, edges[1:])]
