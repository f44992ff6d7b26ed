"""A net with each kind of weight that a Recipe treats in its own way."""

import numpy as np
from helpers import noise

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd

OPTIMIZERS = {
    "adam": {"learning_rate": 1e-3},
    "sgd": {"learning_rate": 0.01, "momentum": 0.9, "wd": 0.01},
}


class Zoo(gluon.Block):
    def __init__(self, seed=1):
        super().__init__()
        self.table, self.rnn = gluon.nn.Embedding(40, 6), gluon.rnn.GRU(6, layout="NTC")
        self.conv, self.norm = gluon.nn.Conv1D(6, 2), gluon.nn.BatchNorm()
        self.out = gluon.nn.Dense(4)
        gs.convert(self, 200, seed, nd.ones((1, 3)))

    def forward(self, ids):
        return self.out(self.norm(self.conv(self.rnn(self.table(ids)))))


def start(name, recipe, seed=1, **options):
    net = Zoo(seed)
    net.initialize(mx.init.Xavier())
    return net, gs.Trainer(net.collect_params(), name, OPTIMIZERS[name], recipe=recipe, **options)


def fit(net, trainer, steps):
    for step in steps:
        ids = nd.array(np.random.default_rng(step).integers(40, size=(8, 3)))
        with autograd.record():
            loss = (net(ids) - noise(8, 4, seed=step)).square().sum()
        loss.backward()
        trainer.step(8)
    return net
