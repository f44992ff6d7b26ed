"""A recommender that factorizes a table of ratings, through embeddings with sparse gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
from common import report, start
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, init, lr_scheduler, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

USERS, ITEMS, RATINGS, WIDTH, BATCH, RATE = 600, 400, 60_000, 64, 1024, 0.02


class Factorization(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        with self.name_scope():
            # A batch names few of the rows, and the optimizer need touch no others.
            self.users = nn.Embedding(USERS, WIDTH, sparse_grad=True)
            self.items = nn.Embedding(ITEMS, WIDTH, sparse_grad=True)

    def hybrid_forward(self, F: Any, users: NDArray, items: NDArray) -> NDArray:
        return F.sum(self.users(users) * self.items(items), axis=1)


def make_ratings(tastes: int = 4) -> np.ndarray:
    """Rows of (user, item, stars), from a few hidden tastes and some noise."""
    rng = np.random.default_rng(0)
    # No pair comes twice, so the held-out ratings are all new.
    users, items = np.divmod(rng.choice(USERS * ITEMS, RATINGS, replace=False), ITEMS)
    likes, traits = rng.normal(size=(USERS, tastes)), rng.normal(size=(ITEMS, tastes))
    appeal = (likes[users] * traits[items]).sum(axis=1) / tastes**0.5
    stars = np.rint(3 + appeal + rng.normal(0, 0.3, RATINGS)).clip(1, 5)
    return np.stack([users, items, stars], axis=1)


def main() -> None:
    args = start(__doc__, steps=1000, budget=0.2)
    train, test = np.split(make_ratings(), [RATINGS * 9 // 10])
    mean = float(train[:, 2].mean())

    net = Factorization()
    if args.seeded:
        gs.convert(net, args.budget)
    net.initialize(init.Uniform(0.05))
    net.hybridize()

    params = net.collect_params()
    schedule = lr_scheduler.CosineScheduler(args.steps, RATE)
    options = {"learning_rate": RATE, "lr_scheduler": schedule, "wd": 1e-5}
    if args.seeded:
        trainer = gs.Trainer(params, "adam", options, recipe=gs.Recipe(args.steps))
    else:
        trainer = gluon.Trainer(params, "adam", options)

    squared_error = gluon.loss.L2Loss()
    for _ in trange(args.steps, desc="ratings"):
        users, items, stars = map(nd.array, train[np.random.randint(len(train), size=BATCH)].T)
        with autograd.record():
            loss = squared_error(mean + net(users, items), stars)
        loss.backward()
        trainer.step(BATCH)
        nd.waitall()  # or the bar would count steps that MXNet has only queued

    users, items, stars = test.T
    predicted = mean + net(nd.array(users), nd.array(items)).asnumpy()
    error, constant = (np.sqrt(np.mean((guess - stars) ** 2)) for guess in (predicted, mean))
    report("held-out RMSE, in stars", error, "the mean rating", constant, net)


if __name__ == "__main__":
    main()
