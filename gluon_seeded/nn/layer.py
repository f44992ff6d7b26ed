"""What turns a stock layer class into its seeded twin."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

from mxnet import gluon, nd, symbol

from .._mx import arrays, blocks
from ..core.matrix import fits
from ..weight import SeededWeight, share
from ..weight.parameter import NO_SYMBOLS
from ..weight.settings import Settings, check_dtype

TWINS: dict[type, type[SeededLayer]] = {}
"""The seeded class for each stock one."""

_ARGUMENTS = """

    It takes the stock layer's arguments and, by keyword, `budget`, `seed` and `track`, which
    `gs.get_weight` describes. They apply to each weight matrix. Biases are tracked in full, unless
    a budget of 0 freezes the layer.
    """


class SeededLayer(gluon.HybridBlock):
    """The first base of a seeded layer, whose second is the stock class.

    The stock constructor runs as usual, and allocates nothing. Its Parameters are then swapped for
    seeded weights. So arguments, attributes and names are Gluon's own, and `convert` and `to_dense`
    need only change a block's class.
    """

    stock: ClassVar[type]
    takes_floats: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        stock = cls.__bases__[-1]
        if not stock.__module__.startswith("mxnet."):
            return

        def __init__(
            self: SeededLayer,
            *args: Any,
            budget: float | None = None,
            seed: int | None = None,
            track: Any = None,
            **kwargs: Any,
        ) -> None:
            cls.stock.__init__(self, *args, **kwargs)  # type: ignore[misc]
            self._seed_parameters(budget, seed, track)

        # So that help() and Jupyter show the stock arguments.
        own = list(inspect.signature(__init__).parameters.values())[2:-1]
        theirs = inspect.signature(stock.__init__).parameters.values()  # type: ignore[misc]
        signature = inspect.Signature(sorted([*theirs, *own], key=lambda p: p.kind))
        vars(__init__)["__signature__"] = signature
        cls.__init__ = __init__  # type: ignore[method-assign, assignment]
        cls.__doc__ = (cls.__doc__ or "").rstrip() + _ARGUMENTS
        cls.stock, TWINS[stock] = stock, cls

    @staticmethod
    def unsupported(layer: gluon.Block) -> str | None:
        """Why a layer of the stock class, with these arguments, has no seeded twin."""
        return None

    @staticmethod
    def seeded(param: gluon.Parameter, settings: Settings) -> SeededWeight:
        """The seeded weight that stands in for a stock Parameter."""
        check_dtype(param.name, param.dtype)
        weight = SeededWeight(param.name, param.shape, param.init, settings)
        weight.lr_mult, weight.wd_mult = param.lr_mult, param.wd_mult
        weight.grad_req = param.grad_req
        return weight

    def _seed_parameters(self, budget: Any, seed: Any, track: Any) -> None:
        if reason := self.unsupported(self):
            raise ValueError(f"{self.name}: {reason}")
        replacements = {}
        for part, param in blocks.own_parameters(self).items():
            settings = Settings.parse(self.name, part, budget, seed, track)
            if is_bias(part):
                settings = Settings(0 if budget == 0 else 1.0, settings.seed)
            if not blocks.is_borrowed(self, param):
                replacements[param] = self.seeded(param, settings)
            else:
                share(param, Settings() if is_bias(part) else settings)
        self.adopt(replacements)

    def adopt(self, weights: Mapping[gluon.Parameter, SeededWeight]) -> None:
        """Put seeded weights in the places of the stock Parameters that they stand in for."""
        blocks.replace_parameters(self, weights)

    def forward(self, x: Any, *args: Any) -> Any:
        # HybridBlock.forward would call data() on every weight.
        self._check_input(x, self.takes_floats)
        weights = {
            name: param if isinstance(param, SeededWeight) else param.data(x.ctx)
            for name, param in blocks.own_parameters(self).items()
        }
        with x.ctx:
            return self.hybrid_forward(nd, x, *args, **weights)

    def hybridize(self, active: bool = True, *args: Any, **kwargs: Any) -> None:
        if active:
            raise RuntimeError(f"{self.name}: {NO_SYMBOLS}")
        super().hybridize(False, *args, **kwargs)

    def _check_input(self, x: Any, floating: bool = True) -> None:
        if isinstance(x, symbol.Symbol):
            raise RuntimeError(f"{self.name}: {NO_SYMBOLS}")
        if not isinstance(x, nd.NDArray):
            raise TypeError(f"{self.name}: the input must be an NDArray, not {type(x).__name__}")
        if floating:
            check_dtype(self.name, x.dtype)

    def _fit(self, weight: SeededWeight, shape: Sequence[int], x: nd.NDArray) -> None:
        """Give the weight the shape that input `x` calls for, or say why that cannot be."""
        if min(shape) < 1 or not fits(weight.shape, shape):
            raise ValueError(
                f"{self.name}: an input of shape {x.shape} needs a weight of shape {tuple(shape)}, "
                f"but {weight.name} has shape {weight.shape}"
            )
        weight.complete_shape(shape)

    def _activate(self, y: nd.NDArray) -> nd.NDArray:
        y = arrays.flavoured(y)
        return y if self.act is None else self.act(y)


def is_bias(part: str) -> bool:
    return part.endswith("bias")


def passed_through(stock: ModuleType, replaced: Sequence[str]) -> list[str]:
    """The classes of a Gluon module that ours offers unchanged."""
    classes = [name for name, value in vars(stock).items() if isinstance(value, type)]
    return [name for name in classes if name not in replaced]
