"""Stock initializers as distributions that the generator can compute position by position."""

from __future__ import annotations

import hashlib
import json
import math
import warnings
from typing import Any, cast

import numpy as np

import mxnet as mx
from mxnet import init, nd

from .._mx import arrays
from .._mx.parameter import Pending
from ..core import Base, Matrix, Seeded
from ..files import bases
from ..kernels.generator import CONSTANT, NORMAL, UNIFORM
from . import rebasing
from .settings import Settings

# Matched by exact type, since a subclass may compute anything.
_SUPPORTED = (
    init.Uniform,
    init.Normal,
    init.Xavier,
    init.MSRAPrelu,
    init.Zero,
    init.One,
    init.Constant,
)


def draw_seed() -> int:
    """A seed from MXNet's generator, hashed because its nearby seeds give overlapping streams."""
    draws = nd.random.randint(0, 2**31 - 1, shape=8, dtype="int32", ctx=mx.cpu()).asnumpy()
    return int.from_bytes(hashlib.sha256(draws.tobytes()).digest()[:8], "little")


def first(
    name: str, shape: tuple[int, ...], settings: Settings, seed: int, asked: Pending
) -> Matrix:
    """The values that a weight starts from."""
    count, pinned = settings.count(name, shape), settings.track is not None
    # Gluon calls the net's initializer for every Parameter. A stock one defers to the Parameter's.
    overruled = type(init.create(asked.default_init)).__call__ is not init.Initializer.__call__
    base: Base
    if is_computable(asked.init) and not overruled:
        kind, scale = _distribution(name, asked.init, shape)
        base = Seeded(kind, seed, scale)
    elif count == math.prod(shape):
        return Matrix.dense(_run(name, asked, shape), seed)._replace(pinned=pinned)
    elif (base := rebasing.base_of(name, _run(name, asked, shape), seed, bases.DRAWN)).tensor:
        # The same text for every weight, so that Python shows it once.
        source = type(init.create(asked.default_init if overruled else asked.init)).__name__
        message = f"No seed gives {source}'s values, so seeded weights keep them {rebasing.NOTICE}"
        warnings.warn(message, stacklevel=1)
    positions = settings.positions(seed, count, shape)
    return Matrix(base, shape, positions, np.zeros(count, np.float32), pinned)


def scale_of(initializer: Any, shape: tuple[int, ...]) -> float | None:
    """The scale of the seeded values that an initializer would give, if it would give any."""
    if initializer is None or not is_computable(initializer):
        return None
    try:
        return _distribution("", initializer, shape)[1]
    except ValueError:
        return None


def is_computable(initializer: Any) -> bool:
    """Whether each value can be generated alone."""
    initializer = init.create(initializer)
    if type(initializer) is init.Constant:
        return np.isscalar(initializer.value) and math.isfinite(cast(float, initializer.value))
    return type(initializer) in _SUPPORTED


def dumps(initializer: Any) -> str | None:
    """A computable initializer as JSON, which `loads` reads."""
    if not is_computable(initializer):
        return None
    return json.dumps(_arguments(init.create(initializer)), default=float)


def _arguments(initializer: init.Initializer) -> list[Any]:
    if isinstance(initializer, init.Xavier):
        return ["Xavier", initializer.rnd_type, initializer.factor_type, initializer.magnitude]
    values = [
        vars(initializer)[key] for key in ("scale", "sigma", "value") if key in vars(initializer)
    ]
    return [type(initializer).__name__, *values]


def loads(text: str) -> init.Initializer:
    name, *arguments = json.loads(text)
    initializer = {kind.__name__: kind for kind in _SUPPORTED}[name](*arguments)
    _distribution("its weight", initializer, (1, 1))
    return initializer


def _distribution(name: str, initializer: Any, shape: tuple[int, ...]) -> tuple[int, float]:
    """The kind and scale of a computable initializer."""
    initializer = init.create(initializer)
    if isinstance(initializer, init.Xavier):
        kind, scale = _xavier(name, initializer, shape)
    elif isinstance(initializer, init.Uniform):
        kind, scale = UNIFORM, initializer.scale
    elif isinstance(initializer, init.Normal):
        kind, scale = NORMAL, initializer.sigma
    elif isinstance(initializer, init.Constant):
        kind, scale = CONSTANT, initializer.value
    else:
        kind, scale = CONSTANT, isinstance(initializer, init.One)
    if not abs(scale) <= np.finfo(np.float32).max:
        raise ValueError(f"{name}: its initializer's scale, {scale}, is not a finite float32")
    return kind, float(np.float32(scale))


def _xavier(name: str, xavier: init.Xavier, shape: tuple[int, ...]) -> tuple[int, float]:
    if len(shape) < 2:
        raise ValueError(f"{name}: Xavier needs at least two axes, and the shape is {shape}")
    fan_out, fan_in = (extent * math.prod(shape[2:]) for extent in shape[:2])
    fans = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}
    kinds = {"uniform": UNIFORM, "gaussian": NORMAL}
    if xavier.factor_type not in fans or xavier.rnd_type not in kinds:
        raise ValueError(f"{name}: unknown Xavier mode {xavier.rnd_type!r}, {xavier.factor_type!r}")
    return kinds[xavier.rnd_type], math.sqrt(xavier.magnitude / fans[xavier.factor_type])


def _run(name: str, asked: Pending, shape: tuple[int, ...]) -> np.ndarray:
    """The values of any initializer, called as Gluon calls it."""
    values = arrays.flavoured(nd.zeros(shape, mx.cpu()))
    with mx.autograd.pause():
        init.create(asked.default_init)(init.InitDesc(name, {"__init__": asked.init}), values)
    return values.asnumpy()
