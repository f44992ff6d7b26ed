from __future__ import annotations

from typing import Any

import numpy as np

import mxnet as mx
from mxnet import gluon, nd

from .._mx import arrays, layers, parameter


class Buffer(layers.SavesWhatPersists, gluon.HybridBlock):
    """An array of your own that is part of a net but does not learn, such as a PCA projection.

    Assign it to an attribute of your Block, and read it with `data(ctx)`. It follows the net
    between contexts, and never reaches the optimizer.

    Args:
        value: An NDArray, or anything that NumPy takes. float64 becomes float32.
        persistent: Whether saved files include it.

    >>> projection = Buffer(np.eye(3), persistent=False)
    >>> projection.initialize()
    >>> projection.data().shape
    (3, 3)
    """

    def __init__(self, value: Any, persistent: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        values = value.asnumpy() if isinstance(value, nd.NDArray) else np.asarray(value)
        if values.dtype == np.float64:
            values = values.astype(np.float32)
        self.value = _Constant(self.params.prefix + "value", np.atleast_1d(values), persistent)
        self.params.update({self.value.name: self.value})

    def data(self, ctx: mx.Context | None = None) -> nd.NDArray:
        """The array, in `ctx`."""
        return self.value.data(ctx)

    def hybrid_forward(self, F: Any, x: Any, value: Any) -> Any:
        """`buffer(x)` is the array in x's context; unlike `data`, it can be hybridized."""
        return value


class _Constant(gluon.Constant):
    def __init__(self, name: str, values: np.ndarray, persistent: bool) -> None:
        super().__init__(name, arrays.flavoured(arrays.from_numpy(values, mx.cpu())))
        self.persistent = persistent

    def data(self, ctx: mx.Context | None = None) -> nd.NDArray:
        # No file initializes a transient buffer, and a net that was only loaded must still work.
        if not self.persistent and not parameter.is_initialized(self):
            return self.value.as_in_context(ctx or mx.current_context())
        return super().data(ctx)

    def reset_ctx(self, ctx: Any) -> None:
        if not self.persistent and not parameter.is_initialized(self):
            self.initialize()
        super().reset_ctx(ctx)
