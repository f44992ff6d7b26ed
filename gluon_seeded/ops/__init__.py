"""Differentiable operators on seeded weights, each forward beside its backward.

They take and return classic NDArrays, and trust their caller to have checked shapes.
"""

from .activation import Relu
from .cells import Elman, Gru, Lstm
from .convolution import convolution
from .dense import Dense, dense
from .embedding import embedding
from .layout import Reshape, in_series
from .normalization import BatchNorm, LayerNorm
from .pooling import max_pool
from .recurrence import Cell, recurrence, unstack
from .variational import kl_divergence, variance
from .window import Window

__all__ = [
    "BatchNorm",
    "Cell",
    "Dense",
    "Elman",
    "Gru",
    "LayerNorm",
    "Lstm",
    "Relu",
    "Reshape",
    "Window",
    "convolution",
    "dense",
    "embedding",
    "in_series",
    "kl_divergence",
    "max_pool",
    "recurrence",
    "unstack",
    "variance",
]
