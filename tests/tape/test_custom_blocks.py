"""Users' own Blocks, buffers, and VariationalDense."""

import numpy as np
import pytest
from candidates import assert_candidates
from helpers import assert_close, assert_twins, noise, perturb, train
from numpy.testing import assert_allclose

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


class Gated(gluon.Block):
    def __init__(self):
        super().__init__()
        self.weight = gs.get_weight(self.params, "weight", (96, 96), budget=0.1)
        self.shift = gs.get_weight(self.params, "shift", 96, budget=0.5)
        self.norm = gluon.nn.BatchNorm(in_channels=96)

    @gs.regenerate
    def forward(self, x):
        w = self.weight.data()
        y = nd.Dropout(self.norm(nd.dot(x, w)), 0.3) + self.shift.data().reshape(1, -1)
        return nd.FullyConnected(y.tanh(), w, num_hidden=96, no_bias=True), [w[-1]]


@pytest.mark.parametrize("req", ["write", "null"])
def test_regenerate_changes_no_result(backend, req):
    block = Gated()
    block.initialize()
    stock = gs.to_dense(perturb(block))
    block.weight.grad_req = req

    def call(net, x):
        mx.random.seed(3)
        return net(net(x)[0])

    assert_twins(block, stock, noise(5, 96), call=call)
    assert_close(block.norm.running_mean.data(), stock.norm.running_mean.data())


def test_regenerate_with_a_retained_graph():
    weight, x = gs.get_weight(gluon.ParameterDict(), "weight", (96, 96)), noise(5, 96)
    weight.initialize()
    x.attach_grad()
    with autograd.record():
        y = gs.regenerate(lambda: nd.dot(x, weight.data()))()
    for retain in (True, False):
        y.backward(retain_graph=retain)
        assert_close(x.grad, weight.data().sum(1).tile((5, 1)))


def test_a_weight_that_escapes_regenerate_is_there_for_backward():
    weight = gs.get_weight(gluon.ParameterDict(), "weight", (96, 96))
    weight.initialize()
    x, escaped = noise(5, 96), []
    x.attach_grad()
    with autograd.record():
        gs.regenerate(lambda: escaped.append(nd.dot(x, weight.data())) or x + 1)()
    escaped[0].backward()
    assert_close(x.grad, weight.data().sum(1).tile((5, 1)))


class Projected(gluon.Block):
    def __init__(self, persistent, seed=0):
        super().__init__()
        self.projection = gs.nn.Buffer(noise(20, 20, seed=seed), persistent)
        self.weight = gs.get_weight(self.params, "weight", (20, 4), budget=0.5)

    def forward(self, x):
        return nd.dot(nd.dot(x, self.projection.data(x.ctx)), self.weight.data(x.ctx))


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("checkpoint", [True, False])
def test_buffers(persistent, checkpoint, tmp_path):
    net, other, path = Projected(persistent), Projected(persistent, seed=1), str(tmp_path / "f")
    net.initialize()
    train(net, gs.Trainer(net.collect_params(), "sgd", {"wd": 0.1}), 2)
    assert_close(net.projection.data(), noise(20, 20))
    gs.save_checkpoint(path, net) if checkpoint else net.save_parameters(path)
    gs.load_checkpoint(path, other) if checkpoint else other.load_parameters(path)
    assert ((tmp_path / "f").stat().st_size > 1600) == persistent
    assert_close(other.projection.data(), noise(20, 20, seed=0 if persistent else 1))
    train(other, gs.Trainer(other.collect_params(), "sgd"), 1)
    other.collect_params().reset_ctx(mx.cpu(1))
    assert other.projection.data().ctx == other(nd.ones((1, 20), mx.cpu(1))).ctx == mx.cpu(1)


def test_a_fixed_random_projection(tmp_path):
    net = gluon.nn.Sequential()
    net.add(gs.nn.Dense(30, budget=0.5), gs.nn.Dense(500, budget=0), gs.nn.Dense(4))
    net.initialize()
    trainer = gs.Trainer(net.collect_params(), "adam")
    train(net, trainer, 2)
    assert net[0].weight.delta.asnumpy().any()
    assert [tuple(row[3:8]) for row in gs.summary(net, trainer).seeded[2:4]] == [(0,) * 5] * 2
    assert gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 1) > 0
    net[1].save_parameters(str(tmp_path / "f"))
    assert (tmp_path / "f").stat().st_size < 300


