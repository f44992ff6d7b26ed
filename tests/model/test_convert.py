import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same_values,
    mlp,
    noise,
    perturb,
    run_script,
    values,
    weights,
)

import gluon_seeded as gs
from gluon_seeded.demo.training import lenet

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("alexnet", 64),
        ("densenet121", 221),
        ("inceptionv3", 299),
        ("mobilenet0.25", 32),
        ("mobilenetv2_0.25", 32),
        ("resnet18_v1", 32),
        ("resnet18_v2", 32),
        ("squeezenet1.1", 224),
        ("vgg11_bn", 32),
    ],
)
def test_model_zoo(name, size, tmp_path):
    def build():
        return gs.convert(gluon.model_zoo.vision.get_model(name, classes=10), 0.05)

    net, x = build(), noise(2, 3, size, size)
    net.initialize(mx.init.Xavier(magnitude=2))
    net.hybridize(static_alloc=True)
    trainer = gs.Trainer(net.collect_params(), "signum", {"learning_rate": 1e-4})
    with autograd.record():
        loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), nd.array([1, 2]))
    loss.backward()
    trainer.step(2)
    assert weights(net)[0].delta.asnumpy().any()
    assert all(len(row.shape) == 1 for row in gs.summary(net).ordinary)
    gs.save_checkpoint(tmp_path / "f", net)
    gs.load_checkpoint(tmp_path / "f", loaded := build())
    ours, theirs = net(x[:1]).asnumpy(), gs.to_dense(loaded)(x[:1]).asnumpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * abs(theirs).max())


@pytest.mark.parametrize(("budget", "total"), [(2700, 2700), (0.05, 13330), (1.0, 266610), (0, 0)])
def test_the_budget_is_the_whole_net_s(budget, total):
    net = gs.convert(lenet(784, 10), budget)
    net.initialize()
    assert gs.summary(net).stored_values == total
    densities = [len(layer.weight.indices) / np.prod(layer.weight.shape) for layer in net]
    assert densities == sorted(densities)


def deferred():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(50), nn.Dense(10))
    return net


def test_deferred_shapes():
    net, x = deferred(), noise(2, 3, 9, 9)
    with pytest.raises(ValueError, match="sample="):
        gs.convert(net, 1000)
    assert not weights(net)
    assert gs.convert(net, 1000, sample=x) is net
    with pytest.raises(RuntimeError, match="not been initialized"):
        net(x)
    net.initialize()
    assert net(x).shape == (2, 10)
    assert gs.summary(net).stored_values == 1000

    net = gs.convert(deferred(), 0.05)
    net.initialize()
    net(x)
    assert [len(net[i].weight.indices) for i in (0, 3, 4)] == [17, 980, 60]


def test_seeds_come_from_structural_names():
    nets = [gs.convert(lenet(100, 100), 0.1, seed) for seed in (1, 1, 2)]
    for net in nets:
        net.initialize()
    assert_same_values(*nets[:2])
    assert len({w.seed for net in nets for w in weights(net)}) == 12


class Model(gluon.Block):
    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.table = nn.Embedding(30, 8, weight_initializer=mx.init.Constant(0.5))
            self.rnn = gluon.rnn.GRU(8, input_size=8)
            self.odd = nn.Dense(8, in_units=8, flatten=False, weight_initializer="orthogonal")
            self.out = nn.Dense(30, in_units=8, flatten=False, params=self.table.params)

    def forward(self, ids):
        return self.out(self.odd(self.rnn(self.table(ids))))


def test_ties_names_and_initializers_are_kept():
    net = Model()
    names, net.rnn.l0_h2h_weight.lr_mult = list(net.collect_params()), 0.1
    with pytest.warns(UserWarning, match=f"{net.odd.name} .*Orthogonal"):
        gs.convert(net, 0.3).initialize()
    assert list(net.collect_params()) == names
    assert isinstance(net.rnn, gs.rnn.GRU) and net.rnn.l0_h2h_weight.lr_mult == 0.1
    assert net.table.weight is net.out.weight
    assert (values(net)[0] == 0.5).all()
    assert "Orthogonal" in str(gs.summary(net))
    dense, ids = gs.to_dense(perturb(net)), nd.array([[1, 2], [3, 4]])
    assert dense.table.weight is dense.out.weight and not weights(dense)
    assert_close(dense(ids), net(ids))


