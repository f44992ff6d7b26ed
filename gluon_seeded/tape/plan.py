"""The steps of a pass, which wait until something needs their values.

A step's inputs from outside are read when it is added. Closing the plan runs the steps, gives their
values to the deferred arrays that are still referenced, and records them in autograd's graph.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon, nd

from .._mx import arrays, deferred, dispatch, topology
from .._mx.dispatch import now
from ..core.interrupts import uninterrupted
from ..weight.use import Use
from . import accounts, buffers, inputs, node, passes, replay, saved
from .op import Op
from .saved import Kept, Saved, Value
from .step import Slot, Step, Values

_MOST_READ = 1 << 23  # values of inputs that may wait for their steps
_MOST_PREDICTING = 24  # steps; the objects of more would set off Python's garbage collector
_RECENT = 64
"""So many of the latest deferred arrays are always looked at, to see if they are still in use."""


def run(
    op: Op, *given: nd.NDArray, ctx: mx.Context | None = None, layer: gluon.Block | None = None
) -> list[nd.NDArray]:
    """An op's results, as classic arrays. Inside a block's call, they are deferred."""
    is_recording = autograd.is_recording()
    ctx = ctx or deferred.slots.get(id(given[0]), given[0]).ctx
    uses = [Use(weight, ctx, is_recording) for weight in op.weights]
    plan = current(given, is_recording, uses[0].ctx if uses else ctx)
    results = plan.add(op, given, uses, now.block if layer is None else layer)
    if now.block is None or not deferred.IS_POSSIBLE:
        plan.close()
    return results


def current(given: Sequence[nd.NDArray], is_recording: bool, ctx: mx.Context) -> Plan:
    """This thread's plan, for a step on these arrays in the present mode."""
    plan, mode = now.plan, (is_recording, ctx)
    if plan is not None and plan.mode != mode:
        plan.close("the context or the mode of recording changes")
    if now.plan is None or now.plan.is_closed:
        plan = now.plan = Plan(*mode)
    for x in given:
        if (slot := deferred.slots.get(id(x))) and (slot.plan is not plan or slot.error):
            deferred.force(x)
    return plan


