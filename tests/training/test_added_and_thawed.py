"""Rows that are added to a table, and layers that are thawed, learn."""

import numpy as np
import pytest
from helpers import assert_same_values, mlp, train, values

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def words(budget, on_base, tied, rows=30):
    mx.random.seed(0)
    net, table = gluon.nn.Sequential(), gluon.nn.Embedding(rows, 16)
    shared = table.params if tied else None
    net.add(table, gluon.nn.Dense(rows, in_units=16, params=shared))
    if on_base:
        net.initialize(mx.init.Xavier())
    gs.convert(net, budget, 1, base=on_base)
    if not on_base:
        net.initialize(mx.init.Xavier())
    return net


def fixed(net):
    return gs.Trainer(net.collect_params(), "adam", recipe=gs.Recipe(), selection=gs.Fixed())


def fit(net, trainer, steps):
    ids = nd.arange(net[0].weight.shape[0])
    for _ in range(steps):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(ids), ids % 30)
        loss.backward()
        trainer.step(len(ids))
    return net


@pytest.mark.parametrize("budget", [0.125, 100])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("on_base", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_every_added_row_learns_though_positions_are_fixed(tied, on_base, steps, budget):
    trainer = fixed(net := words(budget, on_base, tied))
    old, count = values(fit(net, trainer, steps))[0], len(net[0].weight.indices)
    net[0].resize(36)
    first = values(net)[0]
    assert first[:30].tobytes() == old.tobytes()
    assert (values(fit(net, trainer, 3))[0] != first)[30:].any(axis=1).all()
    assert len(net[0].weight.indices) == (count if budget == 100 else round(count * 1.2))


def test_rows_that_were_added_before_a_save(tmp_path):
    def start():
        net = words(100, True, False)
        return net, fixed(net)

    (net, trainer), resumed, loaded = start(), start(), start()
    for each in (fit(net, trainer, 2), resumed[0], fit(*loaded, 2)):
        each[0].resize(36)
    fit(*loaded, 1)
    gs.save_checkpoint(tmp_path / "f", net, trainer)
    gs.load_checkpoint(tmp_path / "f", *resumed)
    gs.load_checkpoint(tmp_path / "f", loaded[0])
    assert_same_values(fit(net, trainer, 3), fit(*resumed, 3))
    assert values(fit(*loaded, 3))[0][30:].any(axis=1).all()


def test_pinned_columns_go_on_in_the_new_rows():
    table = gs.nn.Embedding(3, 4, track=np.s_[:, 1])
    table.initialize()
    table.resize(5)
    assert table.weight.indices.tolist() == [1, 5, 9, 13, 17]


def test_a_share_given_to_set_budget_grows_with_the_table():
    table = gs.nn.Embedding(50, 8, budget=10)
    gs.set_budget(table, 0.25)
    table.resize(100)
    table.initialize()
    table.resize(200)
    assert len(table.weight.indices) == 400
    gs.set_budget(table, 30)
    table.resize(300)
    assert len(table.weight.indices) == 30


def partly_frozen(budget=0.2):
    net = mlp(gluon.nn)
    net[1].collect_params().setattr("grad_req", "null")
    return gs.convert(net, budget, base=True)


@pytest.mark.parametrize("when", ["at once", "in training", "inside base_only", "before a load"])
def test_a_thawed_layer_learns_as_densely_as_the_others(when, tmp_path):
    net = partly_frozen()
    trainer, before = fixed(net), values(net)
    train(net, trainer, 0 if when == "at once" else 2).save_parameters(path := str(tmp_path / "f"))
    if when == "inside base_only":
        with gs.base_only(net):
            net[1].collect_params().setattr("grad_req", "write")
    else:
        net[1].collect_params().setattr("grad_req", "write")
    if when == "before a load":
        train(net, trainer, 1).load_parameters(path)
    after = values(train(net, trainer, 1))
    density = (len(net[0].weight.indices) + len(net[2].weight.indices)) / 700
    assert [(after[n] != before[n]).sum() for n in (2, 3)] == [round(750 * density), 25]


def test_a_budget_of_zero_is_not_thawed():
    for net in (gs.convert(mlp(gluon.nn), 0, base=True), mlp(budget=0)):
        for req in ("null", "write"):
            net.collect_params().setattr("grad_req", req)
        assert gs.summary(net).stored_values == 0
