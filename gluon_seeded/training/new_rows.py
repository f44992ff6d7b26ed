"""Entries for the rows that `resize` has added, where no selection will bring any."""

from __future__ import annotations

from collections.abc import Iterable

from ..core import edits
from ..selection import Fixed, Selection
from ..selection.regrow import table_worth
from ..weight import SeededWeight

_PATIENCE = 1000  # the steps for which new rows may wait for a selection


def give_entries(rule: Selection, step: int, learning: Iterable[SeededWeight]) -> None:
    """Move the least useful entries of the old rows there."""
    for table in (weight for weight in learning if weight.slice.movable):
        w, first = table.slice.matrix, table.allowance.first_new_row
        if first is not None:
            table.allowance = table.allowance._replace(first_new_row=None)
            if any(map(rule.is_due, range(step + 1, step + _PATIENCE))):
                continue
        elif isinstance(rule, Fixed) and w.base.rows is not None:
            # A file does not say which rows are new, but its base ends where they start.
            first, positions = w.base.rows, w.positions
            if first == w.rows or positions is None or positions[-1] >= first * w.cols:
                continue
        else:
            continue
        table.slice.assign(edits.moved_to_rows(w, first, table_worth(w.delta, w.indices // w.cols)))
