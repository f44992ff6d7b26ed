"""Pickles from the time of format 3. Each holds the values that its own release computed."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import FIXTURES, assert_close, noise, train, values

import gluon_seeded as gs

from mxnet import autograd, nd


def load(name):
    return pickle.loads((FIXTURES / name).read_bytes())


def with_gradients(net):
    for param in net.collect_params().values():
        if not isinstance(param, gs.SeededWeight):
            param._init_grad()  # stock Parameters lose their gradients in any pickle
    return net


def assert_values(net, expected):
    for ours, theirs in zip(values(net), expected):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    "name", ["custom", "recomputed", "recomputed, then custom", "convolutional"]
)
def test_wrapped_blocks_run_as_they_did(name):
    old = load("v3-wrapped.pickle")
    net, (y, dx) = with_gradients(old["nets"][name]), old["expected"][name]
    for each in (net, pickle.loads(pickle.dumps(net))):
        x = noise(*dx.shape)
        x.attach_grad()
        with autograd.record():
            found = with_gradients(each)(x)
            loss = found.square().sum()
        loss.backward()
        assert_close(found, y)
        assert_close(x.grad, dx)
    assert b"gluon_seeded" not in pickle.dumps(gs.to_dense(old["nets"]["custom"]))


def test_a_net_on_a_base_finds_it_at_its_absolute_path():
    def pickled(text):
        return b"X" + len(text).to_bytes(4, "little") + text

    data, path = (FIXTURES / "v3-base.pickle").read_bytes(), bytes(FIXTURES / "base.params")
    old = pickle.loads(data.replace(pickled(b"/models/base.params"), pickled(path)))
    assert_tuned(old)


def test_a_net_on_its_own_values_holds_them():
    assert_tuned(load("v3-own-base.pickle"))


def assert_tuned(old):
    assert_close(old["net"](noise(3, 20)), old["tuned"])
    with gs.base_only(old["net"]):
        assert_close(old["net"](noise(3, 20)), old["base"])


def test_a_trainer_in_mid_recipe_goes_on_and_ends_on_its_budget():
    old = load("v3-mid-recipe.pickle")
    net, trainer, expected = old["net"], old["trainer"], old["expected"]
    assert_values(net, expected["values"])
    assert_values(train(net, trainer, range(12, 14)), expected["two steps on"])
    assert gs.summary(train(net, trainer, range(14, 60))).stored_values == expected["last count"]


def test_a_trainer_in_mid_fade_goes_on():
    old = load("v3-mid-fade.pickle")
    net = with_gradients(old["net"])
    for step in (6, 7):
        with autograd.record():
            loss = (net(nd.arange(12).reshape(4, 3) * (step + 1) % 30) - 1).square().sum()
        loss.backward()
        old["trainer"].step(4)
    assert_values(net, old["two steps on"])


def test_the_other_public_objects_open():
    old = load("v3-mid-recipe.pickle")
    with old["average"].applied():
        assert_values(old["net"], old["expected"]["averaged"])
    assert old["summary"].stored_values == gs.summary(old["net"]).stored_values
    assert old["rules"][:2] == [gs.Regrow(7), gs.DropBack(3)]
    assert np.array_equal(old["read"]["0.weight"].to_numpy(), old["expected"]["values"][0])
    assert isinstance(old["error"], gs.CheckpointError)


def test_a_pickle_that_names_a_moved_folder_may_be_the_first_to_import_the_package():
    data = b"cgluon_seeded.codec.errors\nCheckpointError\n."
    source = f"import pickle; assert issubclass(pickle.loads({data}), ValueError)"
    subprocess.run([sys.executable, "-c", source], check=True)
