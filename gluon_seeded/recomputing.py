"""Trading a second forward pass for the memory of a block's activations."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable, ClassVar, NamedTuple, TypeVar

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon, nd

from ._mx import arrays, blocks, graph, memory, parameter
from .kernels.generator import derive_seed
from .weight import SeededWeight
from .weight.initializers import draw_seed
from .weight.materialize import map_arrays

AnyBlock = TypeVar("AnyBlock", bound=gluon.Block)
_replaying = threading.Lock()  # branches of a net may run back at once, and share Parameters


def recompute(block: AnyBlock) -> AnyBlock:
    """Have a block keep only its inputs for backward, and run forward again there. Returns it.

    Dropout draws the same masks both times, and BatchNorm updates its statistics once. Whatever
    needs a gradient must enter as an argument or a Parameter of the block, and leave as a result.

    >>> import gluon_seeded as gs
    >>> net = gs.convert(gluon.model_zoo.vision.resnet18_v1(), 0.05)
    >>> for stage in net.features[4:8]:
    ...     _ = gs.recompute(stage)
    """
    if not isinstance(block, gluon.Block):
        raise TypeError(f"recompute: block must be a Block, not {type(block).__name__}")
    inner = vars(block).get("forward")
    if getattr(inner, "func", None) is not _forward:
        vars(block)["forward"] = functools.partial(_forward, block, inner, [0])
    return block


def _forward(
    block: gluon.Block, inner: Callable[..., Any] | None, calls: list[int], *args: Any
) -> Any:
    run, inputs = inner or functools.partial(type(block).forward, block), _leaves(args)
    if not autograd.is_recording() or not inputs:
        return run(*args)
    memory.favour_size()
    calls[0] += 1
    while True:  # twice if the run finishes a deferred initialization, which draws numbers too
        waiting, replay = _count_waiting(block), _Replay(block, run, args, calls[0])
        results = replay.first_run()
        if _count_waiting(block) == waiting:
            break
    outputs = _leaves(results)
    graph.record_nested([*inputs, *replay.variables()], outputs, replay.backward)
    gated = (arrays.flavoured(graph.dense_gradient(array, array.shape)) for array in outputs)
    return map_arrays(results, lambda _: next(gated))


def _count_waiting(block: gluon.Block) -> int:
    return sum(bool(parameter.pending(param)) for param in blocks.first_names(block))


class _Place(NamedTuple):
    """Where a forward pass finds one of a Parameter's arrays."""

    owner: list[nd.NDArray]
    number: int


class _Statistic:
    """An array that a block writes to, such as a running mean, which BatchNorm moves in backward.

    A replay works on a copy and passes its change on. Waiting for the array itself could deadlock.
    """

    _of: ClassVar[weakref.WeakKeyDictionary] = weakref.WeakKeyDictionary()

    def __init__(self, param: gluon.Parameter, ctx: mx.Context) -> None:
        self.place = _Place(*parameter.place(param, ctx))
        self._array = self.place.owner[self.place.number]
        self._before = self._array.asnumpy()
        # All uses of the array share its latest values, so that their updates compound.
        replicas = self._of.setdefault(param, {})
        if replicas.get(self.place.number, [None])[0] is not self._array:
            replicas[self.place.number] = [self._array, None]
        self._latest = replicas[self.place.number]
        self._latest[1] = arrays.from_numpy(self._before, ctx)

    def after_forward(self) -> None:
        self._moved = not np.array_equal(self._array.asnumpy(), self._before, equal_nan=True)

    def stand_in(self) -> nd.NDArray:
        self._start = self._latest[1]
        if self._moved:
            return arrays.from_numpy(self._before, self._array.ctx)
        self._copy = self._latest[1] = self._start.copy()
        return self._copy

    def after_backward(self) -> None:
        if not self._moved:
            array = self._array.as_nd_ndarray()
            array += nd.where(
                self._copy != self._start, self._copy - self._start, nd.zeros_like(array)
            )


