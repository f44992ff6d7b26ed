"""One side of the demo: a wide MLP that is trained and measured in a process of its own."""

from __future__ import annotations

import math
import resource
from typing import NamedTuple

from tqdm import tqdm

import mxnet as mx
from mxnet import gluon

from .. import Recipe, Trainer, convert, summary
from .._mx import memory
from .data import Split
from .training import accuracy, batches, fit, mlp

BATCH, RATE = 50, 0.001


class Result(NamedTuple):
    accuracy: float
    megabytes: float
    """The peak of resident memory, over that after importing."""
    seconds: float
    """Of a step."""
    values: int


def run(
    sizes: list[int], budget: float | None, train: Split, test: Split, epochs: int, seed: int
) -> Result:
    """Without a budget, the net stays stock, and is compiled with static memory."""
    before, net = _peak_megabytes(), mlp(*sizes)
    steps = epochs * math.ceil(len(train.labels) / BATCH)
    mx.random.seed(seed)
    if budget is not None:
        convert(net, budget)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    options = {"lr_scheduler": mx.lr_scheduler.CosineScheduler(steps, RATE), "learning_rate": RATE}
    if budget is None:
        trainer = gluon.Trainer(net.collect_params(), "adam", options)
    else:
        trainer = Trainer(net.collect_params(), "adam", options, recipe=Recipe(steps))
    stream = batches(train, BATCH, epochs, seed)
    seconds = fit(net, trainer, tqdm(stream, "stock " if budget is None else "seeded", steps))
    megabytes, report = _peak_megabytes() - before, summary(net)
    values = report.stored_values + sum(row.values for row in report.ordinary)
    return Result(accuracy(net, test), megabytes, seconds, values)


def _peak_megabytes() -> float:
    # On Linux, getrusage would start from the parent's peak. On macOS it counts bytes.
    return (memory.peak() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**20
