"""`gs.convert` and `gs.Recipe` with a dense script's own settings, beside that script's rivals.

Images are judged on MNIST's test set, and text on its last tenth.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Callable, NamedTuple

import nets
import numpy as np
from common import CORES, call_all, mean_and_spread, print_table, serve

import gluon_seeded as gs
from gluon_seeded.demo.data import load_idx_folder
from gluon_seeded.demo.training import accuracy, batches
from gluon_seeded.training.recipe import taper

import mxnet as mx
from mxnet import autograd, gluon, nd

Batches = Iterable[tuple[np.ndarray, np.ndarray]]
Judge = Callable[[gluon.Block], float]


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
OURS = ["Seeded", "Faded", "Activations in 8 bits", "Activations in 4 bits"]
RIVALS = ["Dense", "Narrower", "Pruned"]


def count(net: gluon.Block) -> int:
    """What a budget covers: weights and biases, and not the normalization layers."""
    return sum(int(np.prod(p.shape)) for p in net.collect_params(".*(weight|bias)").values())


def narrowed(build: Callable[[float], gluon.Block], sample: nd.NDArray, values: int) -> gluon.Block:
    """The narrowest `build(width)` that has at least so many values. Width 1 is the full net."""
    low, high = 0.0, 1.0
    for _ in range(9):
        net = build((low + high) / 2)
        net.infer_shape(sample)
        low, high = (low, (low + high) / 2) if count(net) >= values else ((low + high) / 2, high)
    return build(high)


class Pruner:
    """Prunes the smallest weights of all layers, on a cubic from 10% to 60% of the run."""

    def __init__(self, net: gluon.Block, values: int, steps: int) -> None:
        self._params = [p for p in net.collect_params(".*weight").values() if len(p.shape) > 1]
        self._size = sum(int(np.prod(p.shape)) for p in self._params)
        self._kept, self._steps = values - (count(net) - self._size), steps
        self._masks: dict[gluon.Parameter, nd.NDArray] = {}

    def after(self, step: int) -> None:
        for param, mask in self._masks.items():
            nd.elemwise_mul(param.data(), mask, out=param.data())
        progress = (step / self._steps - 0.1) / 0.5
        if step % max(1, self._steps // 100) == 0 and 0 <= progress < 1.1:
            kept = self._kept + int((self._size - self._kept) * max(0, 1 - progress) ** 3)
            arrays = [param.data().asnumpy() for param in self._params]
            floor = np.partition(abs(np.concatenate(arrays, axis=None)), -kept)[-kept]
            for param, array in zip(self._params, arrays):
                self._masks[param] = nd.array(abs(array) >= floor)
            self.after(0)


def text_data(folder: Path, steps: int, seed: int) -> tuple[Batches, Judge]:
    text = np.frombuffer((folder / "text/tinyshakespeare.txt").read_bytes(), np.uint8)
    ids = np.unique(text, return_inverse=True)[1]
    train, test = (
        np.lib.stride_tricks.sliding_window_view(part, nets.CONTEXT + 1)
        for part in np.split(ids, [len(ids) * 9 // 10])
    )

    def judge(net: gluon.Block) -> float:
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        parts = np.array_split(test[:: nets.CONTEXT], 20)
        losses = [loss(net(nd.array(p[:, :-1])), nd.array(p[:, 1:])).asnumpy() for p in parts]
        return float(np.concatenate(losses).mean())

    starts = np.random.default_rng(seed).integers(len(train), size=(steps, 16))
    return ((train[own, :-1], train[own, 1:]) for own in starts), judge


def image_data(folder: Path, steps: int, seed: int) -> tuple[Batches, Judge]:
    train, test = load_idx_folder(folder / "mnist")
    mean, deviation = train.images.mean(), train.images.std()
    train, test = (part._replace(images=(part.images - mean) / deviation) for part in (train, test))
    return islice(batches(train, 100, steps, seed), steps), lambda n: 100 * (1 - accuracy(n, test))


def run(name: str, side: str, seed: int, data: str, steps: int | None) -> list[float]:
    """The net's figure, and that of its values once they are saved in 6 bits."""
    task, build, is_text = TASKS[name], getattr(nets, name), name in ("lstm", "transformer")
    steps = steps or task.steps
    stream, judge = (text_data if is_text else image_data)(Path(data), steps, seed)
    sample = nd.zeros((1, nets.CONTEXT if is_text else 784))
    mx.random.seed(seed)
    net = build(1)
    net.infer_shape(sample)
    values = round(task.budget * count(net))
    if side in OURS:
        gs.compress_activations(gs.convert(net, task.budget), dict(zip(OURS, (32, 32, 8, 4)))[side])
    elif side == "Narrower":
        net = narrowed(build, sample, values)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    params, loss_function = net.collect_params(), gluon.loss.SoftmaxCrossEntropyLoss()
    rate = task.options["learning_rate"] * (3 if side == "Narrower" else 1)
    settings = params, task.optimizer, {**task.options, "learning_rate": rate}
    recipe = gs.Recipe(steps, fade=side == "Faded")
    trainer = gs.Trainer(*settings, recipe=recipe) if side in OURS else gluon.Trainer(*settings)
    pruner = Pruner(net, values, steps) if side == "Pruned" else None
    for step, (x, y) in enumerate(stream, 1):
        if side in RIVALS:
            params.setattr("lr_mult", taper(recipe, step))
        with autograd.record():
            loss = loss_function(net(nd.array(x)), nd.array(y))
        loss.backward()
        trainer.step(len(x))
        if pruner:
            pruner.after(step)
        nd.waitall()
    exact = judge(net)
    with tempfile.TemporaryDirectory() as folder:
        gs.save_checkpoint(path := Path(folder, "net"), net, bits=6)
        gs.load_checkpoint(path, net)
    return [exact, judge(net)]


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has mnist/ and text/tinyshakespeare.txt")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, help="of each run, in place of the task's own")
    parser.add_argument("--seeds", type=int, default=3)
    args, columns, sides = parser.parse_args(), [], [*OURS, *RIVALS]
    for name in args.only:
        jobs = [(name, side, n, args.data, args.steps) for side in sides for n in range(args.seeds)]
        exact, saved = np.reshape(call_all(jobs, CORES), (-1, args.seeds, 2)).transpose(2, 0, 1)
        figures = np.insert(exact, len(OURS), saved[0], 0).tolist()
        columns.append([mean_and_spread(row, 2 + ("loss" in TASKS[name].title)) for row in figures])
    head = ["Side", *(TASKS[name].title for name in args.only)]
    print_table("accuracy", head, zip([*OURS, "Saved in 6 bits", *RIVALS], *columns))
