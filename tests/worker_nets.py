"""The run that workers share, and that one process repeats alone."""

import numpy as np
from helpers import noise

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def build(seed, kvstore, **more):
    mx.random.seed(seed)
    net = gluon.nn.Sequential()
    net.add(gs.nn.Embedding(60, 8, budget=0.2), gs.nn.Dense(300, "tanh", budget=0.2))
    net.add(gluon.nn.LayerNorm(), gluon.nn.Dense(200, in_units=300), gs.nn.Dense(200, budget=0.1))
    net.initialize(mx.init.Xavier())
    options = {"learning_rate": 0.01, "momentum": 0.9}
    return net, gs.Trainer(
        net.collect_params(),
        "sgd",
        options,
        kvstore,
        selection=None if "recipe" in more else gs.Regrow(3),
        clip_global_norm=50,
        **more,
    )


def fit(net, trainer, steps, part):
    for step in steps:
        ids = nd.array(np.random.default_rng(step).integers(60, size=(16, 3)))
        with autograd.record():
            loss = (net(ids[part]) - noise(16, 200, seed=step)[part]).square().sum()
        loss.backward()
        trainer.step(16)
    return net
