"""`gs.recompute(net, auto=True)` against a stock net that holds the same values."""

import pickle

import numpy as np
import pytest
from helpers import Residual, assert_close, assert_same_state, assert_twins, chain_twins, noise

import gluon_seeded as gs

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def saved_bytes(net, *inputs):
    with autograd.record():
        net(*inputs)
    return gs.summary(net).activation_bytes


class Layer(gluon.Block):
    """`twist` may do something that a second run would not repeat."""

    def __init__(self, twist=None):
        super().__init__()
        self.wide, self.narrow = nn.Dense(40, "tanh", in_units=8), nn.Dense(8, in_units=40)
        self.twist, self.runs = twist, 0

    def forward(self, x, scale=1):
        self.runs += 1
        y = self.narrow(self.wide(x)) * scale
        return x + (y if self.twist is None else self.twist(self, y))


class Listed(gluon.Block):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential()
        self.layers.add(*(Layer() for _ in range(6)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, 0.5)
        return x


def flat():
    convolutions = (nn.Conv2D(4, 3, padding=1, use_bias=False) for _ in range(12))
    return [block for conv in convolutions for block in (conv, nn.BatchNorm(), nn.ELU())]


@pytest.mark.parametrize("kind", [nn.Sequential, nn.HybridSequential])
@pytest.mark.parametrize("build", [flat, lambda: [Residual(4) for _ in range(8)]])
def test_an_image_net_keeps_less_and_computes_the_same(sharing, kind, build):
    net, stock = chain_twins(build, x := noise(5, 4, 6, 6), kind)
    for each in (net, stock):
        for vector in each.collect_params(".*(gamma|beta)").values():
            vector.set_data(nd.ones(4) / 4)  # or a ReLU that is always open hides a shift
    before = saved_bytes(net, x)
    gs.recompute(net, auto=True).hybridize()
    assert_twins(net, stock, x, passes=2)
    assert_same_state(net, stock)
    assert saved_bytes(net, x) < before / 2
    assert_close(net(x), stock(x))


def test_blocks_that_a_users_loop_calls_are_stages():
    net, stock = chain_twins(lambda: [Listed(), nn.Dense(2)], x := noise(5, 8), nn.Sequential)
    before = saved_bytes(net, x)
    net = pickle.loads(pickle.dumps(gs.recompute(net, auto=True)))
    assert_twins(net, stock, x, passes=2)
    assert saved_bytes(net, x) < before / 2


def test_memory_grows_as_the_root_of_the_depth():
    def held(depth):
        net = nn.Sequential()
        net.add(*(gs.nn.Dense(8, "relu") for _ in range(depth)))
        gs.recompute(net, auto=True).initialize()
        return saved_bytes(net, noise(4, 8))

    assert held(64) < 3 * held(16)


def attribute(block, y):
    block.side = y.square()
    return y


def make_twists():
    """Each gives a twist, and what it adds to the loss."""
    outside, seen, hidden = nd.ones(1), [], np.random.default_rng(0)
    outside.attach_grad()

    def private(block, y):
        return y * vars(block).setdefault("rng", np.random.default_rng(0)).random()

    def counted(block, y):
        block.count = getattr(block, "count", 0) + 1
        return y / block.count

    return {
        "attribute": (attribute, lambda net: net[2].side.sum()),
        "closure": (lambda _, y: seen.append(y * 2) or y, lambda _: seen.pop(0).sum()),
        "outside": (lambda _, y: y * outside, lambda _: 0),
        "counter": (counted, lambda _: 0),
        "generator": (private, lambda _: 0),
        "hidden generator": (lambda _, y: y * hidden.random(), lambda _: 0),
    }


@pytest.mark.parametrize("name", make_twists())
def test_a_stage_that_cannot_run_twice_is_kept(name):
    def build():
        return [Layer(), Layer(), Layer(), Layer(), Layer()]

    pair = chain_twins(build, x := noise(5, 8), nn.Sequential)
    extras = {}
    for net in pair:
        net[2].twist, extras[net] = make_twists()[name]
        if name == "generator":
            net[2].rng = np.random.default_rng(0)
    gs.recompute(pair[0], auto=True)
    # A trial cannot put back a number that it has drawn from a generator in a closure.
    for _ in range(1 if name == "hidden generator" else 3):
        assert_twins(*pair, x, call=lambda net, x: net(x).sum() + extras[net](net))
    assert pair[0][0].runs > pair[1][0].runs + 1


def test_a_hook_sees_one_run():
    pair, seen = chain_twins(lambda: [Layer() for _ in range(4)], noise(5, 8), nn.Sequential), []
    for net in pair:
        net[1].wide.register_forward_hook(lambda _, __, y: seen.append(y))
    gs.recompute(pair[0], auto=True)
    assert_twins(*pair, noise(5, 8), call=lambda net, x: net(x).sum() + seen[-1].sum(), passes=2)
    assert len(seen) == 4


def test_dropout_and_deferred_shapes():
    net, x = nn.Sequential(), nd.ones((4, 30))
    for _ in range(6):
        net.add(gs.nn.Dense(30, use_bias=False), nn.Dropout(0.5))
    gs.recompute(net, auto=True).initialize()
    x.attach_grad()
    for _ in range(2):
        with autograd.record():
            y = net(x)
        y.backward()
        assert_close(x.grad.sum(1) * 1e4, y.sum(1) * 1e4)  # the net is linear
