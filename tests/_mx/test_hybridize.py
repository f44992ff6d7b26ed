"""`hybridize()`, Symbols and shape inference on seeded nets."""

import copy
import pickle

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_close,
    assert_same_state,
    assert_twins,
    copy_into,
    mlp,
    noise,
    perturb,
)

import gluon_seeded as gs
from gluon_seeded.weight import materialize

import mxnet as mx
from mxnet import autograd, gluon, nd


class Scaled(gluon.HybridBlock):
    """It can be traced inside its parent, but could not be compiled alone."""

    def hybrid_forward(self, F, x, factor):
        return x * factor


class Parent(gluon.HybridBlock):
    def __init__(self, nn, rnn, **options):
        super().__init__()
        self.stock = gluon.nn.HybridSequential()
        self.stock.add(gluon.nn.Conv1D(4, 1), gluon.nn.BatchNorm(), gluon.nn.Activation("tanh"))
        self.conv, self.scaled = nn.Conv1D(4, 2, activation="tanh", **options), Scaled()
        self.lstm, self.out = rnn.LSTM(5, layout="NTC", **options), nn.Dense(6, **options)
        self.gate = self.params.get("gate", shape=(2, 0), allow_deferred_init=True)

    def hybrid_forward(self, F, x, gate):
        x = self.out(self.lstm(self.scaled(self.conv(self.stock(x) + self.stock(-x)), 3)))
        return F.FullyConnected(x, gate, num_hidden=2, no_bias=True)


@pytest.mark.parametrize(
    "options", [{}, {"static_alloc": True, "static_shape": True}, {"inline_limit": 0}]
)
def test_a_net_of_layers_is_not_compiled_at_all(options, built):
    net, x = Parent(gs.nn, gs.rnn, budget=0.3), noise(3, 2, 6)
    net.initialize(mx.init.Xavier())
    net.hybridize(**options)
    net(x)
    assert_twins(net, copy_into(Parent(gluon.nn, gluon.rnn), perturb(net)), x, passes=2)
    assert not built and net.stock._cached_op is None


@pytest.fixture
def built(monkeypatch):
    """One item for each call of a compiled graph on built weights."""
    seen, together = [], materialize.together
    counting = staticmethod(lambda *given: seen.append(1) or together(*given))
    monkeypatch.setattr(gs.SeededWeight, "build_together", counting)
    return seen


class Wavy(gluon.HybridBlock):
    """A few small weights among many stock operators."""

    def __init__(self, units=6):
        super().__init__()
        self.dense, self.norm = gluon.nn.Dense(units), gluon.nn.BatchNorm()
        self.table, self.calls = gluon.nn.Embedding(9, units), 0

    def hybrid_forward(self, F, x, ids, unused=None):
        self.calls += 1
        y = self.norm(self.dense(x) * self.table(ids))
        for _ in range(5):
            y = y.sin() * 2
        return y, [y.square()]


def wavy(units=6):
    net, inputs = gs.convert(Wavy(units), 0.5), (noise(4, 5), nd.array([0, 3, 8, 3]))
    net.initialize(mx.init.Normal(0.5))
    net.hybridize(static_alloc=True, static_shape=True)
    net(*inputs)
    return perturb(net), inputs


def test_small_weights_among_stock_operators_are_built_for_a_compiled_graph(built):
    net, inputs = wavy()
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
    for _ in range(3):
        stock = copy_into(Wavy(), net)
        assert_twins(net, stock, *inputs, input_grad=False)
        assert_same_state(net, stock)
        trainer.step(4)
    assert len(built) == 4 and net.calls == 1
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), gs.to_dense(net)):
        assert_close(twin(*inputs)[0], net(*inputs)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.dense.register_forward_hook(lambda _, __, y: y.asnumpy()),
        gs.compress_activations,
        lambda net: gs.recompute(net.dense),
    ],
)
def test_what_needs_arrays_ends_that(built, change):
    net, inputs = wavy()
    change(net), built.clear()
    assert_twins(net, copy_into(Wavy(), net), *inputs, input_grad=False)
    assert not built


def test_large_weights_are_never_built(built):
    wavy(100_000)
    assert not built


def test_a_compiled_graph_follows_a_resized_table(built):
    net, (x, _) = wavy()
    net.table.resize(12, np.ones(6))
    (stock := Wavy()).table = gluon.nn.Embedding(12, 6)
    for ours, theirs in zip(net.collect_params().values(), stock.collect_params().values()):
        theirs._load_init(ours.data().copy(), mx.cpu())
    assert_close(net(x, ids := nd.array([11, 0, 9, 2]))[0], stock(x, ids)[0])
    assert len(built) == 2


def test_a_net_without_seeded_weights_compiles_whole():
    net = Parent(gluon.nn, gluon.rnn)
    net.initialize()
    net.hybridize()
    net(noise(3, 2, 6))
    assert net._cached_op is not None and net.stock._cached_op is None


def test_a_seeded_layer_that_joins_after_hybridize():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Flatten())
    net.hybridize()
    net.add(gs.nn.Embedding(10**8, 64, budget=9))
    net.initialize()
    assert net(nd.ones((2, 1, 3))).shape == (2, 3, 64)


def test_export_names_the_way_to_it(tmp_path):
    net = mlp()
    net.hybridize()
    net(noise(1, 20))
    with pytest.raises(RuntimeError, match=r"gs\.to_dense"):
        net.export(str(tmp_path / "net"))
    assert not list(tmp_path.iterdir())


