"""One run of some blocks, with all that a second run needs in order to equal it."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, Callable

import numpy as np

import mxnet as mx
from mxnet import autograd, gluon, nd

from .._mx import arrays, blocks, graph, layers, parameter, topology
from ..kernels.generator import derive_seed
from ..weight.initializers import draw_seed
from . import accounts, layouts, room, trees
from .release import made_since
from .statistics import Statistic, swapped

Arguments = tuple[tuple, dict[str, Any]]
_SCALARS = Number, str, np.bool_, type(None)


class _Thread(threading.local):
    depth = 0
    is_first = False


_thread = _Thread()


def depth() -> int:
    """How many such runs this thread is inside of."""
    return _thread.depth


def is_in_first() -> bool:
    """Whether the innermost is a first run, whose graph is about to be cut away."""
    return _thread.is_first


class Run:
    def __init__(
        self,
        owners: Sequence[gluon.Block],
        function: Callable[..., Any],
        ctx: mx.Context,
        salt: str,
    ) -> None:
        self._owners, self._function, self._ctx = owners, function, ctx
        self.params = list(dict.fromkeys(p for block in owners for p in blocks.parameters(block)))
        self.is_training = autograd.is_training()
        self._seed = derive_seed(draw_seed(), salt)
        self._settings = [(table, _scalars(table)) for table in self.attributes()]
        self._generators = np.random.get_state(), random.getstate()
        momenta = {
            p: layers.momentum(b) for b in blocks.distinct(*owners) for p in b.params.values()
        }
        self.statistics = [
            Statistic(p, ctx, momenta.get(p, 1)) for p in self.params if parameter.is_statistic(p)
        ]
        self._older: list[nd.NDArray] = []
        self._state: list[float] = []

    def count_waiting(self) -> int:
        return sum(bool(parameter.pending(param)) for param in self.params)

    def attributes(self) -> list[dict[str, Any]]:
        return [vars(block) for block in blocks.distinct(*self._owners)]

    def _own_arrays(self) -> list[float]:
        return fingerprints(trees.arrays_in(self.attributes()))

    def first(self, given: Arguments, will_try: bool) -> Any:
        if will_try:
            self._older, self._state = _live_arrays(), self._own_arrays()
        self._since, ours = topology.now(), graph.count_recorded()
        with self._seeded(is_first=True) as self.charges:
            results = self._function(*given[0], **given[1])
            for each in self.statistics:
                each.after_first_run()
        self.stock_nodes = topology.now() - self._since - 1 - (graph.count_recorded() - ours)
        return results

    def again(self, given: Arguments, is_trial: bool = False) -> Any:
        """While recording. It leaves the blocks' attributes and the global generators unchanged."""
        swaps = [(s.place, s.copy() if is_trial else s.for_replay()) for s in self.statistics]
        with contextlib.ExitStack() as stack:
            stack.enter_context(swapped(swaps))
            stack.callback(trees.Holders(self.attributes()).restore)
            for table, settings in self._settings:
                stack.callback(_set_scalars, table, _scalars(table))
                _set_scalars(table, settings)
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            # Under NaiveEngine this is the user's thread, whose draws must not start to repeat.
            if not is_trial:
                stack.callback(mx.random.seed, derive_seed(self._seed, "after") % 2**31, self._ctx)
            np.random.set_state(self._generators[0])
            random.setstate(self._generators[1])
            with self._seeded(is_first=False):
                return self._function(*given[0], **given[1])

    @contextlib.contextmanager
    def _seeded(self, is_first: bool) -> Iterator[list[accounts.Entry]]:
        mx.random.seed(self._seed % 2**31, self._ctx)  # MXNet cannot save its generator's state
        _thread.depth += 1
        outer, _thread.is_first = _thread.is_first, is_first
        try:
            with accounts.held_back() as charges:
                yield charges
        finally:
            _thread.depth -= 1
            _thread.is_first = outer

    def repeats(self, given: Arguments, results: object) -> bool:
        """Whether the first run left only its results behind, and a second gives the same."""
        older, self._older = self._older, []
        known = set(map(id, [*older, *trees.arrays_in(results)]))

        def has_leaked() -> bool:
            return bool(made_since(self._since, [a for a in _live_arrays() if id(a) not in known]))

        if has_leaked() and (gc.collect(), has_leaked())[1]:  # garbage does not count
            return False
        if self._own_arrays() != self._state:
            return False
        room.make_frugally(sys.maxsize)  # both runs' arrays will exist at once
        own = trees.map_arrays(given, lambda array: array)  # it may change the user's containers
        second = self.again(own, is_trial=True)
        is_alike = are_alike(*(fingerprints(trees.arrays_in(tree)) for tree in (results, second)))
        del second
        graph.collect()
        return is_alike


def _scalars(attributes: dict[str, Any]) -> dict[str, Any]:
    """Flags, rates and counts, which the block or the user may change before backward."""
    plain = (key for key, value in attributes.items() if isinstance(value, _SCALARS))
    return {key: attributes[key] for key in plain if key not in blocks.COMPILER_FLAGS}


def _set_scalars(attributes: dict[str, Any], values: dict[str, Any]) -> None:
    for key in _scalars(attributes).keys() - values.keys():
        del attributes[key]
    # What has become an array since, as a cache does, stays one.
    attributes.update({k: v for k, v in values.items() if isinstance(attributes.get(k), _SCALARS)})


def _live_arrays() -> list[nd.NDArray]:
    kinds = nd.NDArray, mx.np.ndarray
    return [a for a in gc.get_referrers(*kinds) if type(a) in kinds and getattr(a, "handle", None)]


def fingerprints(results: list[nd.NDArray]) -> list[float]:
    """To tell these arrays from others. MXNet's own `norm` takes as long as a convolution."""
    found: list[float] = []
    for array in results:
        values = (
            layouts.values_of(array) if arrays.is_plain(array) else array.asnumpy().astype(float)
        )
        flat = values.reshape(-1)
        sample = np.abs(flat[:: flat.size // 4096 | 1])  # a shuffle would leave the norm as it is
        with np.errstate(all="ignore"):
            found += np.einsum("i,i", flat, flat), np.dot(sample, np.arange(len(sample), 0.0, -1))
    return found


def are_alike(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, 2e-6, 0, equal_nan=True)
