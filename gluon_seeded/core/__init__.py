"""A weight as plain values: weight = base(position) + delta. Nothing here knows MXNet."""

from .base import Base
from .capture import Capture
from .matrix import MAX_ARRAY, Matrix
from .seeded import Seeded
from .stored import Stored

__all__ = ["MAX_ARRAY", "Base", "Capture", "Matrix", "Seeded", "Stored"]
