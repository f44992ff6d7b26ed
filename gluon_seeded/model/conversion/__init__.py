"""Whole nets, from stock layers to seeded ones and back."""

from .budget import set_budget
from .convert import convert
from .pretrained import base_only
from .to_dense import to_dense

__all__ = ["base_only", "convert", "set_budget", "to_dense"]
