"""An operand that stands for the unfolded view of some images."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol, Union

import numpy as np


class Patches(Protocol):
    """Images and a window of two axes. C's sparse loops read or write the images themselves.

    It may be the input of a product or a gradient, or the output of a transposed product that
    does not unfold it.
    """

    @property
    def by_channel(self) -> np.ndarray:
        """The images without padding, with the channels as the first axis."""

    @property
    def geometry(self) -> np.ndarray:
        """The numbers of c/geometry.h, in int32."""

    @property
    def suits_winograd(self) -> bool:
        """Whether C's dense loops do so too, as c/winograd.h describes."""

    @property
    def size(self) -> int:
        """Of the unfolded view."""

    def unfolded(self) -> np.ndarray:
        """The view, of a padded copy."""

    def folding(self) -> AbstractContextManager[np.ndarray]:
        """The view, of zeros. What is added to it then replaces the images."""


Features = Union[np.ndarray, Patches]


def as_array(x: Features) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.unfolded()
