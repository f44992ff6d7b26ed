"""The two halves of a step: summing the gradients, and applying them."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from mxnet import autograd, nd

from .. import kernels
from .._mx import statistics
from .._mx import trainer as private
from ..files.errors import a_few
from . import new_rows, optimizers
from .calls import Calls
from .entries import learning
from .reselect import Reselection
from .slice_updates import SliceUpdates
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
    optimizer, tables = state.optimizer, state.tables
    if spoiled := [slot.name for slot in due if not slot.has_finite_gradient()]:
        statistics.undo(state.statistics)
        raise FloatingPointError(
            f"A NaN or infinite gradient reached {a_few(spoiled, 5)}. Nothing was updated."
        )
    statistics.keep(state.statistics)
    members = [tables[slot.param] for slot in due if isinstance(slot, SeededSlot)]
    step, adaptation = state.steps + 1, state.adaptation
    rates = adaptation.rates(optimizer, step) if adaptation else contextlib.nullcontext()
    with autograd.pause(), rates:
        scale = _clip(due, state.clip_global_norm) * optimizer.rescale_grad
        calls = Calls(optimizer)
        slices = SliceUpdates(optimizer, calls, step, state.delta_decay, adaptation)
        private.start_step(optimizer, [slot.index for slot in due])
        # In the order of gluon.Trainer, which matters to optimizers that draw or anneal.
        for slot in sorted(due, key=lambda slot: slot.index):
            if isinstance(slot, SeededSlot):
                slices.add(tables[slot.param])
            else:
                _update(state, slot, calls)
        slices.finish()
        for values, *others in (slot.data() for slot in due if not isinstance(slot, SeededSlot)):
            for array in others:
                values.copyto(array)
        state.steps = step
        try:
            selection = Reselection(state.rule, state.candidates, optimizer, cluster, scale, step)
            selection.gather(members, state.selects_next)
            if state.selects_next:
                selection.run(members)
        finally:
            if adaptation and tables:
                adaptation.after_step(step, tables, [slot.param for slot in state.seeded])
            new_rows.give_entries(state.rule, step, learning(tables))
            for slot in due:
                slot.mark_stale()
            state.announce()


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
