"""Building a weight in full, and `regenerate`, which unbuilds it between forward and backward."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, Callable, TypeVar, cast

import numpy as np

import mxnet as mx
from mxnet import autograd, nd

from .. import kernels
from .._mx import arrays, copies, graph, memory
from ..core import MAX_ARRAY
from ..core.sources import Whole
from .call import Call
from .storage import Slice

Function = TypeVar("Function", bound=Callable[..., Any])
_region = threading.local()


def materialize(weight: Slice, ctx: mx.Context | None) -> nd.NDArray:
    """The whole weight. Under `record()`, its gradient arrives in the slice."""
    call = Call(ctx, weight)
    (w,) = call.matrices
    if w.size > MAX_ARRAY:
        raise ValueError(f"{weight.name} has {w.size} values, and an NDArray holds under 2^31")
    kernels.rows(w, slice(0, w.rows), call.output(*w.shape))
    result = call.finish(lambda _, gradient, __: [Whole(gradient)], matrix=True)
    built = getattr(_region, "built", None)
    if built is not None and arrays.is_host(result.ctx):
        built.append((weight, result.detach()))
    return result


def copy_for_user(weight: Any, ctx: mx.Context | None) -> nd.NDArray:
    """`materialize`, guarded against writes. Inside a forward pass, nobody writes to a weight."""
    copy = copies.wrap(materialize(weight.slice, ctx), weight)
    in_forward = autograd.is_recording() or getattr(_region, "built", None) is not None
    if not in_forward and arrays.is_host(copy.ctx):
        copy.watch()
        weight.slice.copies[id(copy)] = copy
    return copy


def regenerate(function: Function) -> Function:
    """Decorate a Block's `forward`, so that its weights are rebuilt in backward and not kept.

    The memory of every `weight.data()` made inside is released when the function returns, and is
    filled again when the gradient of its results arrives. Nothing is computed twice, so dropout
    and BatchNorm inside behave as usual.

    Everything that depends on those weights must leave through the return value: an NDArray, or
    lists, tuples and dicts of them. Arrays computed from a weight, such as `w.T`, are activations,
    and autograd keeps them as usual.

    >>> import gluon_seeded as gs
    >>> class Project(mx.gluon.Block):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.weight = gs.get_weight(self.params, "weight", (512, 512))
    ...
    ...     @gs.regenerate
    ...     def forward(self, x):
    ...         return nd.dot(x, self.weight.data(x.ctx))
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return regenerating(functools.partial(function, *args, **kwargs))

    return cast(Function, wrapper)


def regenerating(call: Callable[[], Any], is_safe: Callable[[], bool] = lambda: True) -> Any:
    """Make a call under `regenerate`. Afterwards, `is_safe` can still have the weights kept."""
    outer, built = getattr(_region, "built", None), cast(list, [])
    _region.built = built
    try:
        results = call()
    finally:
        _region.built = outer
    if built and autograd.is_recording():
        return _release_until_backward(results, built) if is_safe() else results
    for _, array in built:
        arrays.writable(array)  # or Python runs ahead, and builds every layer's weight at once
    return results


def _release_until_backward(results: Any, built: list[tuple[Slice, nd.NDArray]]) -> Any:
    found: list[nd.NDArray] = []
    map_arrays(results, found.append)
    if not found:
        raise TypeError(f"A function under gs.regenerate must return NDArrays, not {results!r}")
    # Copies, since a result may be a view of a weight.
    with autograd.pause():
        outputs = [array.detach().copy() for array in found]
    buffers = [(owner, arrays.writable(array)) for owner, array in built]
    for _, values in buffers:
        memory.discard(values)
        values.flat[0] = np.nan  # a use that escaped the function must not pass unnoticed

    def refill(heads: Sequence[np.ndarray], gradients: graph.Gradients) -> None:
        # From here on autograd owns the arrays, and frees each after its last use.
        if sum(values.size for _, values in buffers) > kernels.TILE:
            memory.release_freed()  # or the layers after this one stay resident
        while buffers:
            owner, values = buffers.pop()
            kernels.rows(owner.matrix, slice(0, owner.matrix.rows), values)
        for head, gradient in zip(heads, gradients):
            if gradient is not None:
                gradient[...] = head

    graph.record(found, outputs, refill)
    gated = (graph.dense_gradient(array, array.shape) for array in outputs)
    return map_arrays(results, lambda _: arrays.flavoured(next(gated)))


def map_arrays(tree: Any, function: Callable[[nd.NDArray], Any]) -> Any:
    """The same lists, tuples and dicts, with a function of each NDArray in them."""
    if isinstance(tree, nd.NDArray):
        return function(tree.as_nd_ndarray())
    if isinstance(tree, dict):
        return {key: map_arrays(value, function) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_arrays(item, function) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return tree
