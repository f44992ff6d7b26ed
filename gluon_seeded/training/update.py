"""The two halves of a step: summing the gradients, and applying them."""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import Any, Callable

import numpy as np

from mxnet import autograd, nd

from .. import kernels
from .._mx import statistics
from .._mx import trainer as private
from . import new_rows, optimizers
from .arena import Arena, Member
from .calls import Calls
from .reselect import Reselection
from .slots import SeededSlot, Slot
from .state import State
from .workers import Cluster


def sum_gradients(due: list[Slot], cluster: Cluster | None) -> None:
    """Replace each gradient by its sum over contexts and workers. A stale one counts as zero."""
    if cluster is None and all(len(slot.contexts()) == 1 for slot in due):
        return
    for slot in due:
        total, *others = slot.grads()
        for replica, fresh in enumerate(slot.freshness()):
            if not fresh:
                slot.clear_gradient(replica)
        for grad in others:
            if total.stype == "default":
                nd.elemwise_add(total, grad.as_in_context(total.ctx), out=total)
            else:
                nd.elemwise_add(total, grad.as_in_context(total.ctx)).copyto(total)
    if cluster is not None:
        cluster.all_reduce([slot.grads()[0] for slot in due])
    for total, *others in (slot.grads() for slot in due):
        for grad in others:
            total.copyto(grad)


def apply_gradients(state: State, due: list[Slot], cluster: Cluster | None) -> None:
    """Update, and select if that is due. Whatever can refuse the gradients comes first."""
    optimizer, arena = state.optimizer, state.arena
    seeded = [slot for slot in due if isinstance(slot, SeededSlot)]
    if spoiled := [slot.name for slot in due if not slot.has_finite_gradient()]:
        statistics.undo(state.statistics)
        raise FloatingPointError(
            f"A NaN or infinite gradient reached {', '.join(spoiled)}. Nothing was updated."
        )
    statistics.keep(state.statistics)
    members = [] if arena is None else [arena.members[slot.param] for slot in seeded]
    step, adaptation = state.steps + 1, state.adaptation
    rates = adaptation.rates(optimizer, step) if adaptation else contextlib.nullcontext()
    with autograd.pause(), rates:
        scale = _clip(due, state.clip_global_norm) * optimizer.rescale_grad
        ordinary, calls = [s for s in due if not isinstance(s, SeededSlot)], Calls(optimizer)
        updates = {slot.index: partial(_update, state, slot) for slot in ordinary}
        if arena is not None:
            boost = _boosts(state, arena, members)
            updates.update(
                {r[0].index: partial(arena.optimize, r, boost) for r in arena.runs(members)}
            )
        private.start_step(optimizer, [slot.index for slot in due])
        # In the order of gluon.Trainer, which matters to optimizers that draw or anneal.
        for index in sorted(updates):
            updates[index](calls)
        calls.flush()
        for values, *others in (slot.data() for slot in ordinary):
            for array in others:
                values.copyto(array)
        state.steps = step
        try:
            if arena is not None:
                gain = partial(adaptation.gain, optimizer, step) if adaptation else lambda _: 1.0
                arena.commit(members, state.delta_decay, gain)
                selection = Reselection(
                    state.rule, arena, state.candidates, optimizer, cluster, scale
                )
                selection.gather(members, state.selects_next)
                if state.selects_next:
                    selection.run(step, members)
        finally:
            if adaptation and arena is not None:
                adaptation.after_step(step, arena, [slot.param for slot in state.seeded])
            if arena is not None:
                new_rows.give_entries(state.rule, step, arena.learning())
            for slot in due:
                slot.mark_stale()
            state.announce()


def _boosts(state: State, arena: Arena, members: list[Member]) -> Callable[[Member], Any]:
    if state.adaptation is None:
        return lambda _: None
    for member in members:
        if member.positions is not None or member.weight.allowance.surplus:
            arena.note_gradient(member, state.optimizer.rescale_grad)
    return partial(state.adaptation.gradient_boost, state.optimizer, state.steps + 1, arena)


def _update(state: State, slot: Slot, calls: Calls) -> None:
    values = slot.data()[0]
    optimizer, grad, history = state.optimizer, slot.grads()[0], state.ordinary_state(slot)
    if optimizers.is_stock_adam(optimizer) and (shared := slot.share(values, grad, *history)):
        own, slope, mean, square = (vector.finished() for vector in shared)
        kernels.adam(own, slope, mean, square, optimizers.adam_numbers(optimizer, slot.index))
    else:
        calls.add(slot.index, values, grad, history)


def _clip(due: list[Slot], limit: float | None) -> float:
    """Scale the gradients down to a joint norm of `limit`, and return the factor."""
    if limit is None:
        return 1.0
    flats = (slot.gradient_values().reshape(-1) for slot in due)
    squares = [np.einsum("i,i", flat, flat, dtype=np.float64) for flat in flats]
    factor = min(1.0, limit / (math.sqrt(sum(squares)) + 1e-8))
    if factor < 1:
        for slot in due:
            slot.scale_gradient(factor)
    return factor
