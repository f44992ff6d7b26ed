"""Pictures of what is tracked. They need matplotlib, which the `plot` extra installs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .kernels import TILE, spans
from .model.summary import Summary
from .weight import SeededWeight

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def positions(weight: SeededWeight, ax: Axes | None = None, *, bins: int = 200) -> Axes:
    """Draw where a weight's tracked positions lie, as the share tracked in each patch of it.

    The weight is shown as a matrix of `shape[0]` rows, in at most `bins` patches each way. It is
    never built, so it may have any size.
    """
    if bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins}")
    w = weight.slice.matrix
    height, width = min(bins, w.rows), min(bins, w.cols)
    areas = np.outer(_patch_sizes(w.rows, height), _patch_sizes(w.cols, width))
    counts = areas if w.positions is None else np.zeros_like(areas)
    for part in spans(0, 0 if w.positions is None else len(w.positions), TILE):
        assert w.positions is not None
        rows, cols = np.divmod(w.positions[part].astype(np.int64), w.cols)
        np.add.at(counts, (rows * height // w.rows, cols * width // w.cols), 1)

    ax = _axes(ax)
    image = ax.imshow(
        100 * counts / areas,
        extent=(0, w.cols, w.rows, 0),
        aspect="auto",
        interpolation="nearest",
        cmap="Blues",
        vmin=0,
    )
    ax.figure.colorbar(image, ax=ax, label="% tracked")
    ax.set(xlabel="column", ylabel="row")
    ax.set_title(_literal(f"{weight.name}: {len(w.delta):,} of {w.size:,} tracked"))
    return ax


def budgets(
    history: Sequence[Summary], ax: Axes | None = None, *, steps: Sequence[float] | None = None
) -> Axes:
    """Draw how the budget moved between weights, from `gs.summary(net)` taken now and then.

    `steps` says when each summary was taken. Weights that are always tracked in full are left out.
    """
    if not history:
        raise ValueError("history is empty; append gs.summary(net) to it during training")
    series = {
        _literal(rows[0].name): [row.stored_values for row in rows]
        for rows in zip(*(report.seeded for report in history))
        if any(row.stored_values < row.dense_values for row in rows)
    }
    ax = _axes(ax)
    if series:
        areas = ax.stackplot(range(len(history)) if steps is None else steps, *series.values())
        ax.legend(areas[::-1], list(series)[::-1], loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set(xlabel="summary" if steps is None else "step", ylabel="tracked values")
    ax.margins(0)
    return ax


def _patch_sizes(extent: int, patches: int) -> np.ndarray:
    return np.diff(-(-np.arange(patches + 1) * extent // patches))


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads a name as mathematics


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install gluon_seeded's extra `plot`") from error
    return pyplot.subplots(layout="constrained")[1]