def _locked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Another thread that holds a deferred array may close the plan at any time."""

    @functools.wraps(method)
    def locking(plan: Plan, *args: Any) -> Any:
        with plan.lock:
            plan.is_closed = False
            return method(plan, *args)

    return locking


class Plan:
    def __init__(self, is_recording: bool, ctx: mx.Context) -> None:
        self.mode, self.lock = (is_recording, ctx), threading.RLock()
        self._is_recording, self._ctx = self.mode
        self._clear()

    def _clear(self) -> None:
        self.is_closed, self.reads_lent_deltas, self._values = True, False, Values()
        self._waiting: list[Step] = []
        self._recorded: list[Step] = []
        """The steps that have run, and that backward may need."""
        self.held: list[nd.NDArray] = []
        """The deferred arrays, of which those that are referenced elsewhere are the results."""
        self._sources: dict[Slot, nd.NDArray] = {}
        """The arrays from outside that need a gradient."""
        self._read: dict[int, tuple[object, Slot]] = {}
        """By the id of an array from outside: its handle, and the slot that holds its values."""
        self._checkpoints: dict[object, dict[Slot, Saved]] = {}
        self._count_read = self._sweep_at = 0

    # Adding steps

    @_locked
    def add(
        self, op: Op, given: Sequence[nd.NDArray], uses: list[Use], layer: gluon.Block | None
    ) -> list[nd.NDArray]:
        is_long = uses and not self._is_recording and len(self._waiting) > _MOST_PREDICTING
        if is_long or self._count_read > _MOST_READ:
            self.catch_up()
        learns = False
        for use in uses:
            learns |= use.learns
            self.reads_lent_deltas |= use.is_lent
        slots = [self.slot(x, layer, op.reads_inputs, learns) for x in given]
        step = Step(op, slots, uses, self._ctx, layer, now.stage, learns)
        step.give([Slot(self, shape, self._ctx, False) for shape in op.shapes])
        self._waiting.append(step)
        return [self._hold(slot, False) for slot in step.outputs]

    @_locked
    def alias(self, array: nd.NDArray, is_numpy: bool) -> nd.NDArray:
        """A deferred array in the other flavour."""
        slot = deferred.slots.get(id(array))
        if slot is not None and slot.error is None:
            return self._hold(slot, is_numpy)
        deferred.force(array)
        return array.as_np_ndarray() if is_numpy else array.as_nd_ndarray()

    def _hold(self, slot: Slot, is_numpy: bool) -> nd.NDArray:
        self._values.claim([slot])
        self.held.append(array := deferred.make(slot, is_numpy))
        return array

    def slot(
        self, x: nd.NDArray, layer: gluon.Block | None, is_read: bool = True, learns: bool = False
    ) -> Slot:
        """An input of a step, which has yet to `release` it. `learns` says that its weights do."""
        slot = deferred.slots.get(id(x)) or self._from_outside(x, layer, is_read, learns)
        self._values.claim([slot])
        return slot

    def _from_outside(
        self, x: nd.NDArray, layer: gluon.Block | None, is_read: bool, learns: bool
    ) -> Slot:
        # To ask about an array that is in no graph costs MXNet an exception.
        may_learn = learns or (self._is_recording and topology.needs_gradient(x))
        slot, own = Slot(self, x.shape, self._ctx, may_learn), self._values.own
        if is_read:
            values = saved.copied(x, slot.shape)
            handle, earlier = self._read.get(id(x), (0, slot))
            if handle is x.handle and earlier in own and np.array_equal(own[earlier].array, values):
                source, place = self._sources.get(earlier), topology.name_of
                if not may_learn or (source is not None and place(source) == place(x)):
                    return earlier
            self._read[id(x)], self._count_read = (x.handle, slot), self._count_read + slot.size
            is_shared = self._is_recording and saved.is_worth_remaking(slot.size)
            own[slot] = inputs.for_backward(x, values, layer) if is_shared else Value.kept(values)
        if may_learn:  # as it is now, whatever is attached to it later
            self._sources[slot] = nd.NDArray(arrays.new_handle(x))
        return slot

    @uninterrupted
    @_locked
    def call(
        self, function: Callable[..., Any], given: Sequence[nd.NDArray], is_differentiable: bool
    ) -> Any:
        """Run stock code on the arrays' values, and in a stage log it, without closing the plan.

        Returns None if a result is of a type that a plan cannot hold.
        """
        values = self._values
        self._compute([x for x in given if id(x) in deferred.slots])
        actual = [values.arrays.get(deferred.slots.get(id(x)), x) for x in given]  # type: ignore[arg-type]
        with dispatch.outside(), autograd.pause(autograd.is_training()):
            results = function(*actual)
        if results is actual[0]:  # as from `x[:]`
            return given[0]
        found = replay.listed(results)
        kinds = {np.dtype(y.dtype) for y in found}
        has_floats = isinstance(found[0], nd.NDArray) and any(kind.kind == "f" for kind in kinds)
        if not (has_floats and autograd.is_recording()):
            return results
        if kinds != {np.dtype(np.float32)}:
            return None
        if is_differentiable:
            slots = self._log(function, given, found)
        else:  # deferred too, so that a write to this view closes the plan
            slots = [Slot(self, found[0].shape, self._ctx, False)]
        values.arrays.update(zip(slots, found))
        held = [self._hold(slot, isinstance(y, mx.np.ndarray)) for slot, y in zip(slots, found)]
        return held if isinstance(results, list) else held[0]

    def _log(
        self, function: Callable[..., Any], given: Sequence[nd.NDArray], found: list[nd.NDArray]
    ) -> list[Slot]:
        for x in given:  # MKLDNN's operators may replace a weight's memory while it is copied
            if id(x) not in deferred.slots and x.ndim > 1:
                arrays.wait_until_unused(x)
        with dispatch.outside(), autograd.pause():
            constants = [None if x.dtype == np.float32 else x.copy() for x in given]
        arguments = [self.slot(x, now.block) if c is None else c for x, c in zip(given, constants)]
        slots = [each for each in arguments if isinstance(each, Slot)]
        modes = autograd.is_training(), mx.is_np_shape(), mx.is_np_array()
        results = [Slot(self, y.shape, self._ctx, True) for y in found]
        op = replay.Stock([replay.Logged(function, arguments, results, *modes)])
        step = Step(op, slots, (), self._ctx, now.block, now.stage)
        step.give(list(results))
        step.left_out = {"graph": None}
        if step.stage:
            step.stage.admit(step)
            self._note_run(step)
        self._values.release(slots)
        return results

    # Running them

    def catch_up(self) -> None:
        if self._waiting:
            self._catch_up()

    @uninterrupted
    @_locked
    def _catch_up(self) -> None:
        self._compute([])

    def _compute(self, wanted: Sequence[nd.NDArray], is_last: bool = False) -> None:
        """Run the waiting steps, and put these deferred arrays' values in MXNet's memory."""
        self._sweep(is_last)
        values, steps, self._waiting, self._count_read = self._values, self._waiting, [], 0
        layouts = passes.Layouts(values)
        layouts.add_all(list(passes.fuse(steps, values)))
        exported: dict[Slot, None] = {}
        for array in self.held if is_last else wanted:
            slot = deferred.slots[id(array)] = layouts.laid_out(deferred.slots[id(array)], False)
            exported[slot] = None
        passes.extend_in_place(steps := layouts.steps)
        for stage in {step.stage for step in steps if step.stage}:
            stage.assign(steps, values.readers, is_last)
        read = {slot for step in steps for slot in step.inputs}
        # The user may write to a result, so one that backward needs is copied.
        unsaved = (slot for step in steps if not step.op.saves_output for slot in step.outputs)
        filled = (exported.keys() & unsaved) - read
        errors: list[BaseException] = []
        given = (slot for slot in read if slot in values.own or slot in values.arrays)
        buffers.make_room(given, for_mxnet=False)
        for step in steps:
            try:
                self._run(step, filled)
            except Exception as error:
                errors.append(_blame(step, error))
            values.release(step.inputs)
        for slot in exported:
            if slot not in values.arrays and slot.error is None:
                values.arrays[slot] = arrays.from_numpy(values[slot].array, self._ctx)
        for slot in filled:
            if slot in values.own and (not is_last or isinstance(values.own[slot].saved, Kept)):
                del values.own[slot]
        buffers.make_room(exported if steps else (), for_mxnet=True)
        if errors := errors or [slot.error for slot in exported if slot.error and not is_last]:
            raise errors[0]

    def _sweep(self, is_last: bool) -> None:
        """Let go of the deferred arrays that nobody else refers to. An NDArray takes no weakref."""
        held = self.held
        is_whole = is_last or len(held) >= self._sweep_at  # or a long sequence would be quadratic
        for number in reversed(range(0 if is_whole else max(0, len(held) - _RECENT), len(held))):
            if sys.getrefcount(held[number]) == 2:
                self._values.release([deferred.slots[id(held[number])]])
                del held[number]
        self._sweep_at = 2 * len(held) if is_whole else self._sweep_at

    def _run(self, step: Step, filled: set[Slot]) -> None:
        for slot in step.inputs:
            if slot.error:
                for output in step.outputs:
                    output.error = slot.error
                return
        results, memory = {}, {}
        for slot in step.outputs:
            if slot in filled:
                results[slot], memory[slot] = arrays.allocate(slot.shape, self._ctx)
        if step.is_recorded:
            self._note_run(step)
        self._values.compute(step, memory)
        for slot, array in results.items():
            self._values.arrays[slot] = arrays.moved(array, self._ctx)
        if step.is_recorded:
            step.charge()

    def _note_run(self, step: Step) -> None:
        """A stage keeps, exactly, all that its steps read from outside it."""
        self._recorded.append(step)
        if (stage := step.stage) is None:
            return
        kept = self._checkpoints.setdefault(stage, {})
        for slot in step.inputs if step.op.reads_inputs else ():
            if slot.stage is not stage and slot not in kept:
                value = self._values[slot]
                kept[slot] = value.saved if value.saved.is_exact else Kept(value.array)
                accounts.charge(stage.block, kept[slot].claim())
        for use in step.uses:
            use.note_values()

    # Closing

    def close(self, cause: str = "code other than an operator reads an array") -> None:
        if not self.is_closed:
            if now.stage is not None and now.plan is self and self._checkpoints:
                now.stage.note_cut(cause)
            self._close()

    @uninterrupted
    @_locked
    def _close(self) -> None:
        was_recording = autograd.set_recording(self._is_recording)
        try:
            with dispatch.outside():
                try:
                    self._compute([], is_last=True)
                finally:
                    self._hand_out()
        except BaseException as error:
            for slot in filter(None, map(deferred.slots.get, map(id, self.held))):
                slot.error = slot.error or error
            raise
        finally:
            autograd.set_recording(was_recording)
            self._clear()
            if now.plan is self:
                now.plan = None

    def _hand_out(self) -> None:
        values, slots = self._values, [deferred.slots[id(array)] for array in self.held]
        results = {slot: values.arrays[slot] for slot in slots if slot in values.arrays}
        recorded = {slot: array for slot, array in results.items() if slot.needs_gradient}
        large = (slot for slot in recorded if saved.is_worth_remaking(slot.size))
        offered = {slot: values.own[slot] for slot in large if slot in values.own}
        if recorded:
            forms = [v.saved for v in offered.values() if not isinstance(v.saved, Kept)]
            node.record(self._recorded, self._sources, recorded, self._checkpoints, forms)
        for slot, value in offered.items():
            inputs.offer(results[slot], value)
        for array, slot in zip(self.held, slots):
            if slot in results:
                deferred.fulfil(array, results[slot])


def _blame(step: Step, error: Exception) -> Exception:
    """The error comes up far from the layer's call, so it must name the layer."""
    if step.layer is not None and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{step.layer.name}: {error.args[0]}",)
    for slot in step.outputs:
        slot.error = error
    return error
