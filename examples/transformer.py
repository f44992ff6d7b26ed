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
            future = np.triu(np.full((1, CONTEXT, CONTEXT), -1e9), k=1)
            self.mask = self.params.get_constant("mask", future)
            self.output = nn.Dense(WIDTH, in_units=WIDTH, flatten=False)

    def hybrid_forward(self, F: Any, x: NDArray, qkv: NDArray, mask: NDArray) -> NDArray:
        # Heads join the batch axis, so that one batch_dot serves them all.
        heads = F.dot(x, qkv).reshape((0, 0, HEADS, -1)).transpose((0, 2, 1, 3))
        q, k, v = F.split(heads.reshape((-3, 0, 0)), 3, axis=2)
        scores = F.batch_dot(q / math.sqrt(WIDTH / HEADS), k, transpose_b=True)
        mixed = F.batch_dot(F.softmax(F.broadcast_add(scores, mask)), v)
        mixed = mixed.reshape((-4, -1, HEADS, 0, 0)).transpose((0, 2, 1, 3))
        return self.output(mixed.reshape((0, 0, -3)))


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
            self.body.add(*(Layer() for _ in range(LAYERS)))
            self.body.add(nn.LayerNorm(), nn.Dense(characters, in_units=WIDTH, flatten=False))

    def hybrid_forward(self, F: Any, ids: NDArray, positions: NDArray) -> NDArray:
        return self.body(F.broadcast_add(self.embedding(ids), positions))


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

    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    for _ in trange(args.steps, desc="text"):
        inputs, successors = sample(train)
        with autograd.record():
            loss = cross_entropy(net(inputs), successors)
        loss.backward()
        trainer.step(BATCH)
        nd.waitall()  # or the bar would count steps that MXNet has only queued

    held_out = (sample(test) for _ in range(20))
    nats = np.mean([cross_entropy(net(x), y).mean().asscalar() for x, y in held_out])
    counts = np.bincount(train, minlength=characters) + 1
    unigram = -np.log2(counts[test] / counts.sum()).mean()
    report("held-out bits per character", nats / math.log(2), "frequencies alone", unigram, net)


if __name__ == "__main__":
    main()