def test_infer_shape():
    net = gluon.nn.HybridSequential()
    net.add(gs.nn.Conv2D(4, 3), gs.nn.VariationalDense(7), gs.nn.Dense(2))
    net.infer_shape(noise(1, 3, 5, 5))
    assert [layer.weight.shape for layer in net] == [(4, 3, 3, 3), (7, 36), (2, 7)]
    net.initialize()
    assert net[1].log_variance.data().shape == (7, 36)


def test_a_symbol_block_of_a_seeded_net_computes_what_it_does():
    net, data = perturb(mlp(budget=0.3)), mx.sym.var("data")
    traced = gluon.SymbolBlock(net(data), data, net.collect_params())
    assert_close(traced(noise(2, 20)), net(noise(2, 20)))


def critic(nn, **options):
    net = gluon.nn.HybridSequential()
    net.add(nn.Conv1D(3, 2, activation="tanh", **options), nn.Dense(1, **options))
    net.initialize(mx.init.Normal(0.5))
    net(noise(4, 2, 5))
    return net


def test_a_gradient_of_a_gradient_is_refused_by_name():
    net, x = critic(gs.nn, budget=0.5), noise(4, 2, 5)
    x.attach_grad()
    with autograd.record():
        penalty = autograd.grad(net(x), [x], create_graph=True)[0].square().sum()
    with pytest.raises(NotImplementedError, match=r"create_graph.*finite difference"):
        penalty.backward()


def test_the_documented_penalty_has_the_true_gradient():
    """The truth is a float64 difference of the exact penalty, in NumPy."""
    page = ROOT / "docs/converting.md"
    with open(page, encoding="utf-8") as file:
        source = file.read().split("def gradient_penalty")[1].split("\n\n\n")[0]
    scope = {"autograd": autograd, "nd": nd}
    exec(f"def gradient_penalty{source}", scope)
    net, x = critic(gs.nn, budget=0.5), noise(4, 2, 5)
    with autograd.record():
        penalty = scope["gradient_penalty"](net, x).sum()
    penalty.backward()

    kernel, bias, head, _ = (
        p.data().asnumpy().astype(float) for p in net.collect_params().values()
    )
    windows = np.lib.stride_tricks.sliding_window_view(x.asnumpy(), 2, axis=2)

    def exact(kernel, head):
        hidden = np.tanh(np.einsum("ncti,oci->not", windows, kernel) + bias[:, None])
        taps = np.einsum("not,oci->ncti", (1 - hidden**2) * head.reshape(3, 4), kernel)
        slope = np.pad(taps[..., 0], [(0, 0), (0, 0), (0, 1)])
        slope[:, :, 1:] += taps[..., 1]
        return ((np.linalg.norm(slope, axis=(1, 2)) - 1) ** 2).sum()

    assert penalty.asscalar() == pytest.approx(exact(kernel, head), rel=1e-3)
    for layer, values in zip(net, (kernel, head)):
        slopes = []
        for at in layer.weight.indices:
            before = exact(kernel, head)
            values.flat[at] += 1e-7
            slopes.append((exact(kernel, head) - before) / 1e-7)
        np.testing.assert_allclose(layer.weight.grad().asnumpy(), slopes, rtol=0.01, atol=0.005)


@pytest.mark.parametrize("static", [False, True])
def test_a_stock_child_that_returns_its_input(static):
    net = gluon.contrib.nn.HybridConcurrent(1)
    net.add(gluon.contrib.nn.Identity(), gs.nn.Dense(3, weight_initializer="zeros"))
    net.initialize()
    net.hybridize(static_alloc=static)
    x = noise(2, 3)
    x.attach_grad()
    with autograd.record():
        y = net(x)
    y.backward()
    assert (x.grad.asnumpy() == 1).all()


def test_a_compiled_bias_learns_beside_a_frozen_weight(built):
    net, inputs = wavy()
    (stock := copy_into(Wavy(), net)).dense.weight.grad_req = "write"
    net.dense.weight.grad_req = "null"
    for each in (net, stock):
        with autograd.record():
            y = each(*inputs)[0]
        y.backward(noise(*y.shape))
    assert len(built) == 2
    assert_close(net.dense.bias.grad(), stock.dense.bias.grad())


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_hybridized_table_grows_where_an_eager_one_does(is_tied, built):
    class Words(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.table = gluon.nn.Embedding(40, 8)
            shared = self.table.params if is_tied else None
            self.head = gluon.nn.Dense(40, use_bias=False, in_units=8, params=shared)

        def hybrid_forward(self, F, ids):
            return self.head(self.table(ids).sin() * 2).sin() * 2

    found = []
    for is_hybridized in (False, True):
        (net := gs.convert(Words(), 0.3, seed=0)).initialize(mx.init.Normal(0.5))
        net.hybridize(is_hybridized)
        trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(4))
        for step in range(4):
            with autograd.record():
                y = net(nd.arange(5) + 5 * step)
            y.backward(noise(*y.shape))
            trainer.step(5)
        found.append(net.table.weight.indices.tolist())
    assert found[0] == found[1] and bool(built) != is_tied


@pytest.mark.parametrize("layout", ["TNC", "NTC"])
def test_a_recurrent_layers_own_operators_do_not_get_it_compiled(layout, built):
    (net := gluon.nn.HybridSequential()).add(gs.rnn.LSTM(4, layout=layout, input_size=3))
    net.initialize(), net.hybridize()
    assert net(noise(2, 2, 3)).shape == (2, 2, 4) and not built
