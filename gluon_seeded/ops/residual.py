"""relu(body(x) + shortcut(x)), as one series of stages: one branch waits while the other runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..core.sources import Source
from .stages import Backward, Operands, Stage
from .window import Shape


def residual(shape: Shape, body: Sequence[Stage], shortcut: Sequence[Stage]) -> list[Stage]:
    """Both branches take an input of this shape, and give one shape. `shortcut` may be empty."""
    waiting, batch_last = _Waiting(), body[-1].batch_last
    fork, swap = (Stage(shape, f, batch_last=batch_last) for f in (waiting.fork, waiting.swap))
    join = Stage(body[-1].shape, waiting.join, batch_last=batch_last)
    return [fork, *body, *([swap, *shortcut] if shortcut else []), join]


class _Waiting:
    """The values of the branch that is not running, or on the way back, their gradient."""

    _held: np.ndarray

    def fork(self, given: Operands) -> Backward:
        given.y[...] = self._held = given.x
        return self._merge

    def swap(self, given: Operands) -> Backward:
        given.y[...], self._held = self._held, given.x
        return self._swap_back

    def join(self, given: Operands) -> Backward:
        y = np.add(given.x, self._held, out=given.y)
        np.maximum(y, 0, out=y)
        del self._held

        def backward(_: object, dy: np.ndarray, dx: np.ndarray | None, __: object) -> list[Source]:
            if dx is not None:
                dx[...] = self._held = kernels.passed(dy, y)
            return []

        return backward

    def _swap_back(
        self, _: object, dy: np.ndarray, dx: np.ndarray | None, __: object
    ) -> list[Source]:
        if dx is not None:
            dx[...], self._held = self._held, dy
        return []

    def _merge(self, _: object, dy: np.ndarray, dx: np.ndarray | None, __: object) -> list[Source]:
        if dx is not None:
            np.add(dy, self._held, out=dx)
        del self._held
        return []
