"""The warning about what `convert` left dense, short enough to be read."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping

from mxnet.gluon import Block, Parameter

from ..._mx import blocks
from ...files.errors import a_few
from ...nn.layer import TWINS

_NAMES, _REASONS = 2, 3


def left_dense(net: Block, reasons: Mapping[Parameter, str]) -> None:
    """Note each reason for `gs.summary`, and warn of the matrices that nobody asked to leave."""
    layers = [block for _, block in blocks.walk(net) if type(block) in TWINS and block.prefix]
    owners = {param: layer for layer in reversed(layers) for param in layer.params.values()}
    surprises, is_seeded = defaultdict(list), blocks.is_seeded(net)
    for param, reason in reasons.items():
        is_news = not is_seeded or reason != getattr(param, "left_dense_because", None)
        param.left_dense_because = reason
        if is_news and "excluded" not in reason and param.grad_req != "null" and is_matrix(param):
            surprises[reason].append(
                param.name + (f" of {owners[param].name}" if param in owners else "")
            )
    groups = sorted(surprises.items(), key=lambda group: -len(group[1]))
    lines = [f"{a_few(names, _NAMES)} ({reason})" for reason, names in groups[:_REASONS]]
    if others := sum(len(names) for _, names in groups[_REASONS:]):
        lines.append(f"{others} more, for other reasons")
    if lines:
        lines = ["convert left these dense; gs.summary(net) lists them all:", *lines]
        warnings.warn("\n  ".join(lines), stacklevel=3)


def is_matrix(param: Parameter) -> bool:
    return sum(n != 1 for n in param.shape or ()) > 1
