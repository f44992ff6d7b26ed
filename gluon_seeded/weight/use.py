"""How an operator reads a seeded weight, and how its gradient gets back to the slice."""

from __future__ import annotations

import itertools

import numpy as np

import mxnet as mx

from .._mx import arrays, graph, memory
from ..core import Matrix
from ..core.sources import Source
from .storage import Slice

_serials = itertools.count()


class Use:
    """One reading of a weight, in one context."""

    def __init__(self, weight: Slice, ctx: mx.Context | None, is_recorded: bool) -> None:
        self._slice, self._replica = weight, weight.replica(ctx)
        self.ctx = weight.contexts[self._replica]
        w = weight.read()
        self._positions, self._serial = w.positions, next(_serials)
        # The user may write to `delta` before backward, which needs it as it is now.
        is_exposed = is_recorded and weight.delta_is_lent
        self._snapshot = w._replace(delta=w.delta.copy()) if is_exposed else None
        self.learns, self.shape = is_recorded and weight.learns, w.delta.shape
        self.variable = weight.variables()[self._replica] if self.learns else None
        """What autograd differentiates: the deltas, if they learn. They have that `shape`."""
        self.is_lent = weight.has_lent_delta
        while weight.copies:
            weight.copies.popitem()[1].check()

    def matrix(self) -> Matrix:
        return self._snapshot or self._slice.matrix

    def note_values(self) -> None:
        """For a reader that may compute the same again."""
        w = self.matrix()
        self._noted = w.base, arrays.checksum(w.delta)

    def has_changed(self) -> bool:
        """Since `note_values`."""
        w, (base, checksum) = self.matrix(), self._noted
        is_alike = w.positions is self._positions and (w.base is base or w.base == base)
        return not is_alike or arrays.checksum(w.delta) != checksum

    def receive(self, source: Source, gradient: np.ndarray | None = None) -> None:
        """Fill the gradient of `variable` from the whole weight's."""
        if gradient is None:
            return
        weight, w, sweep = self._slice, self._slice.matrix, graph.current_sweep()
        gradient[:] = 0
        if self._positions is not w.positions or len(gradient) != len(weight):
            # A GAN may run back through a net that has stepped, only to reach the one before.
            weight.missed_a_gradient = True
            return
        overwrite = weight.grad_req == "write"
        turn = self._replica, sweep.number, self._serial, overwrite
        if sweep.fills_gradients and weight.watch is not None:
            source = weight.watch.add(w, source, gradient, *turn)
        else:
            source.sample(w, gradient)
        if sweep.fills_gradients:
            weight.missed_a_gradient &= not overwrite
            if weight.movable:
                weight.capture.add(w, source, *turn)
                if weight.capture.keeps_all:  # sources pile up, so this pass sets the peak
                    memory.release_freed_if_large(4 * w.size)
