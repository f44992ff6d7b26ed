"""Layers that take their size from a fine-tune: a head for other classes, or a longer table."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mxnet import gluon
from mxnet.gluon import Block, Parameter

from .._mx import blocks, layers, parameter
from ..core import Matrix
from ..nn.layer import users_of
from ..weight import SeededWeight


def find(net: Block, values: Mapping[Parameter, object]) -> dict[Parameter, int]:
    """The Parameters that may take another number of rows from a fine-tune's values, with that.

    Each layer that holds one is a Dense or an Embedding, and all its Parameters get as many.
    """
    rows = {
        param: value.shape[0]
        for param, value in values.items()
        if isinstance(value, (Matrix, np.ndarray))
        and param.shape
        and value.shape
        and 0 < param.shape[0] != value.shape[0]
        and not parameter.is_sparse(param)
    }
    for layer in _holders(net, rows):
        is_whole = len({rows.get(param) for param in layer.params.values()}) == 1
        if not (is_whole and isinstance(layer, (gluon.nn.Dense, gluon.nn.Embedding))):
            # A misfit here refuses the load. The others must not be blamed for it.
            rows = {p: n for p, n in rows.items() if p not in set(layer.params.values())}
    return rows if blocks.is_seeded(net) else {}


def apply(net: Block, rows: Mapping[Parameter, int]) -> None:
    """Tell the layers. Their Parameters must be given their values next."""
    for layer in _holders(net, rows):
        layers.set_rows(layer, rows[layer.weight])
    for param, count in rows.items():
        if not isinstance(param, SeededWeight):
            parameter.reshape(param, (count, *param.shape[1:]))
    if rows:
        blocks.clear_graphs(net)


def _holders(net: Block, rows: Mapping[Parameter, int]) -> list[Block]:
    if not rows:
        return []
    outside = [layer for p in rows if isinstance(p, SeededWeight) for layer in users_of(p)]
    inner = blocks.distinct(net, *outside)
    return [block for block in inner if not rows.keys().isdisjoint(block.params.values())]
