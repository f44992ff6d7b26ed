"""MKLDNN's blocked layout, on which stock pooling is several times faster than on a plain one."""

from __future__ import annotations

import functools

import mxnet as mx
from mxnet import autograd, gluon, nd

from . import blocks

_WORTHWHILE = range(1 << 16, 1 << 22)  # fewer values do not repay an operator, nor more a copy


def note_pooled(net: gluon.Block) -> None:
    """Set `is_pooled` on each layer whose output a Sequential hands to a pooling layer."""
    for _, parent in blocks.walk(net):
        if isinstance(parent, (gluon.nn.Sequential, gluon.nn.HybridSequential)):
            children = [c for c in parent._children.values() if type(c) is not gluon.nn.Activation]
            for layer, successor in zip(children, children[1:]):
                if hasattr(layer, "is_pooled"):
                    layer.is_pooled = isinstance(successor, gluon.nn.conv_layers._Pooling)


def blocked(images: nd.NDArray) -> nd.NDArray:
    """The same values, not recorded. Only a convolution chooses this layout, so here is one."""
    shape = images.shape
    if len(shape) != 4 or images.size not in _WORTHWHILE or not _has_mkldnn():
        return images
    sizes = {"kernel": (1, 1), "num_filter": shape[1], "num_group": shape[1]}
    with autograd.pause(train_mode=True):  # in predict mode it would reorder the shared weight
        return nd.Convolution(images, _ones(shape[1], images.ctx), no_bias=True, **sizes)


@functools.cache
def _has_mkldnn() -> bool:
    return mx.runtime.Features().is_enabled("MKLDNN")


@functools.cache
def _ones(channels: int, ctx: mx.Context) -> nd.NDArray:
    return nd.ones((channels, 1, 1, 1), ctx)
