"""`gluon.nn`, with twins in the place of the layers that have a weight matrix, and a few more."""

from typing import Any

from mxnet.gluon import nn as _stock

from .activation import Activation
from .attention import Attention, KeyValueCache
from .buffer import Buffer
from .chain import chain
from .convolution import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose
from .dense import Dense
from .embedding import Embedding
from .gating import GatedActivation
from .head import cross_entropy
from .layer import passed_through
from .normalization import BatchNorm, LayerNorm, RMSNorm
from .pooling import MaxPool1D, MaxPool2D, MaxPool3D
from .sequential import HybridSequential, Sequential
from .variational import VariationalDense

__all__ = [
    "Activation",
    "Attention",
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
    "GatedActivation",
    "HybridSequential",
    "KeyValueCache",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "RMSNorm",
    "Sequential",
    "VariationalDense",
    "chain",
    "cross_entropy",
]
__all__ += passed_through(_stock, __all__)


def __getattr__(name: str) -> Any:
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return __all__
