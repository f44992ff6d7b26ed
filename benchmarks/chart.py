"""Draw the README's chart, docs/headline.png, from the tables of docs/benchmarks.md."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


if __name__ == "__main__":
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    figure = Figure(figsize=(10, 3), layout="constrained")
    *bars, error = figure.subplots(1, 3, width_ratios=[1, 1, 1.3])

    wide = [row for row in rows if row[0].startswith("4 x Dense 4096")]
    for ax, row, label in zip(bars, wide, ("ms per step", "peak memory, MB")):
        values = [number(row[1]) / ratio for ratio in (number(row[2]), number(row[3]), 1)]
        drawn = ax.bar(["seeded", "faded", "Gluon"], values, color=["C0", "C1", "gray"])
        ax.bar_label(drawn, fmt="%.0f")
        ax.set(title="4 x Dense 4096, 1% tracked", ylabel=label, ymargin=0.12)

    lenet = [row for row in rows if row[0] == "LeNet-300-100" and len(row) == 7]
    for column, side in enumerate(("seeded", "narrower dense", "pruned"), 3):
        error.plot(
            *zip(*((number(row[1]), number(row[column])) for row in lenet)), "o-", label=side
        )
    error.axhline(number(lenet[0][6]), color="gray", linestyle="--", label="dense, 266,610")
    error.set(
        title="LeNet-300-100 on MNIST", xlabel="stored values", ylabel="test error, %", ylim=(0, 7)
    )
    error.legend()
    figure.savefig(DOCS / "headline.png", dpi=110)
