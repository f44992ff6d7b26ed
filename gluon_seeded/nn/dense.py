from __future__ import annotations

import math
from typing import Any

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers
from ..ops.normalization import RELU
from ..tape import Op, Shape
from ..weight import SeededWeight
from . import resizing
from .activation import bounds_of
from .layer import SeededLayer, on_weights


class Dense(SeededLayer, gluon.nn.Dense):
    """`gluon.nn.Dense` with a seeded (units, in_units) weight.

    >>> layer = Dense(300, activation="relu", budget=0.01)
    >>> layer.initialize()
    >>> layer(nd.ones((8, 784))).shape
    (8, 300)
    >>> layer.weight.delta.shape
    (2352,)
    """

    @on_weights(inputs=1)
    def hybrid_forward(
        self, F: Any, x: nd.NDArray, weight: SeededWeight, bias: SeededWeight | None = None
    ) -> nd.NDArray:
        self._fit_features(x, weight)
        relu = bounds_of(self.act) is RELU
        slices = weight.slice, bias and bias.slice
        y = ops.dense(x.as_nd_ndarray(), *slices, layers.flattens(self), relu, matrix=True)
        return arrays.flavoured(y) if relu else self._activate(y)

    def resize(self, units: int, vectors: resizing.Vectors = None) -> None:
        """Grow to so many outputs, as `Embedding.resize` grows a table. The bias grows too."""
        resizing.resize(self, units, vectors)

    def op(self, shape: Shape, relu: bool) -> Op | None:
        """The layer without its activation, or None if it must be called for this input."""
        if not self._takes(self._weight_shape(shape)):
            return None
        slices = self.weight.slice, self.bias and self.bias.slice
        return ops.Dense(shape, *slices, layers.flattens(self), relu)

    def _weight_shape(self, shape: Shape) -> tuple[int, int]:
        features = math.prod(shape[1:] if layers.flattens(self) else shape[-1:])
        return layers.units(self), features if shape else 0

    def _fit_features(self, x: nd.NDArray, *weights: SeededWeight) -> None:
        self._check_input(x)
        for weight in weights:
            self._fit(weight, self._weight_shape(x.shape), x)
