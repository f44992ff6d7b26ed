"""`gs.recompute` against the same net without it."""

import copy
import pickle
import re
import time

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_twins,
    chain_twins,
    flatten,
    noise,
    run_script,
    values,
    weights,
)
from numpy.testing import assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def build():
    net, shared = nn.HybridSequential(), nn.HybridSequential()
    shared.add(nn.Conv2D(8, 3, padding=1, in_channels=8), nn.BatchNorm(), nn.Activation("tanh"))
    net.add(nn.HybridSequential(), shared, shared, nn.Dense(4))
    net[0].add(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Conv2D(8, 1))
    gs.convert(net, 0.3, seed=1, exclude=["0.2"])
    net.initialize(mx.init.Xavier())
    net[0][2].weight.set_data(noise(8, 8, 1, 1))
    return net


def fit(net, steps=11):
    trainer = gs.Trainer(net.collect_params(), "sgd", {"momentum": 0.5}, recipe=gs.Recipe())
    for step in range(steps):
        with autograd.record():
            loss = (net(noise(5, 2, 6, 6, seed=step)) - 1).square().sum()
        loss.backward()
        trainer.step(5)
    return net


@pytest.mark.parametrize("how", ["plain", "nested", "hybridized", "pickled"])
def test_training_is_the_same_and_statistics_move_once(how):
    net = build()
    for block in [net[0][2], net[1], net[1]] + [net] * (how == "nested"):
        gs.recompute(block)
    net.hybridize(how == "hybridized")
    net = pickle.loads(pickle.dumps(net)) if how == "pickled" else net
    if how == "pickled":
        net.collect_params().setattr("grad_req", "null")  # copies lose their gradients in Gluon
        net.collect_params(".*(weight|bias|gamma|beta)").setattr("grad_req", "write")
    plain = fit(build())
    for ours, theirs in zip(weights(fit(net)), weights(plain)):
        assert_array_equal(ours.indices, theirs.indices)
    for ours, theirs in zip(values(net), values(plain)):
        assert_close(ours, theirs)


class Noisy(gluon.Block):
    def forward(self, x, ids):
        y = nd.Dropout(x, p=0.5) * nd.random.uniform(1, 2, x.shape) * np.random.uniform(1, 2)
        return {"y": y, "rest": [ids, nd.ones(2)]}


def test_random_draws_repeat_in_backward_and_not_in_the_next_step():
    block, x, seen = gs.recompute(Noisy()), nd.ones(100), set()
    x.attach_grad()
    for _ in range(4):
        with autograd.record():
            y = block(block(x, nd.arange(3, dtype="int32"))["y"], None)["y"]
        y.backward()
        assert_close(x.grad, y)
        seen.add((y.asnumpy() == 0).tobytes())
    assert len(seen) == 4


def test_an_outside_array_gets_its_gradient_and_a_private_generator_is_asked_once():
    x, outside, rng = nd.ones(3), nd.full(3, 2), np.random.default_rng(0)
    x.attach_grad(), outside.attach_grad()
    with autograd.record():
        y = gs.recompute(nn.Lambda(lambda x: (x * outside).square() * rng.random()))(x)
    y.backward()
    factor = np.random.default_rng(0).random()
    assert_close(nd.stack(x.grad, outside.grad), np.outer([8, 4], np.full(3, factor)))


def test_a_call_that_cannot_be_replayed_is_kept_and_reported():
    def build():
        net = nn.Sequential()
        net.add(nn.Dense(9, "tanh"), Late(), nn.Dense(3), nn.Dropout(0.5, axes=[0]))
        return [net]

    net, stock = chain_twins(build, x := noise(4, 3), nn.Sequential)
    gs.recompute(net[0])
    assert_twins(net, stock, x, train=False)
    assert re.search(r"Kept, and not recomputed.*\n0 .*in late", str(gs.summary(net)))
    assert "Kept" not in str(gs.summary(stock))


