"""How operators join autograd's graph, and what is kept between forward and backward."""

from .node import run
from .op import Call, Gradients, Op, Shape, Sources
from .saved import Remade, Saved, Value

__all__ = ["Call", "Gradients", "Op", "Remade", "Saved", "Shape", "Sources", "Value", "run"]
