"""`gs.Average` beside a dense average of the same run: LeNet-300-100 at 5%, three MNIST epochs."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from common import load_mnist, print_table

import gluon_seeded as gs
from gluon_seeded.demo.training import accuracy, batches, fit, lenet

import mxnet as mx
from mxnet import gluon, nd


def values(net: gluon.Block) -> list[np.ndarray]:
    return [param.data().asnumpy() for param in net.collect_params().values()]


def distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return float(np.sqrt(sum(np.square(a - b).sum() for a, b in zip(first, second))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/")
    train, test = load_mnist(Path(parser.parse_args().data, "mnist"), False)
    mx.random.seed(0)
    net = gs.convert(lenet(784, 10), 0.05)
    net.initialize(mx.init.Xavier())
    runs = [(gs.Average(net, decay), values(net)) for decay in (0.9, 0.99, 0.999)]

    def update(_: int) -> None:
        now = values(net)
        for average, means in runs:
            average.update()
            for mean, array in zip(means, now):
                mean += (1 - average.decay) * (array - mean)

    # Without total_steps, positions move until the end.
    trainer = gs.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-3}, recipe=gs.Recipe())
    fit(net, trainer, batches(train, 100, 3, 0), update)
    dense, rows = gs.to_dense(net), []
    for average, means in runs:
        for param, mean in zip(dense.collect_params().values(), means):
            param.set_data(nd.array(mean))
        lag = distance(values(net), means)
        with average.applied():
            errors = (f"{100 * (1 - accuracy(each, test)):.2f}" for each in (net, dense))
            rows.append([average.decay, f"{distance(values(net), means) / lag:.1%}", *errors])
    head = ["Decay", "Its distance from the dense average, over the net's own", "Its error, %"]
    print_table([*head, "The dense average's"], rows)
    print(f"The net's own error: {100 * (1 - accuracy(net, test)):.2f}%")
