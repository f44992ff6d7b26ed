from __future__ import annotations

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import mxnet as mx
from mxnet import gluon

from .. import Recipe, Trainer, backend, convert, summary
from .data import DataError, Split, load_digits, load_idx_folder
from .progress import progress
from .training import accuracy, batches, fit, lenet

BATCH, RATE = 100, 0.003


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m gluon_seeded.demo", description="Train a seeded MLP beside its stock twin."
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format IDX files")
    parser.add_argument("--budget", type=_budget, default=0.05, help="a share or a count (0.05)")
    parser.add_argument("--epochs", type=int, help="default: 100 on the digits, 15 with --data")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    epochs = (15 if args.data else 100) if args.epochs is None else args.epochs
    if epochs < 1 or args.seed < 0 or not args.budget:
        parser.error("--epochs and --budget must be positive, and --seed not negative")
    try:
        train, test = load_idx_folder(args.data.expanduser()) if args.data else load_digits()
        sizes = train.images.shape[1], int(max(train.labels.max(), test.labels.max())) + 1
        nets = {"seeded": convert(lenet(*sizes), args.budget), "stock": lenet(*sizes)}
    except (DataError, ValueError) as error:
        sys.exit(f"error: {error}")

    print(
        f"MLP {sizes[0]}-300-100-{sizes[1]}, {len(train.labels):,} training and "
        f"{len(test.labels):,} test images, {epochs} epochs, {backend()} kernels"
    )
    rows = [_run(name, net, train, test, epochs, args.seed) for name, net in nets.items()]
    print(f"\n{'':8}{'accuracy':>10}{'values stored':>16}{'bytes stored':>15}{'ms per step':>14}")
    print("\n".join(rows))


def _run(name: str, net: gluon.Block, train: Split, test: Split, epochs: int, seed: int) -> str:
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier())
    steps = epochs * math.ceil(len(train.labels) / BATCH)
    options = {"lr_scheduler": mx.lr_scheduler.CosineScheduler(steps, RATE), "learning_rate": RATE}
    if name == "seeded":
        trainer = Trainer(net.collect_params(), "adam", options, recipe=Recipe(steps))
    else:
        net.hybridize(static_alloc=True, static_shape=True)
        trainer = gluon.Trainer(net.collect_params(), "adam", options)
    seconds = fit(net, trainer, batches(train, BATCH, epochs, seed), partial(progress, name, steps))
    report = summary(net)
    dense = sum(row.values for row in report.ordinary)
    values, size = report.stored_values + dense, report.stored_bytes + 4 * dense
    return f"{name:8}{accuracy(net, test):>10.2%}{values:>16,}{size:>15,}{seconds * 1e3:>14.2f}"


def _budget(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share or a count") from None


if __name__ == "__main__":
    main()
