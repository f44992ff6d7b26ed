"""A plain Gluon training loop, which serves seeded and stock nets alike."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Callable

import numpy as np

from mxnet import autograd, gluon, nd

from .data import Split


def mlp(*sizes: int) -> gluon.nn.HybridSequential:
    """Stock Dense layers with ReLUs between them. The first size is the input's."""
    net = gluon.nn.HybridSequential()
    for number, (inputs, units) in enumerate(zip(sizes, sizes[1:]), 2):
        net.add(gluon.nn.Dense(units, "relu" if number < len(sizes) else None, in_units=inputs))
    return net


def lenet(features: int, classes: int) -> gluon.nn.HybridSequential:
    """LeNet-300-100"""
    return mlp(features, 300, 100, classes)


def batches(data: Split, size: int, epochs: int, seed: int) -> Iterator[Split]:
    rng = np.random.default_rng(seed)
    for _ in range(epochs):
        order = rng.permutation(len(data.labels))
        for at in range(0, len(order), size):
            chosen = order[at : at + size]
            yield Split(data.images[chosen], data.labels[chosen])


def fit(
    net: gluon.Block,
    trainer: gluon.Trainer,
    data: Iterable[Split],
    after_step: Callable[[int], object] = lambda step: None,
) -> float:
    """Train a classifier, and return the mean seconds per step."""
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    seconds = []
    for step, batch in enumerate(data, 1):
        images, labels = nd.array(batch.images), nd.array(batch.labels)
        start = time.perf_counter()
        with autograd.record():
            loss = loss_function(net(images), labels)
        loss.backward()
        trainer.step(len(images))
        nd.waitall()
        seconds.append(time.perf_counter() - start)
        after_step(step)
    return float(np.mean(seconds))


def accuracy(net: gluon.Block, data: Split) -> float:
    hits = (
        (net(nd.array(batch.images)).argmax(1).asnumpy() == batch.labels).sum()
        for batch in batches(data, 500, 1, 0)
    )
    return float(sum(hits) / len(data.labels))
