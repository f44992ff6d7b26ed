"""The trainer: its entries, updates, recipe, reselection, saving and workers."""

from .recipe import Recipe
from .trainer import Trainer, state_of

__all__ = ["Recipe", "Trainer", "state_of"]
