"""`gs.convert` and `gs.Recipe` with a dense script's own settings, beside that script's rivals.

Images are judged on MNIST's test set, and text on its last tenth. --validate leaves those out, and
judges on the end of the training data instead.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import nets
import numpy as np
import sides
from common import CORES, call_all, load_mnist, mean_and_spread, print_table, serve

import gluon_seeded as gs
from gluon_seeded.demo.training import accuracy, batches

import mxnet as mx
from mxnet import gluon, nd


class Task(NamedTuple):
    title: str
    budget: float
    steps: int
    optimizer: str
    options: dict[str, Any]


SGD = {"learning_rate": 0.05, "momentum": 0.9, "wd": 1e-4}
TASKS = {
    "mlp": Task("MLP, 5%: error, %", 0.05, 600, "adam", {"learning_rate": 1e-3}),
    "convnet": Task("Convnet, 5%: error, %", 0.05, 1800, "sgd", SGD),
    "lstm": Task("LSTM, 10%: loss", 0.1, 1000, "adam", {"learning_rate": 3e-3}),
    "transformer": Task("Transformer, 10%: loss", 0.1, 1000, "adam", {"learning_rate": 2e-3}),
}
SIDES = ["Seeded", "Dense", "Dense, tapered", "Narrower", "Narrower, 3x rate", "Pruned"]
COMPRESSED = {"Seeded, 8 bits": 8, "Seeded, 4 bits": 4}


def run(name: str, side: str, seed: int, data: str, validate: bool) -> list[float]:
    task, build, is_text = TASKS[name], getattr(nets, name), name in ("lstm", "transformer")
    if is_text:
        text = np.frombuffer(Path(data, "text/tinyshakespeare.txt").read_bytes(), np.uint8)
        ids = np.unique(text, return_inverse=True)[1][: len(text) * 9 // 10 if validate else None]
        train, test = (
            np.lib.stride_tricks.sliding_window_view(part, nets.CONTEXT + 1)
            for part in np.split(ids, [len(ids) * 9 // 10])
        )
        starts = np.random.default_rng(seed).integers(len(train), size=(task.steps, 16))
        stream: Any = ((rows[:, :-1], rows[:, 1:]) for rows in map(train.__getitem__, starts))
        sample = nd.array(train[:1, :-1])
    else:
        train, test = load_mnist(Path(data, "mnist"), validate)
        epochs = task.steps // 600
        task = task._replace(steps=epochs * len(train.labels) // 100)
        stream, sample = batches(train, 100, epochs, seed), nd.array(train.images[:1])

    mx.random.seed(seed)
    net = build(1)
    net.infer_shape(sample)
    values = round(task.budget * sides.count(net))
    if is_seeded := side.startswith("Seeded"):
        gs.convert(net, task.budget)
        gs.compress_activations(net, COMPRESSED.get(side, 32))
    elif side.startswith("Narrower"):
        net = sides.narrowed(build, sample, values)
    net.initialize(mx.init.Xavier())
    rate = task.options["learning_rate"] * (3 if "3x" in side else 1)
    sides.train(
        net,
        task.optimizer,
        {**task.options, "learning_rate": rate},
        stream,
        task.steps,
        recipe=gs.Recipe(task.steps) if is_seeded else None,
        tapered=not is_seeded and side != "Dense",
        pruned_to=values if side == "Pruned" else None,
    )
    if not is_text:
        return [100 * (1 - accuracy(net, test)), sides.count(net)]
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    parts = np.array_split(test[:: nets.CONTEXT], 20)
    losses = [loss(net(nd.array(p[:, :-1])), nd.array(p[:, 1:])).asnumpy() for p in parts]
    return [float(np.concatenate(losses).mean()), sides.count(net)]


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/ and text/tinyshakespeare.txt")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    every = [SIDES[0], *COMPRESSED, *SIDES[1:]]
    parser.add_argument("--sides", nargs="+", choices=every, default=every)
    parser.add_argument("--validate", action="store_true")
    args, rows = parser.parse_args(), []
    for name in args.only:
        chosen = args.sides
        jobs = [(name, side, s, args.data, args.validate) for side in chosen for s in range(3)]
        figures, counts = np.reshape(call_all(jobs, CORES), (len(chosen), 3, 2)).transpose(2, 0, 1)
        digits, sizes = 2 + ("loss" in TASKS[name].title), dict(zip(chosen, counts[:, 0]))
        values = (
            f"{sizes[side]:,.0f}" for side in ("Seeded", "Dense", "Narrower") if side in sizes
        )
        cells = (mean_and_spread(row, digits) for row in figures.tolist())
        rows.append([TASKS[name].title, " / ".join(values), *cells])
    print_table(["Task", "Values: seeded / dense / narrower", *args.sides], rows)
