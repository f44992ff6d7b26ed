"""Test error against training time, drawn in docs/race.png. Judging is not timed."""

from __future__ import annotations

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Callable, NamedTuple

import nets
import sides
from common import call, load_cifar, load_mnist, print_table, serve
from matplotlib.figure import Figure

import gluon_seeded as gs
from gluon_seeded.demo.training import accuracy, batches

import mxnet as mx
from mxnet import gluon, nd

BATCH, JUDGINGS = 100, 10
COLORS = {"dense": "gray", "narrower": "C2", "seeded": "C0", "faded": "C1"}


class Race(NamedTuple):
    title: str
    build: Callable[[float], gluon.Block]
    budget: float
    epochs: int
    goal: float | None
    """The error in % whose first time is printed. None stands for the dense net's last."""
    sides: tuple[str, ...] = tuple(COLORS)


RACES = {
    "mlp": Race("MNIST, MLP 784-2048-2048-10, 2%", nets.wide_mlp, 0.02, 1, 4.0),
    "lenet5": Race("MNIST, LeNet-5, 5%", nets.lenet5, 0.05, 1, 2.0),
    "cifar": Race(
        "CIFAR-10, ResNet-18, 5%", nets.resnet18, 0.05, 3, None, ("dense", "narrower", "faded")
    ),
}


def run(name: str, side: str, data: str) -> list[tuple[float, float]]:
    race, folder = RACES[name], Path(data, "cifar10" if name == "cifar" else "mnist")
    train, test = load_cifar(folder) if name == "cifar" else load_mnist(folder, False)
    steps, sample = race.epochs * math.ceil(len(train.labels) / BATCH), nd.array(train.images[:1])
    mx.random.seed(0)
    net, recipe = race.build(1), None
    net.infer_shape(sample)
    if side == "narrower":
        net = sides.narrowed(race.build, sample, round(race.budget * sides.count(net)))
    elif side != "dense":
        net, recipe = gs.convert(net, race.budget), gs.Recipe(steps, fade=side == "faded")
    net.initialize(mx.init.Xavier())
    points, start = [], time.perf_counter()

    def judge(step: int) -> None:
        nonlocal start
        if step % (steps // JUDGINGS) == 0:
            seconds = time.perf_counter() - start
            points.append((seconds, 100 * (1 - accuracy(net, test))))
            start = time.perf_counter() - seconds

    stream, options = batches(train, BATCH, race.epochs, 0), {"learning_rate": 1e-3}
    sides.train(
        net, "adam", options, stream, steps, recipe=recipe, tapered=not recipe, after_step=judge
    )
    return points


def cell(points: list[tuple[float, float]], goal: float) -> str:
    first = next((f"{seconds:.1f} s" for seconds, error in points if error <= goal), "never")
    return f"{first}; {points[-1][1]:.2f}% at {points[-1][0]:.1f} s"


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/ and cifar10/")
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    args, rows = parser.parse_args(), []
    figure = Figure((4 * len(args.only), 3), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(args.only), squeeze=False)[0], args.only):
        curves = {side: call(name, side, args.data) for side in RACES[name].sides}
        print(curves, file=sys.stderr, flush=True)
        title, goal = RACES[name].title, RACES[name].goal or curves["dense"][-1][1]
        cells = (cell(curves[side], goal) if side in curves else "" for side in COLORS)
        rows.append([title, f"{goal:.2f}%", *cells])
        for side, points in curves.items():
            ax.plot(*zip(*points), "o-", color=COLORS[side], label=side, markersize=3)
        ax.set(title=title, xlabel="seconds of training", ylabel="test error, %")
        ax.set(xlim=0, ylim=(0, min(3 * goal, 70)))
        ax.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / "race.png", dpi=100)
    print_table(["Time to the goal; last error", "Goal", *map(str.title, COLORS)], rows)
