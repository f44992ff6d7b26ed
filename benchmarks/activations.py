"""Nets whose activations are most of their memory: 16 full-size images, or 8 x 512 tokens.

Each side trains under a Recipe, which reselects at every fifth step this early. Memory is the peak
resident size over the size after importing. Times are of the steps that do not reselect.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import nets
import numpy as np
from common import in_turns, print_table, resident_mb, serve, speedup

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

BATCH, BUDGET = 16, 0.05
NETS = ["alexnet", "inceptionv3", "mobilenetv2_1.0", "resnet18_v1"]
TRANSFORMERS = ["transformer", "gs_transformer"]
SWITCHED = ["resnet50_v1", "resnet50_v2", "own_resnet50", *TRANSFORMERS]
SWITCHES = {
    "recomputed": "`recompute` on each block",
    "compressed": "8 bits",
    "both": "8 bits and `auto=True`",
}


class Bottleneck(nn.HybridBlock):
    """A residual block as GluonCV's users write theirs, with each layer as an attribute."""

    def __init__(self, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2D(width, 1, stride, use_bias=False), nn.BatchNorm()
        self.conv2, self.bn2 = nn.Conv2D(width, 3, 1, 1, use_bias=False), nn.BatchNorm()
        self.conv3, self.bn3 = nn.Conv2D(4 * width, 1, use_bias=False), nn.BatchNorm()
        self.relu, self.shortcut = nn.Activation("relu"), nn.HybridSequential()
        if projects:
            self.shortcut.add(nn.Conv2D(4 * width, 1, stride, use_bias=False), nn.BatchNorm())

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)) + self.shortcut(x))


def build(name: str, is_stock: bool) -> gluon.Block:
    if name in TRANSFORMERS:
        return nets.wide_transformer(512, is_stock or name == "transformer")
    if name != "own_resnet50":
        return gluon.model_zoo.vision.get_model(name)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(64, 7, 2, 3, use_bias=False), nn.BatchNorm(), nn.Activation("relu"))
    net.add(nn.MaxPool2D(3, 2, 1))
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        net.add(Bottleneck(width, 1 if width == 64 else 2, True))
        net.add(*(Bottleneck(width, 1, False) for _ in range(count - 1)))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(1000))
    return net


def recompute_residual_blocks(block: gluon.Block) -> None:
    if type(block).__name__.startswith(("Bottleneck", "Attention")):
        gs.recompute(block)


def measure(name: str, side: str, size: int) -> Iterator[list[float]]:
    """The seconds of one step after another, each with the peak megabytes so far."""
    baseline, net = resident_mb(), build(name, side == "stock")
    size = 299 if name == "inceptionv3" else size
    shape = (8, 512, 512) if name in TRANSFORMERS else (BATCH, 3, size, size)
    x = nd.array(np.random.default_rng(0).standard_normal(shape, np.float32))
    labels = nd.ones(shape[: 2 if name in TRANSFORMERS else 1])
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    if side != "stock":
        gs.convert(net, BUDGET, sample=x[:1])
    if side == "recomputed":
        net.apply(recompute_residual_blocks)
    if side in ("compressed", "both"):
        gs.compress_activations(net, bits=8)
    if side == "both":
        gs.recompute(net, auto=True)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    arguments = net.collect_params(), "adam", {"learning_rate": 1e-4}
    if side == "stock":
        trainer = gluon.Trainer(*arguments)
    else:
        trainer = gs.Trainer(*arguments, recipe=gs.Recipe(1000))
    while True:
        start = time.perf_counter()
        with autograd.record():
            loss = loss_function(net(x), labels)
        loss.backward()
        trainer.step(len(x))
        nd.waitall()
        yield [time.perf_counter() - start, resident_mb("VmHWM") - baseline]


def cell_backward(steps: int) -> float:
    """The seconds of backward through a recomputed LSTMCell, at the best of three."""
    cell, x, found = gs.recompute(gs.rnn.LSTMCell(64, input_size=64)), nd.ones((8, steps, 64)), []
    cell.initialize()
    for _ in range(3):
        with autograd.record():
            y = cell.unroll(steps, x, merge_outputs=True)[0]
        start = time.perf_counter()
        y.backward()
        found.append(time.perf_counter() - start)
    return min(found)


def compare(name: str, steps: int, size: int) -> tuple[list[str], list[list[str]]]:
    """A net's row in the first table, and its rows in the second."""
    sides = ["stock", "seeded", *(SWITCHES if name in SWITCHED else ())]
    runs = np.array(in_turns([[name, side, size] for side in sides], steps))
    timed = [step for step in range(1, steps) if step % 5 != 4]
    seconds, peaks = runs[:, timed, 0], runs[:, -1, 1]
    cells = [
        [f"{peak:.0f}", f"{peaks[0] / peak:.2f}", speedup(seconds[0], own)]
        for own, peak in zip(seconds, peaks)
    ]
    first = [name, f"{peaks[0]:.0f}", f"{statistics.median(seconds[0]):.1f}", *cells[1]]
    others = zip(SWITCHES.values(), cells[2:], seconds[2:])
    return first, [[name, title, *own, speedup(times, seconds[1])] for title, own, times in others]


if __name__ == "__main__":
    serve(measure)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*NETS, *SWITCHED])
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--unrolled", type=int, default=1000, help="steps of the long cell")
    parser.add_argument("--steps", type=int, default=5)
    args, exact, switched = parser.parse_args(), [], []
    for name in args.only:
        first, others = compare(name, args.steps, args.size)
        exact.append(first), switched.extend(others)
        print(first, *others, sep="\n", file=sys.stderr, flush=True)
    figures = ["Peak MB", "Stock's memory / ours", "Speed, x stock's"]
    print_table("activations", ["Net", "Stock, MB", "Stock, s", *figures], exact)
    print_table("switches", ["Net", "With", *figures, "Time, x without"], switched)
    short, long = map(cell_backward, counts := (args.unrolled // 10, args.unrolled))
    row = ["A recomputed LSTMCell", f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"]
    print_table("unrolled", ["Backward", *(f"{n:,} steps, s" for n in counts), "Ratio"], [row])
