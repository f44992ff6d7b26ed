"""The operators of a Symbol that have twins, each as the layer that would have made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import Parameter, nn

from .._mx import blocks
from .._mx.symbols import Node
from ..weight import SeededWeight
from .layer import TWINS
from .twin import PLAIN_TWINS

WEIGHTED = "FullyConnected", "Convolution", "Deconvolution", "Embedding"
"""The operators whose inputs are data, a weight, and perhaps a bias."""
_PARTS = "weight", "bias", "gamma", "beta", "running_mean", "running_var"


class _Relu6(gluon.HybridBlock):
    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.clip(x, 0, 6)


def layer_for(node: Node, params: Sequence[Parameter]) -> gluon.Block | None:
    """A block that computes the node from its first input. `params` are its other inputs."""
    if any(isinstance(param, SeededWeight) != (node.op in WEIGHTED) for param in params):
        return None
    if (layer := _stock_layer(node, has_bias=len(params) > 1)) is None:
        return None
    own = blocks.own_parameters(layer)
    blocks.replace_parameters(layer, dict(zip((own[p] for p in _PARTS if p in own), params)))
    layer.__class__ = {**TWINS, **PLAIN_TWINS}.get(type(layer), type(layer))
    return layer


def _stock_layer(node: Node, has_bias: bool) -> gluon.Block | None:
    op, attrs, prefix = node.op, node.attrs, node.name + "_"
    if op == "FullyConnected":
        units, flatten = node.integer("num_hidden"), node.flag("flatten", True)
        return nn.Dense(units, None, has_bias, flatten, prefix=prefix)
    if op == "Embedding":
        return nn.Embedding(node.integer("input_dim"), node.integer("output_dim"), prefix=prefix)
    if op in ("Convolution", "Deconvolution") and not any(node.ints("target_shape")):
        return _convolution(node, has_bias)
    if op == "Pooling" and attrs.get("pool_type", "max") == "max":
        return _max_pooling(node)
    if op == "Activation" and attrs["act_type"] == "relu":
        return nn.Activation("relu", prefix=prefix)
    if op == "Flatten":
        return nn.Flatten(prefix=prefix)
    if op == "clip" and (float(attrs["a_min"]), float(attrs["a_max"])) == (0, 6):
        return None if mx.is_np_array() else _Relu6(prefix=prefix)
    if node.flag("output_mean_var"):
        return None
    if op == "LayerNorm":
        return nn.LayerNorm(node.integer("axis", -1), float(attrs.get("eps", 1e-5)), prefix=prefix)
    if op == "BatchNorm" and not (node.flag("fix_gamma", True) or node.flag("use_global_stats")):
        numbers = float(attrs.get("momentum", 0.9)), float(attrs.get("eps", 1e-3))
        return nn.BatchNorm(node.integer("axis", 1), *numbers, prefix=prefix)
    return None


def _convolution(node: Node, has_bias: bool) -> gluon.Block:
    kernel, is_transposed = node.ints("kernel"), node.op == "Deconvolution"
    layer = getattr(nn, f"Conv{len(kernel)}D" + "Transpose" * is_transposed)
    keys = {"strides": "stride", "padding": "pad", "dilation": "dilate", "output_padding": "adj"}
    options: dict[str, Any] = {name: node.ints(k) for name, k in keys.items() if node.ints(k)}
    if node.attrs.get("layout", "None") != "None":
        options["layout"] = node.attrs["layout"]
    # Its own Parameters are dropped, but it may refuse to leave the input's channels unknown.
    options["groups"] = options["in_channels"] = node.integer("num_group", 1)
    options.update(use_bias=has_bias, prefix=node.name + "_")
    return layer(node.integer("num_filter"), kernel, **options)


def _max_pooling(node: Node) -> gluon.Block | None:
    kernel, rounding = node.ints("kernel"), node.attrs.get("pooling_convention", "valid")
    if node.flag("global_pool") or rounding == "same" or node.attrs.get("layout", "").endswith("C"):
        return None
    window = kernel, node.ints("stride") or 1, node.ints("pad") or 0
    layer = getattr(nn, f"MaxPool{len(kernel)}D")
    return layer(*window, ceil_mode=rounding == "full", prefix=node.name + "_")