@pytest.mark.parametrize("is_seeded", [False, True])
def test_weights_that_have_changed_before_backward_are_refused(is_seeded):
    net = nn.Sequential()
    net.add(nn.Dense(300, "tanh", in_units=300), nn.Dense(2, in_units=300))
    gs.recompute(gs.convert(net, 1.0) if is_seeded else net).initialize()
    with autograd.record():
        y = net(noise(4, 300))
    net[0].weight.set_data(noise(300, 300))
    with pytest.raises(RuntimeError, match="since"):
        y.backward()


def test_a_dense_copy_still_exports(tmp_path):
    net, x = build(), noise(1, 2, 6, 6)
    gs.recompute(net[1])
    y, dense = net(x), gs.to_dense(copy.deepcopy(net))
    dense.hybridize()
    assert_close(dense(x), y)
    dense.export(str(tmp_path / "net"))


def test_activations_are_not_kept_even_for_a_reselection():
    """Twelve stages that would each keep three arrays of 8 MB."""
    run_script("""
        base, net = peak_mb(), gluon.nn.Sequential()
        for _ in range(12):
            stage = gluon.nn.Sequential()
            stage.add(gs.nn.Conv1D(64, 1, activation="tanh", budget=0.5), gs.nn.Conv1D(2, 1))
            net.add(gs.recompute(stage))
        net.initialize()
        trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(1))
        with autograd.record():
            loss = net(noise(8, 2, 4096)).sum()
        loss.backward()
        trainer.step(8)
        assert peak_mb() - base < 120, peak_mb() - base
    """)


def gradients(net, call):
    x = noise(4, 3)
    x.attach_grad()
    with autograd.record():
        loss = sum((n + 1) * y.sum() for n, y in enumerate(flatten(call(net, x))))
    loss.backward()
    return [
        x.grad,
        *(p.grad().copy() for p in net.collect_params().values() if p.grad_req != "null"),
    ]


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: gs.rnn.GRUCell(3), lambda cell, x: cell(x, [x])),  # its output is also its state
        (gluon.contrib.nn.Identity, lambda block, x: block(x) * x),
    ],
)
def test_results_that_are_other_results_or_inputs(make, call):
    block = make()
    block.initialize()
    expected = gradients(block, call)
    for ours, theirs in zip(gradients(gs.recompute(block), call), expected):
        assert_close(ours, theirs)


def test_deferred_layers_before_dropout_and_an_infinite_mask():
    net = nn.Sequential()
    net.add(nn.Dense(50), nn.Dropout(0.5))
    net.mask = net.params.get(
        "mask", shape=(1,), init=mx.init.Constant(-np.inf), differentiable=False
    )
    gs.recompute(net).initialize()
    assert 0 < np.count_nonzero(gradients(net, lambda net, x: net(x[:1]))[2].asnumpy()) < 50
    assert net.mask.data().asscalar() == -np.inf


class Late(gluon.Block):
    """Its gradient arrives late, so that another call's may overtake it."""

    def forward(self, x):
        class Wait(autograd.Function):
            def forward(self, x):
                return x.copy()

            def backward(self, dy):
                time.sleep(0.1)
                return dy

        return Wait()(x)


@pytest.mark.parametrize("kind", ["seeded", "stock", "nested"])
@pytest.mark.parametrize("late", [0, 1])
def test_independent_calls_move_statistics_as_without_it(kind, late):
    def statistics(recomputes):
        block = nn.Sequential()
        block.add(nn.Dense(4, in_units=3), nn.BatchNorm(momentum=0.5, in_channels=4))
        (block if kind == "stock" else gs.convert(block, 1.0)).initialize(mx.init.One())

        class Pair(gluon.Block):
            def forward(self, *xs):
                ys = [self.block(x) for x in xs]
                ys[late] = Late()(ys[late])
                return ys[0] * ys[1]

        pair = Pair()
        pair.block = block
        for each in [block, pair][: recomputes * (1 + (kind == "nested"))]:
            gs.recompute(each)
        with autograd.record():
            y = pair(noise(5, 3), 3 + 2 * noise(5, 3, seed=1))
        y.backward()
        return values(block[1])

    for ours, theirs in zip(statistics(True), statistics(False)):
        assert_close(ours, theirs)