def test_exclude():
    net = Model()
    with pytest.raises(ValueError, match="'nothing'"):
        gs.convert(net, 0.3, exclude=["nothing"])
    with pytest.warns(UserWarning, match=f"{net.table.name} .*shares"):
        gs.convert(net, 0.3, exclude=["out", net.odd])
    assert weights(net) == weights(net.rnn)
    assert not weights(gs.convert(lenet(5, 5), 0.3, exclude=nn.Dense))


def test_values_are_not_thrown_away_unless_asked():
    net = mlp(nn)
    net.hybridize()
    before = net(noise(2, 20))
    with pytest.raises(ValueError, match="discard_weights"):
        gs.convert(net, 0.3)
    assert_close(net(noise(2, 20)), before)
    gs.convert(net, 0.3, sample=noise(2, 20), discard_weights=True).initialize()
    assert len(weights(net)) == 6 and net(noise(2, 20)).shape == (2, 4)


@pytest.mark.parametrize("budget", [100, 10**7, 1, 2.0])
def test_a_bad_budget_leaves_the_net_alone(budget):
    net = lenet(784, 10)
    with pytest.raises(ValueError, match=str(budget)):
        gs.convert(net, budget)
    assert type(net[0]) is nn.Dense and not weights(net)


def test_export_needs_nothing_of_this_package(tmp_path):
    net, x = gs.convert(deferred(), 0.1), nd.ones((2, 3, 9, 9))
    net.initialize()
    net(x)
    dense = gs.to_dense(perturb(net))
    assert all(type(layer).__module__.startswith("mxnet") for layer in dense)
    dense.hybridize()
    dense(x)
    dense.export(str(tmp_path / "net"))
    assert b"seeded" not in (tmp_path / "net-symbol.json").read_bytes()
    imported = nn.SymbolBlock.imports(
        f"{tmp_path}/net-symbol.json", "data", f"{tmp_path}/net-0000.params"
    )
    assert_close(imported(x), net(x))


def test_converting_allocates_no_dense_weight():
    run_script("""
        base = peak_mb()
        net = gluon.model_zoo.vision.vgg11()
        gs.convert(net, 100_000, sample=nd.ones((1, 3, 224, 224))).initialize()
        assert gs.summary(net).dense_values > 130e6
        assert peak_mb() - base < 150, peak_mb() - base
    """)


def test_a_cell_inside_a_modifier():
    cell = gs.convert(gluon.rnn.ResidualCell(gluon.rnn.LSTMCell(6, input_size=6)), 0.5)
    cell.initialize()
    assert isinstance(cell.base_cell, gs.rnn.LSTMCell)
    dense, x = gs.to_dense(perturb(cell)), noise(2, 3, 6)
    assert_close(*(net.unroll(3, x, merge_outputs=True)[0] for net in (cell, dense)))


def test_aliases_and_ties_to_another_net():
    net = gluon.Block()
    net.layer = nn.Dense(9, in_units=9)
    net.alias = net.layer.weight
    with pytest.warns(UserWarning, match="outside this net"):
        assert not weights(gs.convert(nn.Dense(9, params=net.layer.params), 0.5))
    assert gs.convert(net, 0.5).alias is net.layer.weight


def test_to_dense_of_a_users_block():
    class Listed(gluon.Block):
        def __init__(self):
            super().__init__()
            self.all = [gs.get_weight(self.params, "w", (0, 3), budget=0.5)]

        def forward(self, x):
            self.all[0].complete_shape((x.shape[1], 3))
            return nd.dot(x, self.all[0].data())

    net, x = Listed(), noise(2, 5)
    net.initialize()
    y = net(x)
    dense = gs.to_dense(net)
    assert dense.all == list(dense.collect_params().values()) and not weights(dense)
    assert_close(dense(x), y)
