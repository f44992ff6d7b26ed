"""Pickles: those of release 0.1.0 keep opening, and new ones name only public classes."""

import copy
import io
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_same_values, mlp, train
from numpy.testing import assert_array_equal
from test_checkpoint import FIXTURES, build, digest

import gluon_seeded as gs

from mxnet import nd


@pytest.fixture
def old():
    return pickle.loads((FIXTURES / "v1.pickle").read_bytes())


def test_old_nets_open(old):
    """The expected values were printed by the release that wrote the file."""
    assert (digest(old["net"]), digest(old["others"])) == ("0198416eeb2a6b6c", "56d3c19ffc647fe5")
    assert type(old["net"][0].weight) is gs.SeededWeight
    for name in ("others", "dense"):
        assert_close(old[name](nd.array([[1, 2, 8]])), np.array([[0.146614, 0.089944, 0.226454]]))
    old["waiting"](nd.ones((1, 6)))
    assert digest(old["waiting"]) == "0996ae991142dc9b"
    old["blank"].initialize()
    assert old["blank"].weight.indices.tolist() == [4, 5, 6, 7]
    assert_array_equal(old["buffer"].data().asnumpy(), np.eye(2))
    assert old["summary"].stored_values == gs.summary(old["net"]).stored_values


def test_an_old_trainer_goes_on(old):
    net, trainer = build(seed=9)
    gs.load_checkpoint(FIXTURES / "v1.checkpoint", net, trainer)
    for param in old["net"][1].params.values():
        param._init_grad()  # stock Parameters lose their gradients in any pickle
    assert_same_values(train(old["net"], old["trainer"], 5), train(net, trainer, 5))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_net_and_its_trainer_are_copied_together(clone):
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(3))
    net[0].weight.lr_mult = 3
    twins = clone((train(net, trainer, 2), trainer))
    assert_same_values(train(*twins, 3), train(net, trainer, 3))


def names_in(thing):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.update([name] * module.startswith("gluon_seeded"))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(thing))).load()
    return names


def test_new_pickles_hold_records(old):
    net = old["net"]
    assert names_in(net) == {"Dense", "SeededWeight"}
    assert pickle.dumps(net).count(b"GSWT") == 10
    assert names_in(gs.to_dense(net)) == names_in(gs.to_dense(old["others"])) == set()