@pytest.mark.parametrize("part", [lambda n: n, lambda n: n.cell, lambda n: n.cell.base_cell])
def test_a_cell_that_carries_its_output_from_call_to_call(part):
    class Unrolling(gluon.Block):
        def __init__(self):
            super().__init__()
            self.cell = gluon.rnn.ZoneoutCell(gs.rnn.GRUCell(4, input_size=3, seed=0), 0.5)
            self.initialize()

        def forward(self, x):
            return self.cell.unroll(3, x, merge_outputs=True)[0]

    def gradient(net):
        (x := noise(2, 3, 3)).attach_grad()
        with autograd.record(train_mode=False):
            y = net(x)
        y.backward(train_mode=False)
        return x.grad

    gs.recompute(part(net := Unrolling()))
    assert_close(gradient(net), gradient(Unrolling()))


def test_a_function_may_run_a_recomputed_block_back_without_a_deadlock():
    run_script("""
        import faulthandler

        faulthandler.dump_traceback_later(60, exit=True)

        def block():
            net = gs.nn.Sequential()
            net.add(gs.nn.Dense(4, in_units=4), gs.nn.BatchNorm(in_channels=4))
            net.initialize()
            return gs.recompute(net)

        class Checkpoint(autograd.Function):
            def forward(self, x):
                self.x = x.copy()
                return second(x)

            def backward(self, dy):
                self.x.attach_grad()
                with autograd.record():
                    y = second(self.x)
                y.backward(dy)
                return self.x.grad

        first, second = block(), block()
        with autograd.record():
            y = Checkpoint()(first(nd.random.normal(shape=(5, 4)))).sin()
        y.backward()
        assert first[0].weight.grad().asnumpy().any()
    """)


class EveryOp(gluon.Block):
    def __init__(self):
        super().__init__()
        self.image, self.norm = nn.Sequential(), nn.LayerNorm()
        self.image.add(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D())
        self.qkv, self.gate, self.up, self.out = (nn.Dense(48, flatten=False) for _ in range(4))
        self.rms, self.attend = gs.nn.RMSNorm(), gs.nn.Attention(2, rotary=[1, 0.1])
        self.activate, self.lstm = gs.nn.GatedActivation(), gluon.rnn.LSTM(16, layout="NTC")

    def forward(self, x):
        x = self.rms(self.attend(self.qkv(self.norm(self.image(x).reshape(0, 0, -1)))))
        x = self.activate(self.activate(self.gate(x), self.up(x)))
        return self.out(self.lstm(x))


@pytest.mark.parametrize("auto", [False, True])
def test_every_op_can_be_compressed_and_recomputed(auto, sharing):
    net, x = gs.convert(EveryOp(), 1.0), noise(4, 3, 14, 14)
    net.initialize(mx.init.Xavier())

    def gradients():
        with autograd.record():
            y = net(x).square()
        y.backward(retain_graph=True)
        y.backward()
        learning = [p for p in net.collect_params().values() if p.grad_req != "null"]
        return np.concatenate([p.grad().asnumpy().ravel() for p in learning])

    exact = gradients()
    gs.recompute(gs.compress_activations(net, 16), auto)
    assert 0 < np.linalg.norm(gradients() - exact) < 1e-3 * np.linalg.norm(exact)


def test_a_stock_weight_is_not_read_while_mkldnn_changes_its_layout():
    """It does so behind a convolution that predicts, and undoes it behind one that trains."""
    run_script("""
        stock = gluon.nn.Conv2D(256, 3, in_channels=256, use_bias=False)
        (net := gluon.nn.Sequential()).add(gs.nn.Conv2D(256, 1, in_channels=1), stock)
        gs.recompute(net).initialize()
        x = noise(1, 1, 3, 3)
        expected = stock.weight.data().sum((0, 2, 3)).asnumpy()
        for _ in range(100):
            net(x).wait_to_read()
            with autograd.record():
                y = net(x)
            y.backward()
            assert_close(net[0].bias.grad(), expected)
    """)
