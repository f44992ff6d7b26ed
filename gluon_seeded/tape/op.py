"""What an operator is: a forward beside its backward, on NumPy arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Callable, Optional

import numpy as np

import mxnet as mx
from mxnet import nd

from .._mx.graph import Gradients
from ..core import Matrix
from ..core.sources import Source
from ..weight.storage import Slice
from .saved import Saved, Value

Shape = tuple[int, ...]
Sources = Sequence[Optional[Source]]


class Call:
    """One run of an op: its weights, and whatever its forward leaves for its backward."""

    slopes: Gradients
    """In backward: the gradients of `vectors`, for the op to fill."""
    after_pass: Callable[[Callable[[], None]], None]
    """In backward: leaves a job until the pass has ended, if that is one of training."""

    def __init__(
        self,
        ctx: mx.Context,
        matrices: Sequence[Matrix],
        vectors: Sequence[np.ndarray],
        learns: Sequence[bool],
        is_recorded: bool,
    ) -> None:
        self.ctx, self.matrices, self.vectors, self.is_recorded = (
            ctx,
            matrices,
            vectors,
            is_recorded,
        )
        self.learns = learns
        """For each weight: in forward whether it may get a gradient, in backward if it does."""
        self.saved = SimpleNamespace()

    def save(self, **values: Value | np.ndarray | Sequence[np.ndarray]) -> None:
        """Keep these in `saved` until backward has run. A `Value` comes back as a `Saved`."""
        for name, value in values.items() if self.is_recorded else ():
            setattr(self.saved, name, value.saved if isinstance(value, Value) else value)


class Op(ABC):
    """An operator for inputs of one shape. It holds settings, and never an activation."""

    shapes: Sequence[Shape]
    """Of its outputs."""
    weights: Sequence[Slice] = ()
    vectors: Sequence[nd.NDArray] = ()
    """The arrays of its ordinary Parameters."""
    batch_last = False
    """Whether its arrays have their first axis moved to the end, which `shapes` does not show."""
    reads_inputs = True
    """False if it has its input in a form of its own, and so forward is given none."""

    @abstractmethod
    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        """Fill `outputs`. It may return a way to remake the only one, for its readers to save."""

    @abstractmethod
    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        """From the outputs' gradients, fill the inputs', and return each learning weight's."""
