"""How an operator reads seeded weights, and how their gradients get back to the slices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Callable

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .._mx import arrays, graph, threads
from ..core import Matrix
from ..core.sources import Source
from .storage import Slice

Backward = Callable[[Sequence[Matrix], np.ndarray, graph.Gradients], Iterable[Source]]
"""Takes the weights and the output's gradient, fills the inputs', and gives the weights'.

It may stop before weights that are not `wanted`.
"""
ManyBackward = Callable[[Sequence[Matrix], Sequence[np.ndarray], graph.Gradients], Iterable[Source]]

_serials = itertools.count()


class Call:
    """One call of an operator on some weights, in one context. A weight may be None."""

    def __init__(self, ctx: mx.Context, *weights: Slice | None) -> None:
        threads.calm_openmp()
        self._uses = [_Use(weight, ctx) for weight in weights if weight is not None]
        self.ctx = next((use.slice.contexts[use.replica] for use in self._uses), ctx)
        self.matrices = [use.slice.read() for use in self._uses]
        self.wanted: list[bool] = []
        """During backward: for each weight, whether this pass wants its gradient."""
        self._inputs: list[tuple[nd.NDArray, tuple[int, ...]]] = []
        self._results: list[tuple[nd.NDArray, tuple[int, ...]]] = []

    def input(self, x: nd.NDArray, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """A snapshot of the next float32 input, whose gradient backward fills."""
        return arrays.floats(x, self.note(x, shape))

    def note(self, x: nd.NDArray, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """`input`, for one that the operator reads in its own way. Returns its shape."""
        self._inputs.append((x, shape or x.shape))
        return self._inputs[-1][1]

    def output(self, *shape: int) -> np.ndarray:
        """The memory of the next result, for the operator to fill. Backward may keep it."""
        result, memory = arrays.allocate(shape, arrays.host_context(self.ctx))
        self._results.append((result, shape))
        return memory

    def finish(self, backward: Backward, matrix: bool = False) -> nd.NDArray:
        """The result in the call's context, recorded if autograd is recording.

        With `matrix`, a result of two axes may go on to a sparse product.
        """
        (result,) = self.finish_all(lambda ws, heads, dxs: backward(ws, heads[0], dxs))
        is_needed = matrix and autograd.is_recording()
        return graph.dense_gradient(result, self._results[0][1]) if is_needed else result

    def finish_all(self, backward: ManyBackward) -> list[nd.NDArray]:
        """`finish` for several results."""
        results, on_host = [result for result, _ in self._results], arrays.is_host(self.ctx)
        if not on_host:
            with autograd.pause():
                results = [result.copyto(self.ctx) for result in results]
        if not autograd.is_recording():
            return results
        # The closure must not hold the results or the inputs: the graph would keep itself alive.
        uses, first, inputs = self._uses, len(self._inputs), [x for x, _ in self._inputs]
        owned = [use.variables() for use in uses]
        counts, wanted = list(map(len, owned)), self.wanted
        variables = [variable for pairs in owned for variable, _ in pairs]
        shapes = [shape for _, shape in itertools.chain(self._results, self._inputs, *owned)]

        def differentiate(heads: Sequence[np.ndarray], gradients: graph.Gradients) -> None:
            rest = iter(gradients[first:])
            theirs = [list(itertools.islice(rest, count)) for count in counts]
            wanted[:] = (any(array is not None for array in own) for own in theirs)
            waiting = zip(uses, theirs)
            for source in backward([use.matrix() for use in uses], heads, gradients[:first]):
                use, own = next(waiting)
                use.receive(source, *own)
                del source  # it holds a gradient of the output's size

        if not on_host:
            variables = [variable.copyto(self.ctx) for variable in variables]
        if inputs or variables:
            graph.record([*inputs, *variables], results, differentiate, shapes if on_host else None)
        return results


class _Use:
    def __init__(self, weight: Slice, ctx: mx.Context) -> None:
        self.slice, self.replica = weight, weight.replica(ctx)
        self._positions, self._serial = weight.matrix.positions, next(_serials)
        self._snapshot: Matrix | None = None
        while weight.copies:
            weight.copies.popitem()[1].check()

    def variables(self) -> list[tuple[nd.NDArray, tuple[int, ...]]]:
        if self.slice.delta_is_lent:
            # The user may write to `delta` before backward, which needs it as it is now.
            self._snapshot = self.slice.matrix._replace(delta=self.slice.matrix.delta.copy())
        self._watched = self.slice.watched
        owners = [self.slice, self._watched] if self.slice.learns else []
        return [(o.variables()[self.replica], (len(o),)) for o in owners if o is not None]

    def matrix(self) -> Matrix:
        return self._snapshot or self.slice.matrix

    def receive(
        self, source: Source, gradient: np.ndarray | None = None, watched: np.ndarray | None = None
    ) -> None:
        weight, sweep, targets = self.slice, graph.current_sweep(), []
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
                    weight.matrix, source, self.replica, sweep.number, self._serial, overwrite
                )
        if watched is not None and self._watched is not None:
            watched[:] = 0
            targets.append((self._watched.matrix, watched))
        source.sample_each(targets)