def variational(**options):
    layer = gs.nn.VariationalDense(5, budget=0.4, log_variance=-2, **options)
    layer.initialize(mx.init.Normal(0.5))
    layer(noise(1, 8))
    for weight in (layer.weight, layer.bias, layer.log_variance, layer.bias_log_variance):
        weight.delta[:] = noise(len(weight.indices))
    return layer


def test_variational_moments_match_sampled_weights(backend):
    layer, x, count = variational(), noise(1, 8), 100_000
    w, b, log_w, log_b = (p.data().asnumpy() for p in layer.collect_params().values())
    rng = np.random.default_rng(0)
    explicit = rng.normal(w, np.exp(log_w / 2), (count, 5, 8)) @ x.asnumpy()[0]
    explicit += rng.normal(b, np.exp(log_b / 2), (count, 5))
    assert_close(layer(x), x.asnumpy() @ w.T + b)
    assert_close(gs.to_dense(layer)(x), layer(x))
    layer.sample = True
    ours = layer(x.tile((count, 1))).asnumpy()
    assert_allclose(ours.mean(0), explicit.mean(0), atol=0.03)
    assert_allclose(np.cov(ours.T), np.cov(explicit.T), atol=0.03, rtol=0.03)


class StockVariational(gluon.Block):
    """The same layer from stock operators on whole arrays."""

    def __init__(self, layer):
        super().__init__()
        self.sigma = layer.prior_sigma
        for name, weight in layer.collect_params().items():
            self.params.get(
                name, shape=weight.shape, init=mx.init.Constant(weight.data().asnumpy())
            )
        self.initialize()

    def forward(self, x):
        w, b, log_w, log_b = (p.data() for p in self.params.values())
        deviation = (nd.dot(x * x, log_w.exp().T) + log_b.exp()).sqrt()
        return nd.dot(x, w.T) + b + deviation * nd.random.normal(shape=deviation.shape)

    def kl(self):
        arrays = [p.data().reshape(-1) for p in self.params.values()]
        mean, log_var = nd.concat(*arrays[:2], dim=0), nd.concat(*arrays[2:], dim=0)
        if self.sigma:
            return (
                np.log(self.sigma)
                - log_var / 2
                + (log_var.exp() + mean**2) / (2 * self.sigma**2)
                - 0.5
            ).sum()
        log_alpha = log_var - (mean**2).log()
        return (
            0.63576 * (1 - (1.8732 + 1.48695 * log_alpha).sigmoid())
            + (-log_alpha).exp().log1p() / 2
        ).sum()


@pytest.mark.parametrize("prior_sigma", [None, 0.7])
def test_variational_gradients_and_kl(backend, prior_sigma):
    layer = variational(prior_sigma=prior_sigma)
    stock = StockVariational(layer)

    def call(net, x):
        mx.random.seed(1)
        return net(x), net.kl()

    def run(net):
        with autograd.record():
            y, kl = call(net, noise(3, 8))
            loss = y.sum() + kl / 3
        loss.backward()

    assert_twins(layer, stock, noise(3, 8), call=call)
    assert_candidates(layer, stock, run)


def test_the_log_uniform_kl_is_close_to_its_integral():
    """Up to a constant, KL = E log|e| - log(alpha) / 2, for e ~ N(1, alpha)."""
    draws = np.random.default_rng(0).standard_normal(10**6)
    gaps = []
    for log_alpha in (-6, -2, 0, 2, 6):
        layer = gs.nn.VariationalDense(1, in_units=1, use_bias=False, log_variance=log_alpha)
        layer.initialize("ones")
        integral = np.log(abs(1 + np.exp(log_alpha / 2) * draws)).mean() - log_alpha / 2
        gaps.append(layer.kl().asscalar() - integral)
    assert np.ptp(gaps) < 0.02


def test_a_tiny_variance_survives_set_data():
    layer = gs.nn.VariationalDense(1, in_units=4, use_bias=False, budget=1.0, sample=True)
    layer.initialize("zeros")
    layer.log_variance.set_data(nd.full((1, 4), -18))
    assert layer(nd.ones((10_000, 4))).asnumpy().std() == pytest.approx(2 * np.exp(-9), rel=0.05)
