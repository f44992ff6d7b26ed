"""Activations of the form x * sigmoid(a x + b x^3), such as SiLU and GELU. `curve` is (a, b)."""

from __future__ import annotations

import numpy as np

from .recurrent import sigmoid


def gated(
    x: np.ndarray, other: np.ndarray | None, curve: tuple[float, float], out: np.ndarray
) -> None:
    """out = the activation of x, times `other` if there is one"""
    sigmoid(share := x * (curve[0] + curve[1] * x * x))
    np.multiply(x, share, out=out)
    if other is not None:
        out *= other


def gated_backward(
    x: np.ndarray,
    other: np.ndarray | None,
    curve: tuple[float, float],
    dy: np.ndarray,
    dx: np.ndarray,
    d_other: np.ndarray | None,
) -> None:
    sigmoid(share := x * (curve[0] + curve[1] * x * x))
    dx[:] = dy * share * (1 + x * (1 - share) * (curve[0] + 3 * curve[1] * x * x))
    if other is not None:
        dx *= other
        np.multiply(dy, x * share, out=d_other)
