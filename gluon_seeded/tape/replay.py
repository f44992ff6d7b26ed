"""Trading a second forward pass for the memory of a block's activations."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator
from itertools import compress
from typing import Any, Callable

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon, nd

from .._mx import arrays, blocks, graph, parameter, topology
from ..kernels.generator import derive_seed
from ..weight import SeededWeight
from ..weight.initializers import draw_seed
from . import buffers, saved, trees
from .release import made_since
from .statistics import Place, Statistic, swapped

Arguments = tuple[tuple, dict[str, Any]]
_replaying = threading.RLock()  # branches of a net may run back at once, and share Parameters


def replaying(block: gluon.Block, run: Callable[..., Any], given: Arguments, call: int) -> Any:
    """Run a block's forward while recording, and put one node in the place of its graph.

    That graph lives on only under a result that has left by another way, such as an attribute.
    """
    inputs = trees.arrays_in(given)
    if not inputs:
        return run(*given[0], **given[1])
    params = blocks.parameters(block)
    while True:  # twice if the run finishes a deferred initialization, which draws numbers too
        waiting = _count_waiting(params)
        holders = trees.Holders([given, _attributes(block)] if waiting else None)
        replay = _Replay(block, params, run, given, call)
        results = replay.first_run(given)
        if _count_waiting(params) == waiting:
            break
        holders.restore()
        del results
        graph.collect()
    replay.record(inputs, results)
    graph.collect()
    buffers.collect()
    return results


def _count_waiting(params: list[gluon.Parameter]) -> int:
    return sum(bool(parameter.pending(param)) for param in params)


def _attributes(block: gluon.Block) -> list[dict[str, Any]]:
    return [vars(inner) for inner in blocks.distinct(block)]


class _Replay:
    """All that a second run needs in order to equal the first."""

    def __init__(
        self,
        block: gluon.Block,
        params: list[gluon.Parameter],
        run: Callable[..., Any],
        given: Arguments,
        call: int,
    ) -> None:
        self._block, self._params, self._run = block, params, run
        inputs = trees.arrays_in(given)
        self._inputs = [array.detach() for array in inputs]
        self._given = _replaced(given, inputs, self._inputs)
        self._ctx, self._is_training = inputs[0].ctx, autograd.is_training()
        self._modes = mx.is_np_shape(), mx.is_np_array()
        # Each seed decides the next draw, so without the count they would end in a cycle.
        self._seed = derive_seed(draw_seed(), str(call))
        self._generators = np.random.get_state(), random.getstate()
        self._statistics = [Statistic(p, self._ctx) for p in params if parameter.is_statistic(p)]

    def first_run(self, given: Arguments) -> Any:
        self._since = topology.now()
        mx.random.seed(self._seed % 2**31, self._ctx)  # MXNet cannot save its generator's state
        with swapped([(each.place, each.for_first_run()) for each in self._statistics]):
            results = self._run(*given[0], **given[1])
            for each in self._statistics:
                each.after_first_run()
        return results

    def record(self, inputs: list[nd.NDArray], results: object) -> None:
        """Make the arrays among the results, in place, the outputs of one node."""
        outputs, name = made_since(self._since, results), self._block.name
        if not outputs:
            return
        chosen = set(map(id, outputs))
        self._is_output = [id(array) in chosen for array in trees.arrays_in(results)]
        self._places = [place for param in self._params for place in self._find(param)]
        variables = self._variables()
        if topology.reaches_past(outputs, self._since, [*inputs, *variables]):
            raise ValueError(
                f"{name} is recomputed, but uses an array with a gradient that is neither its "
                "argument nor its Parameter. Pass that as an argument."
            )
        self._norms = _norms(outputs)
        cut = [array.detach() for array in outputs]
        sources = [*inputs, *(graph.brought(variable, self._ctx) for variable in variables)]
        graph.record_nested(sources, cut, self._backward)
        for array, new in zip(outputs, cut):
            arrays.become(array, graph.dense_gradient(new, new.shape))

    def _backward(self, heads: list[nd.NDArray], targets: graph.Targets) -> None:
        with mx.np_shape(self._modes[0]):
            sources = list(map(graph.variable, [*self._inputs, *self._variables()], targets))
            count = len(self._inputs)
            with _replaying, self._as_at_first(sources[count:]):
                args, kwargs = _replaced(self._given, self._inputs, sources[:count])
                outputs = list(
                    compress(trees.arrays_in(self._run(*args, **kwargs)), self._is_output)
                )
                del args, kwargs
            found = _norms(outputs)
            is_alike = len(found) == len(self._norms)
            if not (is_alike and np.allclose(found, self._norms, 2e-6, 0, equal_nan=True)):
                raise RuntimeError(
                    f"{self._block.name} is recomputed, and gave other results the second time. "
                    "Its inputs and weights must not change before backward, and it may draw only "
                    "from the global generators of MXNet, NumPy and Python."
                )
            graph.run_back(outputs, heads, sources, targets, self._is_training)
            for statistic in self._statistics:
                statistic.after_backward()
        if not graph.is_retained():
            del self._inputs, self._given

    @contextlib.contextmanager
    def _as_at_first(self, variables: list[nd.NDArray]) -> Iterator[None]:
        swaps = list(zip(self._places, variables))
        swaps += [(each.place, each.for_replay()) for each in self._statistics]
        with contextlib.ExitStack() as stack:
            stack.enter_context(mx.util.np_array(self._modes[1]))
            stack.enter_context(autograd.record(self._is_training))
            stack.enter_context(swapped(swaps))
            stack.callback(trees.Holders(_attributes(self._block)).restore)
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            # Under NaiveEngine this is the user's thread, whose draws must not start to repeat.
            stack.callback(mx.random.seed, derive_seed(self._seed, "after") % 2**31, self._ctx)
            mx.random.seed(self._seed % 2**31, self._ctx)
            np.random.set_state(self._generators[0])
            random.setstate(self._generators[1])
            yield

    def _variables(self) -> list[nd.NDArray]:
        return [owner[number] for owner, number in self._places]

    def _find(self, param: gluon.Parameter) -> list[Place]:
        if param.grad_req == "null" or parameter.pending(param):
            return []
        if isinstance(param, SeededWeight):
            return [Place(param.slice.variables(), param.slice.replica(self._ctx))]
        if parameter.is_sparse(param) or parameter.has_sparse_gradient(param):
            raise ValueError(f"{param.name} is sparse, so {self._block.name} cannot be recomputed")
        return [Place(*parameter.place(param, self._ctx))]


def _replaced(given: Arguments, old: list[nd.NDArray], new: list[nd.NDArray]) -> Arguments:
    table = dict(zip(map(id, old), new))
    return trees.map_arrays(given, lambda array: table[id(array)])


def _norms(results: list[nd.NDArray]) -> list[float]:
    """To tell these arrays from others. MXNet's own `norm` takes as long as a convolution."""
    flats = (
        (saved.copied(a, a.shape) if arrays.is_plain(a) else a.asnumpy().astype(float)).reshape(-1)
        for a in results
    )
    with np.errstate(all="ignore"):
        return [float(np.einsum("i,i", flat, flat)) for flat in flats]
