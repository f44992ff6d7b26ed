from __future__ import annotations

import math
from typing import Any

from mxnet import gluon, nd

from .. import ops
from .._mx import arrays, layers
from ..weight import SeededWeight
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
        shape = self._fit_features(x, weight)
        relu = layers.is_unwatched_relu(self.act)
        y = ops.dense(
            x.as_nd_ndarray(),
            shape,
            weight.slice,
            bias and bias.slice,
            layers.flattens(self),
            relu,
            True,
        )
        return arrays.flavoured(y) if relu else self._activate(y)

    def stage(
        self, shape: tuple[int, ...], relu: bool, weight: SeededWeight, bias: Any = None
    ) -> ops.Stage | None:
        """The layer without its activation, or None if an input of this shape does not fit."""
        if weight.shape != self._weight_shape(shape):
            return None
        return ops.dense_stage(
            shape, weight.slice, bias and bias.slice, layers.flattens(self), relu
        )

    def _weight_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        features = math.prod(shape[1:] if layers.flattens(self) else shape[-1:])
        return layers.units(self), features if shape else 0

    def _fit_features(self, x: nd.NDArray, *weights: SeededWeight) -> tuple[int, ...]:
        self._check_input(x)
        shape = x.shape
        for weight in weights:
            self._fit(weight, self._weight_shape(shape), x)
        return shape
