"""What a net stores, beside what its dense twin would."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mxnet import gluon

from .._mx import blocks
from ..training import Trainer, optimizers
from ..weight import SeededWeight


class SeededRow(NamedTuple):
    """One seeded weight. The byte counts are those of the arrays that exist now."""

    name: str
    shape: tuple[int, ...]
    dense_values: int
    stored_values: int
    delta_bytes: int
    position_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    dense_bytes: int
    """What stock Gluon would hold: the weight and its gradient in each context, and its state."""


class OrdinaryRow(NamedTuple):
    name: str
    shape: tuple[int, ...]
    values: int
    note: str
    """Why `convert` left it dense."""


@dataclass(frozen=True, repr=False)
class Summary:
    """A report that prints as aligned text, and shows as a table in Jupyter."""

    seeded: list[SeededRow]
    ordinary: list[OrdinaryRow]

    @property
    def dense_values(self) -> int:
        return sum(row.dense_values for row in self.seeded)

    @property
    def stored_values(self) -> int:
        return sum(row.stored_values for row in self.seeded)

    @property
    def stored_bytes(self) -> int:
        """The model's own bytes in memory: deltas and positions."""
        return sum(row.delta_bytes + row.position_bytes for row in self.seeded)

    def __repr__(self) -> str:
        return "\n\n".join([*map(_aligned, self._tables()), self._headline()])

    def _repr_html_(self) -> str:
        return "".join(map(_html, self._tables())) + f"<p>{self._headline()}</p>"

    def _headline(self) -> str:
        share = self.stored_values / max(1, self.dense_values)
        return (
            f"{self.stored_values:,} of {self.dense_values:,} seeded values stored ({share:.2%}), "
            f"in {self.stored_bytes:,} bytes."
        )

    def _tables(self) -> list[list[tuple]]:
        head = "Seeded weight,Shape,Values,Stored,Deltas B,Positions B,Grads B,Optimizer B,Dense B"
        totals = [sum(column) for column in list(zip(*self.seeded))[2:]]
        tables: list[list[tuple]] = []
        if self.seeded:
            tables.append([tuple(head.split(",")), *self.seeded, ("Total", "", *totals)])
        if self.ordinary:
            columns = 4 if any(row.note for row in self.ordinary) else 3
            rows = [("Ordinary Parameter", "Shape", "Values", "Left dense because"), *self.ordinary]
            tables.append([row[:columns] for row in rows])
        return tables


def summary(net: gluon.Block, trainer: Trainer | None = None) -> Summary:
    """Report on a net's seeded weights, and list its ordinary Parameters apart.

    A shared weight counts once. Given the trainer, the report includes optimizer state, which
    exists from the first step on. A seeded weight's shape must be known.

    >>> import gluon_seeded as gs
    >>> layer = gs.nn.Dense(1000, in_units=1000, budget=0.01)
    >>> layer.initialize()
    >>> report = summary(layer)
    >>> report.dense_values, report.stored_values, report.stored_bytes
    (1001000, 11000, 84000)
    """
    seeded, ordinary = [], []
    for param, name in blocks.first_names(net).items():
        if isinstance(param, SeededWeight):
            seeded.append(_row(name, param, trainer))
        else:
            shape = tuple(max(0, n) for n in param.shape or (0,))
            note = getattr(param, "left_dense_because", "")
            ordinary.append(OrdinaryRow(name, shape, math.prod(shape), note))
    return Summary(seeded, ordinary)


def _row(name: str, weight: SeededWeight, trainer: Trainer | None) -> SeededRow:
    size = math.prod(weight.shape)
    if not weight.is_ready:
        if not weight.has_shape:
            raise ValueError(f"summary: the shape of {weight.name} is deferred; run the net once")
        count = weight.settings.count(weight.name, weight.shape)
        return SeededRow(name, weight.shape, size, count, 0, 0, 0, 0, 4 * size)
    stored, w = weight.slice, weight.slice.matrix
    copies = len(stored.contexts) + len(stored.grads)
    state_bytes = 0 if trainer is None else trainer.state_bytes(weight)
    if trainer is not None and state_bytes:
        copies += optimizers.state_count(trainer.optimizer)
    return SeededRow(
        name,
        w.shape,
        size,
        len(stored),
        w.delta.nbytes,
        0 if w.positions is None else w.positions.nbytes,
        sum(grad.size * np.dtype(grad.dtype).itemsize for grad in stored.grads),
        state_bytes,
        4 * size * copies,
    )


def _text(cell: object) -> str:
    if isinstance(cell, tuple):
        return "x".join(str(n or "?") for n in cell)
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def _aligned(table: list[tuple]) -> str:
    widths = [max(len(_text(cell)) for cell in column) for column in zip(*table)]
    sides = [">" if isinstance(cell, int) else "<" for cell in table[1]]
    lines = (zip(map(_text, row), sides, widths) for row in table)
    return "\n".join("  ".join(f"{t:{s}{w}}" for t, s, w in line).rstrip() for line in lines)


def _html(table: list[tuple]) -> str:
    def line(tag: str, row: tuple) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(_text(cell))}</{tag}>' for cell in row)}</tr>"

    body = "".join(line("td", row) for row in table[1:])
    return f"<table><thead>{line('th', table[0])}</thead><tbody>{body}</tbody></table>"
