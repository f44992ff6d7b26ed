"""Twins of the stock layers that have no weight to seed, and that keep less for backward."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import mxnet as mx
from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers
from ..ops.normalization import LINEAR, Bounds
from ..tape import Op, Shape, accounts, saved

PLAIN_TWINS: dict[type, type[Twin]] = {}
"""The twin of each such stock class."""


class Twin:
    """The first base of a twin, whose second is the stock class. It adds no attribute."""

    stock: ClassVar[type]

    def __init_subclass__(cls) -> None:
        stock = cls.__bases__[-1]
        if stock.__module__.startswith("mxnet.") and not hasattr(cls, "stock"):
            cls.stock, PLAIN_TWINS[stock] = stock, cls


class PlainLayer(Twin):
    """A twin that is one op."""

    def op(self, shape: Shape, ctx: mx.Context, batch_last: bool, bounds: Bounds) -> Op | None:
        """The layer for this input, or None if only the stock operator can run it.

        `batch_last` is how the op before it leaves the input. `bounds` is an activation to apply
        on the way out, and is given only to a layer that `absorbs` it.
        """
        raise NotImplementedError

    def absorbs(self, bounds: Bounds) -> bool:
        return False

    def repays_a_node(self, shape: Shape) -> bool:
        return saved.is_notable(math.prod(shape))

    @accounts.owns_its_ops
    def forward(self, x: Any, *args: Any) -> Any:
        is_ours = not args and arrays.is_plain(x) and self.repays_a_node(shape := x.shape)
        is_ours = is_ours and all(shape) and layers.runs_stock_code(self) and has_dense_gradient(x)
        if is_ours and (op := self.op(shape, x.ctx, False, LINEAR)):
            return arrays.flavoured(ops.in_series([op], x.as_nd_ndarray(), shape, matrix=True))
        return gluon.HybridBlock.forward(self, x, *args)


def has_dense_gradient(x: nd.NDArray) -> bool:
    """Our nodes write no other kind."""
    return not isinstance(x.grad, nd.sparse.BaseSparseNDArray)
