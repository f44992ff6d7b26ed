"""How an operator reads a seeded weight, and how its gradient gets back to the slice."""

from __future__ import annotations

import itertools

import numpy as np

import mxnet as mx
from mxnet import nd

from .._mx import graph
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
        self.learns = is_recorded and weight.learns
        self._owners = [s for s in (weight, weight.watched) if self.learns and s is not None]
        self.shapes = [(len(owner),) for owner in self._owners]
        """Of its `variables`."""
        while weight.copies:
            weight.copies.popitem()[1].check()

    def matrix(self) -> Matrix:
        return self._snapshot or self._slice.matrix

    def variables(self) -> list[nd.NDArray]:
        """What autograd differentiates: the deltas, and the positions that selection watches."""
        return [graph.brought(owner.variables()[self._replica], self.ctx) for owner in self._owners]

    def receive(
        self, source: Source, gradient: np.ndarray | None = None, watched: np.ndarray | None = None
    ) -> None:
        """Fill the gradients of `variables` from the whole weight's."""
        weight, sweep, targets = self._slice, graph.current_sweep(), []
        if gradient is not None:
            gradient[:] = 0
            if self._positions is weight.matrix.positions and len(gradient) == len(weight):
                targets.append((weight.matrix, gradient))
            else:
                # A GAN may run back through a net that has stepped, only to reach the one before.
                weight.missed_a_gradient = True
        if targets and sweep.fills_gradients:
            overwrite = weight.grad_req == "write"
            weight.missed_a_gradient &= not overwrite
            if weight.movable:
                weight.capture.add(
                    weight.matrix, source, self._replica, sweep.number, self._serial, overwrite
                )
        if watched is not None:
            watched[:] = 0
            targets.append((self._owners[1].matrix, watched))
        source.sample_each(targets)
