"""The stock containers and layers whose calls this package's operators may take over."""

from __future__ import annotations

from typing import Any, Callable

from mxnet import gluon, nd
from mxnet.gluon import nn

from . import blocks
from .layers import MAX_POOLS
from .patches import wraps

_ON_IMAGES = *MAX_POOLS, nn.BatchNorm


def redirect(
    in_turn: Callable[[list[gluon.Block], nd.NDArray], Any],
    alone: Callable[[gluon.Block, nd.NDArray], nd.NDArray | None],
) -> None:
    """`in_turn` runs a Sequential that has seeded layers, and `alone` may run a marked layer."""

    def run_children(stock: Any, net: gluon.Block, *args: Any, **kwargs: Any) -> Any:
        children = blocks.children(net)
        if args and isinstance(args[-1], nd.NDArray) and any(map(_is_twin, children)):
            return in_turn(children, args[-1])
        return stock(net, *args, **kwargs)

    @wraps(nn.Sequential)
    def forward(stock: Any, net: gluon.Block, x: Any) -> Any:
        return run_children(stock, net, x)

    @wraps(nn.HybridSequential)
    def hybrid_forward(stock: Any, net: gluon.Block, F: Any, x: Any) -> Any:
        return run_children(stock, net, F, x)

    for kind in (*_ON_IMAGES, nn.LayerNorm):
        _redirect_layer(kind, alone)


def _redirect_layer(kind: type, alone: Callable[..., nd.NDArray | None]) -> None:
    @wraps(kind)
    def forward(stock: Any, layer: gluon.Block, x: Any, *args: Any) -> Any:
        is_ours = vars(layer).get("_is_redirected") and isinstance(x, nd.NDArray) and not args
        y = alone(layer, x) if is_ours else None
        return stock(layer, x, *args) if y is None else y


def _is_twin(block: gluon.Block) -> bool:
    return type(block).__module__.startswith("gluon_seeded.")


def mark(net: gluon.Block) -> None:
    """Mark a seeded net's pooling and normalization, and unmark those of any other net.

    After a stock convolution, the stock layers for images are the faster ones.
    """
    inner, is_seeded = [block for _, block in blocks.walk(net)], blocks.is_seeded(net)
    convolutions = (block for block in inner if isinstance(block, nn.conv_layers._Conv))
    is_plain = is_seeded and all(map(blocks.is_seeded, convolutions))
    for layer in inner:
        if type(layer) in (*_ON_IMAGES, nn.LayerNorm):
            layer._is_redirected = is_seeded if type(layer) is nn.LayerNorm else is_plain
