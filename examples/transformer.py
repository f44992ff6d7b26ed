"""A small Transformer that predicts the next character, with weight matrices of its own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from common import read_text, report, start
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, init, lr_scheduler, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

WIDTH, HEADS, LAYERS, CONTEXT, BATCH, RATE = 64, 4, 2, 32, 16, 5e-3


class CausalAttention(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        with self.name_scope():
            self.qkv = self.params.get("qkv", shape=(WIDTH, 3 * WIDTH))
            self.attend = gs.nn.Attention(HEADS, causal=True)
            self.output = nn.Dense(WIDTH, in_units=WIDTH, flatten=False)

    def hybrid_forward(self, F: Any, x: NDArray, qkv: NDArray) -> NDArray:
        return self.output(self.attend(F.dot(x, qkv)))


class Layer(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        with self.name_scope():
            self.attend, self.transform = nn.HybridSequential(), nn.HybridSequential()
            self.attend.add(nn.LayerNorm(), CausalAttention())
            self.transform.add(
                nn.LayerNorm(),
                nn.Dense(4 * WIDTH, "relu", in_units=WIDTH, flatten=False),
                nn.Dense(WIDTH, in_units=4 * WIDTH, flatten=False),
            )

    def hybrid_forward(self, F: Any, x: NDArray) -> NDArray:
        x = x + self.attend(x)
        return x + self.transform(x)


class Transformer(gluon.HybridBlock):
    def __init__(self, characters: int) -> None:
        super().__init__()
        with self.name_scope():
            self.embedding = nn.Embedding(characters, WIDTH)
            self.positions = self.params.get("positions", shape=(1, CONTEXT, WIDTH))
            self.body = nn.HybridSequential()
            self.body.add(*(Layer() for _ in range(LAYERS)), nn.LayerNorm())
            self.head = nn.Dense(characters, in_units=WIDTH, flatten=False)

    def hybrid_forward(self, F: Any, ids: NDArray, labels: NDArray, positions: NDArray) -> NDArray:
        """Each sequence's mean loss."""
        x = self.body(F.broadcast_add(self.embedding(ids), positions))
        return gs.nn.cross_entropy(self.head, x, labels).mean(axis=1)


def encode(text: str) -> np.ndarray:
    needed = 10 * (CONTEXT + 1)  # the held-out tenth must fill a window
    if len(text) < needed:
        raise SystemExit(
            f"error: the text is too short: {len(text)} characters, of {needed} needed"
        )
    ids = {character: rank for rank, character in enumerate(sorted(set(text)))}
    return np.array([ids[character] for character in text])


def sample(ids: np.ndarray) -> tuple[NDArray, NDArray]:
    """Random windows of characters, and their successors."""
    starts = np.random.randint(len(ids) - CONTEXT, size=(BATCH, 1))
    windows = ids[starts + np.arange(CONTEXT + 1)]
    return nd.array(windows[:, :-1]), nd.array(windows[:, 1:])


def main() -> None:
    args = start(__doc__, steps=600, budget=0.2, text=True)
    ids = encode(read_text(args.text))
    train, test = np.split(ids, [len(ids) * 9 // 10])
    characters = int(ids.max()) + 1

    net = Transformer(characters)
    if args.seeded:
        gs.convert(net, args.budget, custom=True)  # custom: `qkv` and `positions` too
    net.initialize(init.Uniform(0.07))
    net.hybridize()

    params = net.collect_params()
    schedule = lr_scheduler.CosineScheduler(args.steps, RATE, warmup_steps=args.steps // 20)
    options = {"learning_rate": RATE, "lr_scheduler": schedule}
    if args.seeded:
        trainer = gs.Trainer(params, "adam", options, recipe=gs.Recipe(args.steps))
    else:
        trainer = gluon.Trainer(params, "adam", options)

    for _ in trange(args.steps, desc="text"):
        with autograd.record():
            loss = net(*sample(train))
        loss.backward()
        trainer.step(BATCH)
        nd.waitall()  # or the bar would count steps that MXNet has only queued

    nats = np.mean([net(*sample(test)).asnumpy() for _ in range(20)])
    counts = np.bincount(train, minlength=characters) + 1
    unigram = -np.log2(counts[test] / counts.sum()).mean()
    report("held-out bits per character", nats / math.log(2), "frequencies alone", unigram, net)


if __name__ == "__main__":
    main()
