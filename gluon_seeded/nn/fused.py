"""What the layers that Gluon lacks have in common."""

from __future__ import annotations

from typing import Any

from mxnet import gluon, nd

from .._mx import arrays, layers
from ..tape import Op, Shape, accounts
from .dense import Dense


class Fused(gluon.HybridBlock):
    """A layer that is one op for float32 arrays on the CPU.

    Its `hybrid_forward` also has it in stock operators, for other arrays and for a parent that is
    compiled or exported. It never compiles itself.
    """

    @accounts.owns_its_ops
    def forward(self, x: Any, *args: Any) -> Any:
        if isinstance(x, nd.NDArray):
            return self.hybrid_forward(nd, x, *args, **self._arrays(x))
        return super().forward(x, *args)

    def _arrays(self, x: nd.NDArray) -> dict[str, nd.NDArray]:
        """The values of its Parameters, for this input."""
        return {}


def are_plain(*given: nd.NDArray) -> bool:
    """Whether an op can take these."""
    return all(arrays.is_plain(x) and all(x.shape) for x in given)


def bare_op(block: gluon.Block, shape: Shape) -> Op | None:
    """The op of a seeded Dense layer without an activation, if nobody would miss its call."""
    is_bare = type(block) is Dense and block.act is None and not layers.is_watched(block)
    return block.op(shape, relu=False) if is_bare else None


def classic(x: Any) -> Any:
    """An array or a Symbol as `nd` and `sym` take it, also under `npx.set_np()`."""
    return x.as_nd_ndarray()
