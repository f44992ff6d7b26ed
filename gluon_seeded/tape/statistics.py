"""Arrays that a block writes to, such as a running mean, which two runs must move only once."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon, nd

from .._mx import arrays, parameter


class Place(NamedTuple):
    """Where a forward pass finds one of a Parameter's arrays."""

    owner: list[nd.NDArray]
    number: int

    @property
    def array(self) -> nd.NDArray:
        return self.owner[self.number]


@contextlib.contextmanager
def swapped(swaps: Iterable[tuple[Place, nd.NDArray]]) -> Iterator[None]:
    """Have these places hold other arrays for a while."""
    with contextlib.ExitStack() as stack:
        for (owner, number), array in swaps:
            stack.callback(owner.__setitem__, number, owner[number])
            owner[number] = arrays.flavoured(array)
        yield


def baton(ctx: mx.Context, depth: int) -> nd.NDArray:
    """An input that has nodes run back in the order of MXNet's own operators, and not of threads.

    The engine orders the writers of one array, and all batons have the same as their gradient.
    A replay or a Function waits for the pass inside it, so each depth and thread has its own.
    """
    gradient = _batons_gradient(ctx, depth, threading.get_ident())
    autograd.mark_variables([leaf := nd.empty(1, ctx)], [gradient])
    return leaf


@functools.cache
def _batons_gradient(ctx: mx.Context, depth: int, thread: int) -> nd.NDArray:
    return nd.zeros(1, ctx)


class Statistic:
    """A replay works on a copy. A change in forward counts from the first run, and one in backward,
    as BatchNorm makes, from the replay. There, waiting for the array itself could deadlock.

    `momentum` is the share of its values that one such change leaves.
    """

    _of: ClassVar[weakref.WeakKeyDictionary] = weakref.WeakKeyDictionary()

    def __init__(self, param: gluon.Parameter, ctx: mx.Context, momentum: float) -> None:
        self.place, self._momentum = Place(*parameter.place(param, ctx)), momentum
        self.uses = 1
        """How many operators of the run read it."""
        self._array = self.place.array
        self._before = self._watched = self._array.asnumpy()
        # All uses of the array share its latest values, so that their updates compound.
        replicas = self._of.setdefault(param, {})
        if replicas.get(self.place.number, [None])[0] is not self._array:
            replicas[self.place.number] = [self._array, None]
        self._latest = replicas[self.place.number]
        self._latest[1] = self._before

    def copy(self) -> nd.NDArray:
        """Of the values before the first run."""
        return arrays.from_numpy(self._before, self._array.ctx)

    def watch(self) -> None:
        self._watched = self._array.asnumpy()

    def has_changed(self) -> bool:
        """Since `watch`, or else since the first run began."""
        return not np.array_equal(self._array.asnumpy(), self._watched, equal_nan=True)

    def after_first_run(self) -> None:
        self._moved = self.has_changed()

    def undo(self) -> None:
        """Take back what the first run wrote."""
        if self._moved:
            with autograd.pause():
                self.copy().copyto(self._array)

    def for_replay(self) -> nd.NDArray:
        self._copy = self.copy()
        return self._copy

    def before_backward(self) -> None:
        """Go on from where the last replay has left its copy."""
        if not self._moved:
            latest, self._latest[1] = self._latest[1], self._copy
            is_first = isinstance(latest, np.ndarray)
            self._start = arrays.from_numpy(latest, self._array.ctx) if is_first else latest
            self._start.copyto(self._copy)

    def after_backward(self) -> None:
        """Uses that were not replayed may have moved the array meanwhile. That change decays."""
        if not self._moved:
            is_moved, array = self._copy != self._start, self._array.as_nd_ndarray()
            left = 1 + is_moved * (self._momentum**self.uses - 1)
            added = nd.where(is_moved, self._copy - left * self._start, nd.zeros_like(left))
            # These wait for the outer pass, so they must not hold the workspace, as a scalar's do.
            array *= left
            array += added
