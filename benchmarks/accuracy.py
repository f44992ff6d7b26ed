"""LeNets on MNIST: test error by budget, beside dense, narrower and gradually pruned nets.

Settings were chosen on the last 10,000 training images, which --validate uses as the test set.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nets
import numpy as np
import sides
from common import CORES, call_all, load_mnist, mean_and_spread, print_table, serve

import gluon_seeded as gs
from gluon_seeded.demo.training import accuracy, batches

import mxnet as mx
from mxnet import nd

BATCH = 100
EPOCHS = {"mlp": 50, "lenet5": 20}
TITLES = {"mlp": "LeNet-300-100", "lenet5": "LeNet-5"}


class Settings(NamedTuple):
    optimizer: str
    rate: float
    smoothing: float
    input_dropout: float
    wd: float = 0.0
    headroom: float = 1
    bits: int | None = None
    """Judge the net as it loads from a file of so many bits a value."""
    delta_decay: float | None = None


def sgd(rate: float, smoothing: float, input_dropout: float, wd: float) -> Settings:
    return Settings("sgd", rate, smoothing, input_dropout, wd)


DENSE = {"mlp": sgd(0.05, 0.1, 0.2, 1e-4), "lenet5": sgd(0.02, 0.1, 0.2, 5e-4)}
SIDES = "seeded", "narrower", "pruned", "dense"
ROWS = {
    ("mlp", 13_300): (
        Settings("adam", 0.003, 0.05, 0.25, headroom=4, delta_decay=0.09),
        sgd(0.05, 0, 0.1, 5e-4),
        sgd(0.1, 0.1, 0.2, 2e-4),
    ),
    ("mlp", 5_300): (
        Settings("adam", 0.004, 0.05, 0.15, headroom=4),
        sgd(0.05, 0, 0, 5e-4),
        sgd(0.1, 0.05, 0.15, 2e-4),
    ),
    ("mlp", 2_700): (
        Settings("adam", 0.004, 0.02, 0.15, headroom=8, bits=6),
        sgd(0.05, 0, 0, 5e-4),
        sgd(0.1, 0.05, 0.15, 2e-4),
    ),
    ("lenet5", 4_300): (
        Settings("adam", 0.001, 0.1, 0.05, headroom=8),
        Settings("adam", 0.01, 0.1, 0.05),
        sgd(0.04, 0.05, 0.1, 5e-4),
    ),
}


def prepared(train: Any, settings: Settings, epochs: int, seed: int) -> Iterator[sides.Batch]:
    targets = np.eye(10, dtype=np.float32) * (1 - settings.smoothing) + settings.smoothing / 10
    rng, dropped = np.random.default_rng([seed, 1]), round(256 * settings.input_dropout)
    for images, labels in batches(train, BATCH, epochs, seed):
        images *= np.frombuffer(rng.bytes(images.size), np.uint8).reshape(images.shape) >= dropped
        images *= 256 / (256 - dropped)
        yield images, targets[labels]


def run(
    name: str,
    values: int,
    side: str,
    given: list,
    epochs: int,
    seed: int,
    data: str,
    validate: bool,
) -> dict[str, float]:
    settings, build = Settings(*given), getattr(nets, name)
    train, test = load_mnist(Path(data, "mnist"), validate)
    steps, sample = epochs * len(train.labels) // BATCH, nd.array(train.images[:1])
    mx.random.seed(seed)
    net = sides.narrowed(build, sample, values) if side == "narrower" else build(1)
    if side == "seeded":
        gs.convert(net, values, sample=sample)
    elif name == "lenet5":  # tracked in full, it takes a stock net's steps in half the time
        gs.convert(net, 1.0, sample=sample)
    net.initialize(mx.init.Xavier())
    net.collect_params(".*bias").setattr("wd_mult", 0)
    schedule = mx.lr_scheduler.CosineScheduler(steps, settings.rate, warmup_steps=steps // 50)
    options = {"learning_rate": settings.rate, "lr_scheduler": schedule, "wd": settings.wd}
    counts: list[int] = []
    sides.train(
        net,
        settings.optimizer,
        {**options, "momentum": 0.9} if settings.optimizer == "sgd" else options,
        prepared(train, settings, epochs, seed),
        steps,
        recipe=gs.Recipe(steps, headroom=settings.headroom, fade=True)
        if side == "seeded"
        else None,
        delta_decay=settings.delta_decay,
        pruned_to=values if side == "pruned" else None,
        after_step=lambda step: step in (1, steps) and counts.append(sides.count(net)),
    )
    assert side != "seeded" or counts[-1] == values
    found = {"peak": counts[0], "error": 100 * (1 - accuracy(net, test))}
    if settings.bits:
        with tempfile.TemporaryDirectory() as folder:
            gs.save_checkpoint(path := Path(folder, "net"), net, bits=settings.bits)
            gs.load_checkpoint(path, net)
            found.update(bytes=path.stat().st_size, shipped=100 * (1 - accuracy(net, test)))
    return found


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/")
    parser.add_argument("--only", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--validate", action="store_true")
    args, rows = parser.parse_args(), []

    @functools.cache  # the rows of one net share its dense runs
    def three(name: str, *job: Any) -> dict[str, list[float]]:
        jobs = [(name, *job, EPOCHS[name], seed, args.data, args.validate) for seed in range(3)]
        runs = call_all(jobs, CORES)
        return {key: [found[key] for found in runs] for key in runs[0]}

    for (name, values), settings in ROWS.items():
        if name not in args.only:
            continue
        own = dict(zip(SIDES, (*settings, DENSE[name])))
        found = [three(name, values * (side != "dense"), side, own[side]) for side in args.sides]
        errors, first = [mean_and_spread(side["error"]) for side in found], found[0]
        rows.append([TITLES[name], f"{values:,}", f"{first['peak'][0]:,}", *errors])
        if "bytes" in first:
            size, error = max(first["bytes"]), mean_and_spread(first["shipped"])
            print(f"{values:,} values as a file: at most {size:,} bytes, with {error}% error")
    print_table(["Net", "Values", "Peak values", *map(str.title, args.sides)], rows)
