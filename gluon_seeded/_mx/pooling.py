"""Max pooling layers of converted nets may run another operator."""

from __future__ import annotations

from typing import Any, Callable

from mxnet import gluon, nd
from mxnet.gluon.nn import conv_layers

from . import arrays, blocks
from .patches import wraps

_KINDS = gluon.nn.MaxPool1D, gluon.nn.MaxPool2D, gluon.nn.MaxPool3D


def redirect(operator: Callable[..., nd.NDArray | None]) -> None:
    """Have marked layers try `operator(x, kernel, stride, pad)`, which may decline with None."""

    @wraps(conv_layers._Pooling)
    def forward(stock: Any, layer: gluon.Block, x: Any, *args: Any) -> Any:
        y = None
        if vars(layer).get("_is_redirected") and isinstance(x, nd.NDArray):
            sizes = (tuple(layer._kwargs[name]) for name in ("kernel", "stride", "pad"))
            y = operator(x.as_nd_ndarray(), *sizes)
        return stock(layer, x, *args) if y is None else arrays.flavoured(y)


def mark(net: gluon.Block) -> None:
    """Redirect a net's plain max pooling if its convolutions are all seeded, and else do not."""
    inner = [block for _, block in blocks.walk(net)]
    seeded = {blocks.is_seeded(block) for block in inner if isinstance(block, conv_layers._Conv)}
    for layer in (block for block in inner if type(block) in _KINDS):
        options = layer._kwargs
        is_plain = options["pooling_convention"] == "valid" and options["layout"].startswith("NC")
        layer._is_redirected = is_plain and seeded == {True}