class _Replay:
    """All that a second run needs in order to equal the first."""

    def __init__(self, block: gluon.Block, run: Callable[..., Any], args: tuple, call: int) -> None:
        self._block, self._run, self._args = block, run, map_arrays(args, graph.variable)
        self._ctx, self._is_training = _leaves(args)[0].ctx, autograd.is_training()
        self._modes = mx.is_np_shape(), mx.is_np_array()
        # Each seed decides the next draw, so without the count they would end in a cycle.
        self._seed = derive_seed(draw_seed(), str(call))
        self._generators = np.random.get_state(), random.getstate()
        statistics = filter(parameter.is_statistic, blocks.first_names(block))
        self._statistics = [_Statistic(param, self._ctx) for param in statistics]

    def first_run(self) -> Any:
        """The results, cut from their graph. It is recorded only to see what it depends on."""
        mx.random.seed(self._seed % 2**31, self._ctx)  # MXNet cannot save its generator's state
        results = self._run(*map_arrays(self._args, self._guarded))
        outputs, name = _leaves(results), self._block.name
        if not outputs:
            raise TypeError(f"{name} is recomputed, and must return NDArrays, not {results!r}")
        for statistic in self._statistics:
            statistic.after_forward()
        self._places = [p for param in blocks.first_names(self._block) for p in self._find(param)]
        if graph.leaves(outputs) - graph.leaves([*_leaves(self._args), *self.variables()]):
            raise ValueError(
                f"{name} is recomputed, but uses an array with a gradient that is neither its "
                "argument nor its Parameter. Pass that as an argument."
            )
        self._norms = _norms(outputs)
        return map_arrays(results, nd.NDArray.detach)

    def variables(self) -> list[nd.NDArray]:
        return [owner[number].as_nd_ndarray() for owner, number in self._places]

    def backward(self, heads: list[nd.NDArray], targets: graph.Targets) -> None:
        with mx.np_shape(self._modes[0]):
            self._run_back(heads, targets)

    def _run_back(self, heads: list[nd.NDArray], targets: graph.Targets) -> None:
        name, inputs = self._block.name, _leaves(self._args)
        sources = list(map(graph.variable, [*inputs, *self.variables()], targets))
        given = iter(sources)
        with _replaying, self._as_at_first(sources[len(inputs) :]):
            args = map_arrays(self._args, lambda _: arrays.flavoured(next(given)))
            outputs = _leaves(self._run(*args))
        if not np.allclose(_norms(outputs), self._norms, rtol=1e-6, atol=0, equal_nan=True):
            raise RuntimeError(
                f"{name} is recomputed, and gave other results the second time. Its inputs and "
                "weights must not change before backward, and it may draw only from the global "
                "generators of MXNet, NumPy and Python."
            )
        graph.run_back(outputs, heads, sources, targets, self._is_training)
        for statistic in self._statistics:
            statistic.after_backward()

    @contextlib.contextmanager
    def _as_at_first(self, variables: list[nd.NDArray]) -> Iterator[None]:
        swaps = list(zip(self._places, variables))
        swaps += [(each.place, each.stand_in()) for each in self._statistics]
        with contextlib.ExitStack() as stack:
            stack.enter_context(mx.util.np_array(self._modes[1]))
            stack.enter_context(autograd.record(self._is_training))
            for (owner, number), array in swaps:
                stack.callback(owner.__setitem__, number, owner[number])
                owner[number] = arrays.flavoured(array)
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            # Under NaiveEngine this is the user's thread, whose draws must not start to repeat.
            stack.callback(mx.random.seed, derive_seed(self._seed, "after") % 2**31, self._ctx)
            mx.random.seed(self._seed % 2**31, self._ctx)
            np.random.set_state(self._generators[0])
            random.setstate(self._generators[1])
            yield

    def _guarded(self, array: nd.NDArray) -> nd.NDArray:
        """An input for the first run, whose graph only a result that escaped can reach."""
        message = f"{self._block.name} is recomputed, so all its results must be returned"

        def refuse(*_: Any) -> None:
            raise RuntimeError(message)

        graph.record([array], [inner := array.detach()], refuse)
        return arrays.flavoured(inner)

    def _find(self, param: gluon.Parameter) -> list[_Place]:
        if param.grad_req == "null" or parameter.pending(param):
            return []
        if isinstance(param, SeededWeight):
            owners = filter(None, [param.slice, param.slice.watched])
            return [_Place(owner.variables(), owner.replica(self._ctx)) for owner in owners]
        if parameter.is_sparse(param) or parameter.has_sparse_gradient(param):
            raise ValueError(f"{param.name} is sparse, so {self._block.name} cannot be recomputed")
        return [_Place(*parameter.place(param, self._ctx))]


def _leaves(tree: Any) -> list[nd.NDArray]:
    found: list[nd.NDArray] = []
    map_arrays(tree, found.append)
    return found


def _norms(results: list[nd.NDArray]) -> list[float]:
    with autograd.pause():
        return [
            a.detach().astype("float32", copy=False).norm().asscalar() for a in results if a.size
        ]
