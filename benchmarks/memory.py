"""Peak memory of training under `gs.Recipe`, beside hybridized stock Gluon's with static memory.

Each side runs in its own process, with Adam. Memory is the peak resident size over the size after
importing. A seeded run is a whole Recipe: its reselections, softening and headroom included.
"""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import nets
import numpy as np
from common import call, print_table, resident_mb, serve

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd

STOCK_STEPS = 4  # its steps are all alike


class Case(NamedTuple):
    title: str
    net: str
    width: int
    batch: int
    budget: float
    recipe: dict[str, Any] | None = None


CASES = {
    "wide": Case("4 x Dense 4096, 1%, batch 32", "dense", 4096, 32, 0.01),
    "5%": Case("4 x Dense 2500, 5%, batch 8", "dense", 2500, 8, 0.05),
    "10%": Case("the same, 10%", "dense", 2500, 8, 0.1),
    "headroom": Case(
        "the same, 5%, `headroom=4` and `fade`",
        *("dense", 2500, 8, 0.05),
        {"headroom": 4, "fade": True},
    ),
    "lstm": Case("LSTM 2 x 650, 10%, 35 steps, batch 20", "lstm", 650, 20, 0.1),
}


def build(case: Case) -> tuple[gluon.HybridBlock, tuple[int, ...]]:
    """A stock net, and the shape of its input."""
    width = case.width
    if case.net == "lstm":
        return nets.chain(gluon.rnn.LSTM(width, 2, input_size=width)), (35, case.batch, width)
    layers = (gluon.nn.Dense(width, "relu" if n < 3 else None, in_units=width) for n in range(4))
    return nets.chain(*layers), (case.batch, width)


def run(fields: list[Any], is_seeded: bool, steps: int) -> tuple[int, list[float]]:
    """The count of stored values, and the peak in megabytes after each step."""
    baseline, case, rng = resident_mb(), Case(*fields), np.random.default_rng(0)
    mx.random.seed(0)
    net, shape = build(case)
    if is_seeded:
        gs.convert(net, case.budget)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    arguments = net.collect_params(), "adam", {"learning_rate": 1e-4}
    if is_seeded:
        trainer = gs.Trainer(*arguments, recipe=gs.Recipe(steps, **case.recipe or {}))
    else:
        trainer = gluon.Trainer(*arguments)
    loss_function, peaks = gluon.loss.SoftmaxCrossEntropyLoss(), []
    for _ in range(steps):
        x = nd.array(rng.standard_normal(shape, np.float32))
        labels = nd.array(rng.integers(10, size=shape[:-1]))
        with autograd.record():
            loss = loss_function(net(x), labels)
        loss.backward()
        trainer.step(case.batch)
        nd.waitall()
        peaks.append(resident_mb("VmHWM") - baseline)
    return gs.summary(net).stored_values, peaks


def compare(case: Case, steps: int) -> list[str]:
    theirs, (count, peaks) = call(case, False, STOCK_STEPS)[1][-1], call(case, True, steps)
    figures = theirs, peaks[-1], theirs / peaks[-1], peaks[-1] * 2**20 / count
    return [case.title, f"{count:,}", *(f"{figure:.1f}" for figure in figures)]


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=100, help="the length of each Recipe")
    args = parser.parse_args()
    head = ["Net", "Budget", "Stock, MB", "Seeded, MB", "Stock / seeded", "Bytes a value"]
    print_table("recipe", head, (compare(CASES[name], args.steps) for name in args.only))
