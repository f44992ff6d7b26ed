"""A Parameter that is initialized but has not run yet, as plain data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import gluon

from .._mx import parameter
from ..core import Matrix
from . import initializers
from .parameter import SeededWeight
from .settings import Settings, check_budget, check_seed


class Deferred(NamedTuple):
    """All that decides a seeded weight's first values but its shape. JSON can hold it."""

    shape: tuple[int, ...]
    init: str | None
    """A computable initializer, as it dumps itself. For any other, the net's own is used."""
    seed: int | None = None
    """None for an ordinary Parameter, whose values MXNet will draw afresh."""
    budget: int | float | None = None
    spare_small: bool = False

    @classmethod
    def of(cls, param: gluon.Parameter) -> Deferred:
        asked, shape = parameter.pending(param), tuple(max(n, 0) for n in param.shape or ())
        assert asked is not None
        init = initializers.dumps(asked.init)
        if not isinstance(param, SeededWeight):
            return cls(shape, init)
        return cls(shape, init, param.seed, param.settings.budget, param.settings.spare_small)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Deferred:
        """Check what a file says."""
        shape, init, seed, budget, spare_small = cls(**fields)
        if not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"its shape {shape} is invalid")
        if init is not None:
            initializers.loads(init)
        seed = None if seed is None else check_seed("its weight", seed)
        budget = budget if budget in (None, 1) else check_budget("its weight", budget)
        return cls(tuple(shape), init, seed, budget, bool(spare_small))

    @property
    def seeded(self) -> bool:
        return self.seed is not None

    def settled(self, param: gluon.Parameter) -> Deferred | Matrix:
        """The first values, if the Parameter that is to take this knows its shape."""
        if self.seed is None or not param.has_shape:
            return self
        asked = self._pending(param, [])
        return initializers.first(param.name, param.shape, self._settings(param), self.seed, asked)

    def give_to(self, param: gluon.Parameter, contexts: list[mx.Context]) -> None:
        asked = self._pending(param, contexts)
        if self.seed is None:
            param.initialize(*asked, force_reinit=True)
        else:
            param.seed, param.settings = self.seed, self._settings(param)
            parameter.defer(param, asked)

    def _settings(self, weight: SeededWeight) -> Settings:
        if weight.settings.track is not None and self.budget is None:
            return weight.settings
        return replace(
            weight.settings, budget=self.budget, spare_small=self.spare_small, track=None
        )

    def _pending(self, param: gluon.Parameter, contexts: list[mx.Context]) -> parameter.Pending:
        own = parameter.pending(param) or parameter.Pending(param.init, [], mx.init.Uniform())
        init = (
            (own.init or own.default_init) if self.init is None else initializers.loads(self.init)
        )
        return parameter.Pending(init, contexts, own.default_init)
