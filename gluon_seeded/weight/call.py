"""How an operator reads seeded weights, and how their gradients get back to the slices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Callable

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .._mx import arrays, graph, threads
from ..core import Matrix
from ..core.sources import Source
from .storage import Slice

Backward = Callable[[Sequence[Matrix], np.ndarray, graph.Gradients], Sequence[Source]]
"""Takes the weights and the output's gradient, fills the inputs', and returns the weights'."""

_serials = itertools.count()


class Call:
    """One call of an operator on some weights, in one context. A weight may be None."""

    def __init__(self, ctx: mx.Context, *weights: Slice | None) -> None:
        threads.calm_openmp()
        self._uses = [_Use(weight, ctx) for weight in weights if weight is not None]
        self.ctx = self._uses[0].slice.contexts[self._uses[0].replica]
        self.matrices = [use.slice.read() for use in self._uses]

    def output(self, *shape: int) -> np.ndarray:
        """The memory of the result, for the operator to fill."""
        self._result, self._shape = arrays.empty(shape, arrays.host_context(self.ctx)), shape
        return arrays.view(self._result, shape, np.float32)

    def finish(
        self, inputs: Sequence[nd.NDArray], backward: Backward, matrix: bool = False
    ) -> nd.NDArray:
        """The result in the call's context, recorded if autograd is recording.

        With `matrix`, a result of two axes may go on to a sparse product.
        """
        result = self._result
        if not arrays.is_host(self.ctx):
            with autograd.pause():
                result = result.copyto(self.ctx)
        if not autograd.is_recording():
            return result
        # The closure must not hold the result or the inputs: the graph would keep itself alive.
        uses, first = self._uses, len(inputs)
        owned = [use.variables() for use in uses]
        counts, variables = list(map(len, owned)), list(itertools.chain(*owned))

        def differentiate(heads: Sequence[np.ndarray], gradients: graph.Gradients) -> None:
            sources = backward([use.matrix() for use in uses], heads[0], gradients[:first])
            theirs = iter(gradients[first:])
            for use, source, count in zip(uses, sources, counts):
                use.receive(source, *itertools.islice(theirs, count))

        if not arrays.is_host(self.ctx):
            variables = [variable.copyto(self.ctx) for variable in variables]
        if inputs or variables:
            graph.record([*inputs, *variables], [result], differentiate)
        return graph.dense_gradient(result, self._shape) if matrix else result


class _Use:
    def __init__(self, weight: Slice, ctx: mx.Context) -> None:
        self.slice, self.replica = weight, weight.replica(ctx)
        self._positions, self._serial = weight.matrix.positions, next(_serials)
        self._snapshot: Matrix | None = None
        while weight.copies:
            weight.copies.popitem()[1].check()

    def variables(self) -> list[nd.NDArray]:
        if self.slice.delta_is_lent:
            # The user may write to `delta` before backward, which needs it as it is now.
            self._snapshot = self.slice.matrix._replace(delta=self.slice.matrix.delta.copy())
        self._watched = self.slice.watched
        owners = [self.slice, self._watched] if self.slice.learns else []
        return [owner.variables()[self.replica] for owner in owners if owner is not None]

    def matrix(self) -> Matrix:
        return self._snapshot or self.slice.matrix

    def receive(
        self, source: Source, gradient: np.ndarray | None = None, watched: np.ndarray | None = None
    ) -> None:
        if watched is not None and self._watched is not None:
            watched[:] = 0
            source.sample(self._watched.matrix, watched)
        if gradient is None:
            return
        weight, sweep = self.slice, graph.current_sweep()
        gradient[:] = 0
        if self._positions is not weight.matrix.positions or len(gradient) != len(weight):
            # A GAN may run back through a net that has stepped, only to reach the one before it.
            weight.missed_a_gradient = True
            return
        source.sample(weight.matrix, gradient)
        if sweep.fills_gradients:
            overwrite = weight.grad_req == "write"
            weight.missed_a_gradient &= not overwrite
            if weight.movable:
                weight.capture.add(source, self.replica, sweep.number, self._serial, overwrite)
