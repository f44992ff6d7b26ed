"""`gluon.nn`, with twins in the place of the layers that have a weight matrix, and a few more."""

from typing import Any

from mxnet.gluon import nn as _stock

from .activation import Activation
from .buffer import Buffer
from .convolution import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose
from .dense import Dense
from .embedding import Embedding
from .layer import passed_through
from .normalization import BatchNorm, LayerNorm
from .pooling import MaxPool1D, MaxPool2D, MaxPool3D
from .sequential import HybridSequential, Sequential
from .variational import VariationalDense

__all__ = [
    "Activation",
    "BatchNorm",
    "Buffer",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dense",
    "Embedding",
    "HybridSequential",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "Sequential",
    "VariationalDense",
]
__all__ += passed_through(_stock, __all__)


def __getattr__(name: str) -> Any:
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return __all__
