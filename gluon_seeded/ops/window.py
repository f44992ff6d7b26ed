"""A convolution's window, which makes it a matrix product with a strided view of the image."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from ..tape import Shape, buffers

TABLE = 1 << 20
"""The most entries of a `pixel_table`."""


def planes(shape: Shape, batch_last: bool = False) -> Shape:
    """Images of this shape as three axes, of which the middle one is the channels."""
    pixels = math.prod(shape[2:])
    return (1, shape[1], pixels * shape[0]) if batch_last else (*shape[:2], pixels)


class Window(NamedTuple):
    """The window's places form a *grid* on an *image*: the output and input of a convolution."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilate: Shape
    groups: int
    channels_last: bool
    """Of the weight. Arrays here always have channels first."""

    def grid_of(self, image: Shape) -> Shape:
        axes = zip(image, self.kernel, self.stride, self.pad, self.dilate)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)

    def image_of(self, grid: Shape, extra: Shape) -> Shape:
        axes = zip(grid, self.kernel, self.stride, self.pad, self.dilate, extra)
        return tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, k, s, p, d, e in axes)


class Unfolding(NamedTuple):
    """How images of one shape meet the kernels."""

    batch_last: bool
    """Whether images and grids must come so, because their lines are too short to copy quickly."""
    padded: Shape
    inside: tuple
    """The index of the image in the padded array."""
    shape: Shape
    strides: Shape
    """Of the view with a row for each column of the weight, and a column for each place."""
    taps: int
    """How many consecutive rows of that view may share pixels, or 0 if none do."""
    is_padded: bool
    is_covered: bool
    """Whether each pixel is in the view exactly once."""

    def pad(self, image: np.ndarray) -> np.ndarray:
        """This is the image itself if that needs no padding, or has it already."""
        if not self.is_padded or image.shape == self.padded:
            return image
        padded = buffers.empty(self.padded)
        padded[self.inside] = image
        for axis, span in enumerate(self.inside):
            for edge in (slice(span.start), slice(span.stop, None)) if span.start else ():
                padded[(slice(None),) * axis + (edge,)] = 0
        return padded

    def unfolded(self, padded: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, np.float32, padded, 0, self.strides if padded.size else None)

    def by_channel(self, grid: np.ndarray) -> np.ndarray:
        return grid if self.batch_last else grid.swapaxes(0, 1)


@functools.lru_cache(maxsize=1024)
def unfolding(window: Window, image: Shape, grid: Shape) -> Unfolding:
    """`image` is a whole shape, with its batch and channels, and `grid` only the places."""
    batch, channels, *space = image
    padded = [n + 2 * p for n, p in zip(space, window.pad)]
    taps = math.prod(window.kernel)
    is_pointwise = taps == 1 and tuple(padded) == grid
    batch_last = math.prod(grid) < min(16, batch) if is_pointwise else grid[-1] < min(32, batch)

    whole = (channels, *padded, batch) if batch_last else (batch, channels, *padded)
    steps = [4 * math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    example, channel, *pixel = [steps[-1], *steps[:-1]] if batch_last else steps
    offsets = [(k, d * step) for k, d, step in zip(window.kernel, window.dilate, pixel)]
    places = [(n, s * step) for n, s, step in zip(grid, window.stride, pixel)]
    inner = channels // window.groups
    if window.channels_last:
        rows = [(window.groups, inner * channel), *offsets, (inner, channel)]
    else:
        rows = [(channels, channel), *offsets]
    columns = [*places, (batch, example)] if batch_last else [(batch, example), *places]
    shape, strides = zip(*rows, *columns)

    inside = tuple(slice(p, p + n) for p, n in zip(window.pad, space))
    inside = (slice(None),) * (1 if batch_last else 2) + inside
    together = 0 if taps == 1 else taps * inner if window.channels_last else taps
    return Unfolding(
        batch_last, whole, inside, shape, strides, together, any(window.pad), is_pointwise
    )


@functools.lru_cache(maxsize=64)
def pixel_table(window: Window, space: Shape, grid: Shape) -> np.ndarray:
    """The pixel under each tap at each place. Outside the image it is the one past the last."""
    pixels = np.zeros((1, 1), np.int32)
    is_inside = np.ones((1, 1), bool)
    for extent, places, size, stride, pad, dilate in zip(space, grid, *window[:4]):
        line = np.add.outer(stride * np.arange(places) - pad, dilate * np.arange(size))
        shape = len(pixels) * places, -1
        pixels = (extent * pixels[:, None, :, None] + line[:, None, :]).reshape(shape)
        is_on_line = (line >= 0) & (line < extent)
        is_inside = (is_inside[:, None, :, None] & is_on_line[:, None, :]).reshape(shape)
    return np.where(is_inside, pixels, math.prod(space)).astype(np.int32)
