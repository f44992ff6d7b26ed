"""Differentiable operators on seeded weights, each forward beside its backward.

They take and return classic NDArrays, and trust their caller to have checked shapes.
"""

from .cells import Elman, Gru, Lstm
from .convolution import convolution
from .dense import dense
from .embedding import embedding
from .pooling import max_pool
from .recurrence import Cell, recurrence, unstack
from .variational import kl_divergence, variance
from .window import Window

__all__ = [
    "Cell",
    "Elman",
    "Gru",
    "Lstm",
    "Window",
    "convolution",
    "dense",
    "embedding",
    "kl_divergence",
    "max_pool",
    "recurrence",
    "unstack",
    "variance",
]
