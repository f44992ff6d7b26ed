"""Trading a second forward pass for the memory of a block's activations."""

from __future__ import annotations

import threading
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, Callable

import mxnet as mx
from mxnet import autograd, gluon, nd

from .._mx import arrays, bulking, graph, parameter, topology
from ..weight import SeededWeight
from . import accounts, buffers, inputs, layouts, room, runs, trees
from .release import made_since
from .runs import Arguments, Run, are_alike, fingerprints
from .statistics import Place, Statistic, baton, swapped

# Branches of a net may run back at once, and share Parameters. A replay waits for those inside it,
# so each depth has its own lock.
_turns: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
_WORKING_SET = 6  # arrays as large as its input or result that a replay may take


class NotReplayable(ValueError):
    """Raised before the graph has been changed."""


def replaying(block: gluon.Block, function: Callable[..., Any], given: Arguments) -> Any:
    """Run a block's forward while recording, and put one node in the place of its graph.

    That graph lives on only under a result that has left by another way, such as an attribute.
    """
    if not trees.arrays_in(given):
        return function(*given[0], **given[1])
    replay = Replay(block.name, given)
    _, results = replay.extend([block], function, given)
    replay.cut(results, block)
    return results


class Replay:
    """Runs, each on the last one's result, that may become one node of the graph."""

    def __init__(self, name: str, given: Arguments) -> None:
        self._name, self._sources = name, trees.arrays_in(given)
        self._inputs = list(map(inputs.held, self._sources))
        self._are_viewable = list(map(layouts.is_viewable, self._sources))
        self._given = _replaced(given, self._sources, self._inputs)
        self._ctx, self._since = self._sources[0].ctx, topology.now()
        self._modes = mx.is_np_shape(), mx.is_np_array()
        self._runs: list[Run] = []
        self._bypassed_in: int | None = None
        self._turn = _turns[runs.depth()]
        # Each seed decides MXNet's next draw, so without the data they would end in a cycle.
        plain = filter(arrays.is_plain, self._sources)
        self._salt = str([arrays.checksum(layouts.values_of(array)) for array in plain])

    def extend(
        self,
        owners: Sequence[gluon.Block],
        function: Callable[..., Any],
        given: Arguments,
        will_try: bool = False,
    ) -> tuple[Run, Any]:
        """Make one more run. With `will_try`, the caller goes on to ask whether it `repeats`."""
        while True:  # twice if the run finishes a deferred initialization, which draws numbers too
            run = Run(owners, function, self._ctx, self._salt)
            waiting = run.count_waiting()
            holders = trees.Holders([given, run.attributes()] if waiting else None)
            results = run.first(given, will_try)
            if run.count_waiting() == waiting:
                self._runs.append(run)
                return run, results
            holders.restore()
            for statistic in run.statistics:
                statistic.undo()
            del results
            graph.collect()

    def keep(self) -> None:
        """Leave the runs' graph as it is."""
        for run in self._runs:
            for block, size in run.charges:
                accounts.charge(block, size)

    def cut(self, results: object, payer: gluon.Block) -> None:
        """Make the arrays among the results, in place, the outputs of one node."""
        outputs = made_since(self._since, results)
        if not outputs:
            return
        chosen = set(map(id, outputs))
        self._is_output = [id(array) in chosen for array in trees.arrays_in(results)]
        params = dict.fromkeys(param for run in self._runs for param in run.params)
        older = topology.older_sources(outputs, self._since)
        places = (place for param in params for place in self._find(param))
        # A layer that was skipped must get no gradient, not even one of zero.
        self._places = [p for p in places if topology.entry_of(p.array) in older]
        variables = self._variables()
        others = older.keys() - map(topology.entry_of, [*self._sources, *variables])
        if any(topology.needs_gradient(older[entry][0]) for entry in others):
            raise NotReplayable(
                f"{self._name} is recomputed, but uses an array with a gradient that is neither "
                "its argument nor its Parameter. Pass that as an argument. If the block keeps it "
                "from call to call, as ZoneoutCell does, recompute its child (`base_cell`) "
                "instead, or a block that makes all its calls."
            )
        for each in self._statistics():
            each.uses = len(older.get(topology.entry_of(each.place.array) or "", [None]))
        self._fingerprints, until = fingerprints(outputs), topology.now()
        are_viewable = list(map(layouts.is_viewable, outputs))
        cut = [array.detach() for array in outputs]
        sources = [*self._sources, *(graph.brought(variable, self._ctx) for variable in variables)]
        # A baton needs a gradient, so it must not be the only input that does.
        may_move = self._statistics() and not runs.is_in_first()
        if may_move and any(topology.needs_gradient(first) for first, *_ in older.values()):
            sources.append(baton(self._ctx, runs.depth()))
        bulking.avoid_in_next_pass()
        self._until, self._after_pass = until, graph.record_nested(sources, cut, self._backward)
        if self._statistics():
            graph.inspectors.add(self)
        for new in compress(cut, are_viewable):
            layouts.vouch_for(new)
        for array, new in zip(outputs, cut):
            arrays.become(array, graph.dense_gradient(new, new.shape))
        accounts.charge(payer, sum(arrays.size_in_bytes(array) for array in self._inputs))
        del self._sources, cut, new  # the node must not hold the graph that holds it
        graph.collect()
        buffers.collect()

    def _backward(self, heads: list[nd.NDArray], targets: graph.Targets) -> None:
        is_training = autograd.is_training()  # backward's own `train_mode`
        with self._turn, mx.np_shape(self._modes[0]):
            room.make_frugally(_WORKING_SET * max(map(arrays.size_in_bytes, heads + self._inputs)))
            sources = list(map(graph.variable, [*self._inputs, *self._variables()], targets))
            outputs = list(compress(trees.arrays_in(self._run_again(sources)), self._is_output))
            if not are_alike(fingerprints(outputs), self._fingerprints):
                raise RuntimeError(
                    f"{self._name} is recomputed, and gave other results the second time. "
                    "Its inputs and weights must not change before backward, and it may draw only "
                    "from the global generators of MXNet, NumPy and Python."
                )
            room.make_frugally(3 * sum(map(arrays.size_in_bytes, outputs)))
            for statistic in self._statistics():
                statistic.before_backward()
            graph.run_back(outputs, heads, sources, targets, is_training)
            if self._bypassed_in == graph.current_sweep().number:
                # Posted again, so as to come last.
                self._after_pass(lambda: self._after_pass(self._move_the_other_statistics))
            else:
                for statistic in self._statistics():
                    statistic.after_backward()
        if not graph.is_retained():
            del self._inputs, self._given

    @staticmethod
    def inspect(found: topology.Topology, replays: list[Replay]) -> None:
        """A pass that reaches a first run's graph, by a sideways result, moves statistics there."""
        serials = sorted(map(topology.serial, found.names))
        for replay in replays:
            if bisect(serials, replay._since) < bisect(serials, replay._until):
                replay._bypassed_in = graph.current_sweep().number
                for statistic in replay._statistics():
                    statistic.watch()

    def _move_the_other_statistics(self) -> None:
        for statistic in [each for each in self._statistics() if not each.has_changed()]:
            statistic.after_backward()

    def _statistics(self) -> list[Statistic]:
        return [statistic for run in self._runs for statistic in run.statistics]

    def _run_again(self, sources: list[nd.NDArray]) -> Any:
        leaves, variables = sources[: len(self._inputs)], sources[len(self._inputs) :]
        for leaf in compress(leaves, self._are_viewable):
            layouts.vouch_for(leaf)
        given = _replaced(self._given, self._inputs, leaves)
        scope, swaps = autograd.record(self._runs[0].is_training), zip(self._places, variables)
        flavour = mx.util.np_array(self._modes[1])
        with flavour, inputs.borrowing(leaves), scope, swapped(swaps):
            for run in self._runs:
                given = (results := run.again(given),), {}
        return results

    def _variables(self) -> list[nd.NDArray]:
        return [place.array for place in self._places]

    def _find(self, param: gluon.Parameter) -> list[Place]:
        if param.grad_req == "null" or parameter.pending(param):
            return []
        if isinstance(param, SeededWeight):
            return [Place(param.slice.variables(), param.slice.replica(self._ctx))]
        if parameter.is_sparse(param) or parameter.has_sparse_gradient(param):
            raise NotReplayable(f"{param.name} is sparse, so {self._name} cannot be recomputed")
        return [Place(*parameter.place(param, self._ctx))]


def _replaced(given: Arguments, old: list[nd.NDArray], new: list[nd.NDArray]) -> Arguments:
    table = dict(zip(map(id, old), new))
    return trees.map_arrays(given, lambda array: table[id(array)])
