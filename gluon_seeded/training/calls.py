"""Calls of an optimizer's update, in the form that `gluon.Trainer` gives them."""

from __future__ import annotations

from typing import Any

from mxnet import nd
from mxnet.optimizer import Optimizer

from . import optimizers


class Calls:
    """One step's updates. An optimizer with an `aggregate_num` gets lists of that many arrays."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._waiting: dict[type, list[tuple[int, nd.NDArray, nd.NDArray, Any]]] = {}

    def add(self, index: int, values: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        """Update an array, now or at the latest in `flush`."""
        if not optimizers.takes_lists(self._optimizer):
            self._optimizer.update_multi_precision(index, values, grad, state)
            return
        batch = self._waiting.setdefault(values.dtype, [])
        batch.append((index, values, grad, state))
        if len(batch) >= self._optimizer.aggregate_num:
            self._send(values.dtype)

    @property
    def is_idle(self) -> bool:
        """Whether every update so far has been sent."""
        return not self._waiting

    def flush(self) -> None:
        for dtype in list(self._waiting):
            self._send(dtype)

    def _send(self, dtype: type) -> None:
        indices, values, grads, states = zip(*self._waiting.pop(dtype))
        self._optimizer.update_multi_precision(indices, values, grads, list(states))
