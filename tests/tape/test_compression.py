"""`gs.compress_activations` against a stock net that holds the same values."""

import pickle

import numpy as np
import pytest
from helpers import Residual, assert_close, assert_same_values, chain_twins, noise
from numpy.testing import assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6


def convnet():
    first = nn.Conv2D(6, 3, padding=1, use_bias=False), nn.BatchNorm(), nn.Activation("relu")
    second = nn.Conv2D(6, 3, groups=6, use_bias=False), nn.BatchNorm(), RELU6(), nn.MaxPool2D()
    last = nn.Conv2DTranspose(4, 2), nn.Dense(40, "relu"), nn.LayerNorm(), nn.Dense(3)
    return [*first, Residual(6), *second, *last]


NETS = {
    "convolutional": (convnet, (9, 3, 10, 10)),
    "small lstm": (lambda: [gluon.rnn.LSTM(12, input_size=10)], (6, 8, 10)),
    "short lstm": (lambda: [gluon.rnn.LSTM(20, input_size=20)], (2, 16, 20)),
    "gru": (lambda: [gluon.rnn.GRU(12, bidirectional=True, input_size=10)], (6, 8, 10)),
    "elman": (lambda: [gluon.rnn.RNN(12, input_size=10)], (6, 8, 10)),
}


def one_pass(net, x, like=None):
    """The output, and all gradients as one vector, at the positions that `like` tracks."""
    with autograd.record():
        y = net(x)
    y.backward(noise(*y.shape))
    pairs = zip(net.collect_params().values(), (like or net).collect_params().values())
    parts = [
        p.grad().asnumpy().ravel()[... if like is None else getattr(ours, "indices", ...)]
        for p, ours in pairs
        if p.grad_req != "null"
    ]
    return y.asnumpy(), np.concatenate(parts)


def distance(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("name", NETS)
def test_results_are_exact_and_each_bit_halves_the_gradients_error(backend, sharing, name):
    net, stock = chain_twins(NETS[name][0], x := noise(*NETS[name][1]))
    (y, exact), truth = one_pass(net, x), one_pass(stock, x, net)[1]
    for bits, limit in ((4, 0.3), (8, 0.02), (16, 1e-4)):
        found, gradient = one_pass(gs.compress_activations(net, bits), x)
        assert_array_equal(found, y)
        assert distance(gradient, truth) < limit and distance(gradient, exact) > limit / 100
    assert_array_equal(one_pass(gs.compress_activations(net, 32), x)[1], exact)


@pytest.mark.parametrize("name", ["convolutional", "small lstm"])
def test_the_mean_of_many_gradients_is_the_exact_one(sharing, name):
    net, stock = chain_twins(NETS[name][0], x := noise(*NETS[name][1]))
    gs.compress_activations(net, 4)
    found, truth = [one_pass(net, x)[1] for _ in range(64)], one_pass(stock, x, net)[1]
    assert distance(np.mean(found, 0), truth) < distance(found[0], truth) / 5


def test_a_relu_passes_exactly_what_it_would():
    """Without a normalization, the input's gradient depends on nothing but the gates."""
    layers = nn.Dense(50, "relu"), nn.Dense(50), nn.Activation("relu"), nn.Dense(2)
    net, x, found = chain_twins(lambda: layers, noise(30, 20))[0], noise(30, 20), []
    x.attach_grad()
    for bits in (32, 4):
        one_pass(gs.compress_activations(net, bits), x)
        found.append(x.grad.asnumpy())
    assert_array_equal(*found)


def test_a_wide_feature_does_not_drown_the_others_in_batch_norm():
    net, stock = chain_twins(lambda: [nn.BatchNorm(), nn.Dense(9)], noise(64, 9))
    x = noise(64, 9) * nd.array([1e5] + [1] * 8)
    gs.compress_activations(net)
    one_pass(net, x), one_pass(stock, x)
    assert distance(net[0].gamma.grad().asnumpy(), stock[0].gamma.grad().asnumpy()) < 0.03


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_reaches_the_gradient(bad):
    layer, x = gs.compress_activations(gs.nn.Dense(3, budget=1.0)), noise(30, 20)
    layer.initialize()
    x[4, 5] = bad
    assert np.isnan(one_pass(layer, x)[1]).any()


def start(seed):
    mx.random.seed(seed)
    net = chain_twins(convnet, noise(9, 3, 10, 10))[0]
    gs.recompute(gs.compress_activations(net, 4), auto=True)
    return net, gs.Trainer(net.collect_params(), "adam", recipe=gs.Recipe(12))


def fit(net, trainer, steps):
    for _ in range(steps):
        one_pass(net, noise(9, 3, 10, 10))
        trainer.step(9)
    return net


def test_a_run_repeats_and_resumes_exactly_with_both_switches(sharing, tmp_path):
    net, trainer = start(1)
    gs.save_checkpoint(tmp_path / "f", fit(net, trainer, 3), trainer)
    assert_same_values(fit(*start(1), 6), fit(net, trainer, 3))
    for seed, steps in ((2, 0), (1, 4)):  # a fresh net, and one that has gone further
        fit(*(resumed := start(seed)), steps)
        gs.load_checkpoint(tmp_path / "f", *resumed)
        assert_same_values(fit(*resumed, 3), net)


def test_dropout_draws_what_it_would_have():
    net, x = chain_twins(lambda: [nn.Dense(50), nn.Dropout(0.5)], noise(30, 20))[0], noise(30, 20)
    found = []
    for bits in (32, 8):
        mx.random.seed(1)
        found.append([one_pass(gs.compress_activations(net, bits), x)[0] for _ in range(2)])
    assert_array_equal(*found)


def test_it_may_come_before_convert_and_follows_a_pickle():
    net, x = gs.compress_activations(nn.Dense(3, in_units=20), 4), noise(30, 20)
    gs.convert(net, 1.0).initialize()
    twin, dense = pickle.loads(pickle.dumps(net)), gs.to_dense(net)
    assert 0.01 < distance(one_pass(twin, x)[1], one_pass(dense, x)[1]) < 0.3
    assert_close(dense(x), twin(x))


@pytest.mark.parametrize("bits", [0, 2, 8.0, "8", True, None])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="4, 8, 16 or 32"):
        gs.compress_activations(nn.Dense(3), bits)
