"""Differentiable operators on seeded weights, each forward beside its backward.

They take and return classic NDArrays, and trust their caller to have checked shapes.
"""

from .cells import Elman, Gru, Lstm
from .convolution import convolution
from .dense import dense, dense_stage
from .embedding import embedding
from .normalization import batch_norm, layer_norm
from .pooling import max_pool
from .recurrence import Cell, recurrence, unstack
from .residual import residual
from .stages import Stage, reshaping, run
from .variational import kl_divergence, variance
from .window import Window

__all__ = [
    "Cell",
    "Elman",
    "Gru",
    "Lstm",
    "Stage",
    "Window",
    "batch_norm",
    "convolution",
    "dense",
    "dense_stage",
    "embedding",
    "kl_divergence",
    "layer_norm",
    "max_pool",
    "recurrence",
    "reshaping",
    "residual",
    "run",
    "unstack",
    "variance",
]
