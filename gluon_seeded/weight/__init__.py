"""`SeededWeight`, the package's one abstraction."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, ParameterDict

from .._mx import blocks
from .parameter import SeededWeight
from .settings import Settings

__all__ = ["SeededWeight", "get_weight"]


def get_weight(
    params: ParameterDict,
    name: str,
    shape: int | tuple[int, ...],
    init: Any = None,
    budget: float | None = None,
    seed: int | None = None,
    track: Any = None,
) -> SeededWeight:
    """Make a seeded weight in a Block's `params`, or return the one shared under that name.

    Args:
        params: The Block's `self.params`.
        name: The weight's name, without the Block's prefix.
        shape: An extent of 0 is unknown, until `weight.complete_shape` is called.
        init: A stock initializer or its name. The default is the one given to `initialize`.
        budget: How many values are tracked: a float is a share, an int a count. The default is
            5%, and at least 1,024 values.
        seed: An int below 2^64. The default is drawn from MXNet's generator at `initialize`.
        track: A NumPy index or a boolean mask, to pin the positions instead of giving a budget.

    >>> import numpy as np
    >>> w = get_weight(ParameterDict(), "weight", (2, 3), track=np.s_[0, :])
    >>> w.initialize()
    >>> w.indices
    array([0, 1, 2])
    """
    full_name = params.prefix + name
    settings = Settings.parse(full_name, name, budget, seed, track)
    existing = blocks.find(params, full_name)
    if existing is None:
        weight = SeededWeight(full_name, shape, init, settings)
        params.update({full_name: weight})
        return weight
    weight = share(existing, settings)
    if init is not None and weight.init is not None:
        theirs = mx.init.create(weight.init)
        if mx.init.create(init) != theirs:
            raise ValueError(f"{full_name} is shared, and its owner's init is {theirs.dumps()}")
    weight.complete_shape((shape,) if isinstance(shape, int) else shape)
    weight.init = weight.init or init
    return weight


def share(param: Parameter, settings: Settings) -> SeededWeight:
    """Check that a Parameter from `params=` can serve a block that asked for `settings`."""
    if not isinstance(param, SeededWeight):
        raise TypeError(
            f"{param.name} is an ordinary Parameter, so a seeded layer cannot share it. "
            "Make its owner a seeded layer too."
        )
    settings.check_shared(param.name, param.settings)
    return param
