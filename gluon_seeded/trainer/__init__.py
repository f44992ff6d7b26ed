"""Slices in, in-place updates out."""

from .trainer import Trainer, state_of

__all__ = ["Trainer", "state_of"]
