"""`gluon.nn`, with a seeded twin in the place of each layer that has a weight matrix."""

from typing import Any

from mxnet.gluon import nn as _stock

from . import chains  # noqa: F401 (it takes over Sequentials)
from .buffer import Buffer
from .convolution import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose
from .dense import Dense
from .embedding import Embedding
from .layer import passed_through
from .variational import VariationalDense

__all__ = [
    "Buffer",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dense",
    "Embedding",
    "VariationalDense",
]
__all__ += passed_through(_stock, __all__)


def __getattr__(name: str) -> Any:
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return __all__
