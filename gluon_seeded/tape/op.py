"""What an operator is: a forward beside its backward, on NumPy arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Callable, Optional, Union

import numpy as np

import mxnet as mx
from mxnet import gluon, nd

from .._mx.graph import Gradients
from ..core import Matrix
from ..core.sources import Source
from ..weight.storage import Slice
from . import accounts, compression
from .saved import Saved, Value

Shape = tuple[int, ...]
Sources = Sequence[Optional[Source]]
Savable = Union[Value, Saved, np.ndarray, Sequence[np.ndarray]]


class Call:
    """One run of an op: its weights, and whatever its forward leaves for its backward."""

    slopes: Gradients
    """In backward: the gradients of `vectors`, for the op to fill."""
    is_final: bool
    """In backward: whether it will not run again, and so may overwrite what it alone saved."""
    after_pass: Callable[[Callable[[], None]], None]
    """In backward: leaves a job until the pass has ended, if that is one of training."""

    def __init__(
        self,
        ctx: mx.Context,
        matrices: Sequence[Matrix],
        vectors: Sequence[np.ndarray],
        learns: Sequence[bool],
        is_recorded: bool,
        layer: gluon.Block | None,
    ) -> None:
        self.ctx, self.matrices, self.vectors = ctx, matrices, vectors
        self.is_recorded, self._layer = is_recorded, layer
        self.compresses = is_recorded and compression.bits_of(layer) < 32
        self.learns = learns
        """For each weight: in forward whether it may get a gradient, in backward if it does."""
        self.saved = SimpleNamespace()

    def save(self, **values: Savable) -> None:
        """Keep these in `saved` until backward has run.

        A `Value` comes back as a `Saved`, which may be compressed. The rest comes back as it is.
        """
        if not self.is_recorded:
            return
        forms = {name: self._form(value) for name, value in values.items()}
        vars(self.saved).update(forms)
        if self._layer is not None:
            accounts.charge(self._layer, sum(map(_claim, forms.values())))

    def _form(self, value: Savable) -> object:
        if not isinstance(value, Value):
            return value
        if not self.compresses:
            return value.saved
        learned = [*(w.delta for w in self.matrices), *self.vectors]
        return compression.compressed(value, self._layer, learned)


def _claim(form: Any) -> int:
    if isinstance(form, Saved):
        return form.claim()
    return form.nbytes if isinstance(form, np.ndarray) else sum(map(_claim, form))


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
    layer: gluon.Block | None = None
    """The layer that it stands for, if that is not the one that is being called."""

    @abstractmethod
    def forward(
        self, call: Call, inputs: Sequence[Value], outputs: Sequence[np.ndarray]
    ) -> Saved | None:
        """Fill `outputs`. It may return a way to remake the only one, for its readers to save."""

    @abstractmethod
    def backward(self, call: Call, heads: Sequence[np.ndarray], gradients: Gradients) -> Sources:
        """From the outputs' gradients, fill the inputs', and return each learning weight's."""
