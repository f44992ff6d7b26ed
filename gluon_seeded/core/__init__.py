"""A weight as plain values: weight = base(position) + delta. Nothing here knows MXNet."""

from .base import Seeded
from .capture import Capture
from .matrix import MAX_ARRAY, Matrix

__all__ = ["MAX_ARRAY", "Capture", "Matrix", "Seeded"]
