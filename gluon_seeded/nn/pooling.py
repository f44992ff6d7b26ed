from __future__ import annotations

import mxnet as mx
from mxnet import gluon

from .. import ops
from .._mx import layers
from ..ops.normalization import Bounds
from ..tape import Op, Shape
from .twin import PlainLayer


class _MaxPool(PlainLayer):
    def op(self, shape: Shape, ctx: mx.Context, batch_last: bool, bounds: Bounds) -> Op | None:
        window = layers.max_pooling(self)
        return window and ops.max_pool(shape, *window, batch_last)


class MaxPool1D(_MaxPool, gluon.nn.MaxPool1D):
    """`gluon.nn.MaxPool1D`, which keeps a byte for each output, and not its input."""


class MaxPool2D(_MaxPool, gluon.nn.MaxPool2D):
    """`gluon.nn.MaxPool2D`, which keeps a byte for each output, and not its input."""


class MaxPool3D(_MaxPool, gluon.nn.MaxPool3D):
    """`gluon.nn.MaxPool3D`, which keeps a byte for each output, and not its input."""
