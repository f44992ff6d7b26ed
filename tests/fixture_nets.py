"""The net that the files in fixtures/ were saved from."""

import hashlib
import os

import numpy as np
from helpers import values
from hypothesis import settings

import gluon_seeded as gs

import mxnet as mx
from mxnet import gluon

FUZZ = settings(max_examples=int(os.environ.get("GLUON_SEEDED_FUZZ", 200)))


RUNS = {
    "fixed-sgd": (gs.Fixed, "sgd"),
    "fixed-adam": (gs.Fixed, "adam"),
    "regrow-sgd": (lambda: gs.Regrow(3, total_steps=30), "sgd"),
    "regrow-adam": (lambda: gs.Regrow(3), "adam"),
    "regrow-nadam": (lambda: gs.Regrow(3), "nadam"),
    "dropback-sgd": (gs.DropBack, "sgd"),
}


def build(run="regrow-adam", seed=1, budget=0.3, initialize=True):
    """A net with every kind of weight, and its trainer. The fixtures depend on this."""
    net = gluon.nn.Sequential()
    net.add(
        gs.nn.Dense(12, "tanh", budget=budget, seed=seed, weight_initializer=mx.init.Normal(0.3)),
        gluon.nn.BatchNorm(),
        gs.nn.Dense(12, budget=0, seed=seed + 1),
        gs.nn.Dense(12, track=np.s_[:2], seed=seed + 2),
        gs.nn.Dense(12, budget=budget, seed=seed + 3),
    )
    net.add(gs.nn.Dense(12, params=net[-1].params), gs.nn.Dense(4, budget=1.0, seed=seed + 4))
    net.initialize(mx.init.Xavier()) if initialize else None
    rule, name = RUNS[run]
    options = {"wd": 0.01, "lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.9, base_lr=0.01)}
    options.update({"momentum": 0.9} if name == "sgd" else {}, learning_rate=0.01)
    return net, initialize and gs.Trainer(net.collect_params(), name, options, selection=rule())


def digest(net):
    return hashlib.sha256(b"".join(array.tobytes() for array in values(net))).hexdigest()[:16]
