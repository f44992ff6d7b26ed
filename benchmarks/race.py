"""Test error on MNIST against training time, drawn in docs/race.png. Judging is not timed."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import nets
import sides
from common import call, load_mnist, print_table, serve
from matplotlib.figure import Figure

import gluon_seeded as gs
from gluon_seeded.demo.training import accuracy, batches

import mxnet as mx
from mxnet import nd
from mxnet.gluon import nn

STEPS = 600
RACES = {"mlp": ("MLP 784-2048-2048-10, 2%", 0.02, 4.0), "lenet5": ("LeNet-5, 5%", 0.05, 2.0)}
"""A title, a budget, and the error in % whose first time is printed."""


def run(name: str, side: str, data: str) -> list[tuple[float, float]]:
    train, test = load_mnist(Path(data, "mnist"), False)
    mx.random.seed(0)
    wide = nn.Dense(2048, "relu"), nn.Dense(2048, "relu"), nn.Dense(10)
    net = nets.chain(*wide) if name == "mlp" else nets.lenet5(1)
    if side != "dense":
        gs.convert(net, RACES[name][1], sample=nd.array(train.images[:1]))
    net.initialize(mx.init.Xavier())
    points, start = [], time.perf_counter()

    def judge(step: int) -> None:
        nonlocal start
        if step % 60 == 0:
            seconds = time.perf_counter() - start
            points.append((seconds, 100 * (1 - accuracy(net, test))))
            start = time.perf_counter() - seconds

    recipe = None if side == "dense" else gs.Recipe(STEPS, fade=side == "faded")
    stream, options = batches(train, 100, 1, 0), {"learning_rate": 1e-3}
    sides.train(
        net, "adam", options, stream, STEPS, recipe=recipe, tapered=not recipe, after_step=judge
    )
    return points


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/")
    data, figure, rows = parser.parse_args().data, Figure((9, 3), layout="constrained"), []
    for ax, (name, (title, _, goal)) in zip(figure.subplots(1, 2), RACES.items()):
        rows.append([f"{title}: seconds to {goal}%, and last error"])
        for side, color in (("dense", "gray"), ("seeded", "C0"), ("faded", "C1")):
            points = call(name, side, data)
            ax.plot(*zip(*points), "o-", color=color, label=side, markersize=3)
            first = next((f"{seconds:.1f}" for seconds, error in points if error <= goal), "never")
            rows[-1].append(f"{first}, {points[-1][1]:.2f}%")
        ax.set(
            title=title,
            xlabel="seconds of training",
            ylabel="test error, %",
            xlim=0,
            ylim=(0, 3 * goal),
        )
        ax.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / "race.png", dpi=110)
    print_table(["One epoch", "Dense", "Seeded", "Faded"], rows)
