"""Sparse Parameters, gradients and inputs, and the rarer arguments of recurrent layers."""

import itertools

import numpy as np
import pytest
from candidates import assert_candidates
from helpers import (
    FIXTURES,
    assert_close,
    assert_twins,
    copy_into,
    noise,
    perturb,
    values,
)

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def fit(net, trainer, steps, contexts=(None,)):
    for step in steps:
        for number, ctx in enumerate(contexts):
            with autograd.record():
                loss = (net(nd.array([step % 4, 5 + number], ctx)) - 1).square().sum()
            loss.backward()
        trainer.step(1)
    return net


@pytest.mark.parametrize("contexts", [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]], ids=len)
@pytest.mark.parametrize(
    ("table", "optimizer"),
    [
        *itertools.product(["storage", "gradient", "seeded"], ["sgd", "adam", "adagrad"]),
        ("seeded", "rmsprop"),
    ],
)
def test_sparse_tables_train_as_in_gluon(table, optimizer, contexts, tmp_path):
    def build(nn, kind, **options):
        net = gluon.nn.Sequential()
        if table == "storage":
            net.add(gluon.contrib.nn.SparseEmbedding(9, 4))
        elif table == "gradient":
            net.add(gluon.nn.Embedding(9, 4, sparse_grad=True))
        else:
            net.add(nn.Embedding(9, 4, sparse_grad=True, **options))
        net.add(nn.Dense(2, in_units=4, **options))
        net.initialize(ctx=contexts)
        settings = {
            "learning_rate": 0.1,
            **({"momentum": 0.9, "wd": 0.1} if optimizer == "sgd" else {}),
        }
        trainer = kind(net.collect_params(), optimizer, settings)
        for number, param in enumerate(net.collect_params().values()):
            param.set_data(noise(*param.shape, seed=number) / 3)
        return net, trainer

    ours, ids = build(gs.nn, gs.Trainer, budget=1.0), nd.arange(9)
    gs.save_checkpoint(tmp_path / "f", fit(*ours, range(3), contexts), ours[1])
    gs.load_checkpoint(tmp_path / "f", *(resumed := build(gs.nn, gs.Trainer, budget=1.0)))
    expected = fit(*build(gluon.nn, gluon.Trainer), range(6), contexts)(ids)
    for pair in (ours, resumed):
        assert_close(fit(*pair, range(3, 6), contexts)(ids), expected)


def test_a_lazy_table_leaves_rows_that_were_not_looked_up():
    table = gs.nn.Embedding(9, 8, sparse_grad=True, budget=0.5)
    table.initialize()
    trainer = gs.Trainer(table.collect_params(), "adam", clip_global_norm=1)
    before = values(fit(table, trainer, [0]))[0]
    changed = values(fit(table, trainer, [1]))[0] != before
    assert np.flatnonzero(changed.any(1)).tolist() == [1, 5]


def test_padding_ids_read_and_train_row_zero_as_in_gluon():
    table = gs.nn.Embedding(9, 4, budget=0.5)
    table.initialize()
    stock = copy_into(gluon.nn.Embedding(9, 4), perturb(table))
    assert_twins(table, stock, nd.array([[3, -1, 0], [8, -100, -1]]), input_grad=False)


@pytest.mark.parametrize("share", [0, 0.005, 0.5])
def test_csr_input(backend, share):
    x = (noise(5, 600) * nd.array(np.random.default_rng(0).random((5, 600)) < share)).tostype("csr")
    layer = gs.nn.Dense(7, "relu", budget=0.3, bias_initializer="ones")
    layer.initialize()
    layer(x)
    stock = copy_into(gluon.nn.Dense(7, "relu"), perturb(layer))
    assert_close(layer(x), stock(x.tostype("default")))

    def run(net):
        with autograd.record():
            loss = net(x if net is layer else x.tostype("default")).square().sum()
        loss.backward()

    assert_candidates(layer, stock, run)
    assert_close(layer.bias.grad(), stock.bias.grad())
    stock = copy_into(stock, layer)
    run(layer), run(stock)
    assert_close(layer.weight.grad(), stock.weight.grad().asnumpy().flat[layer.weight.indices])


@pytest.mark.parametrize(
    "make",
    [
        lambda net: net[0](noise(3, 4)),
        lambda net: (
            net[1](nd.array([1, 2, 2])).reshape(3, 3)
            if type(net[1]) is gluon.nn.Embedding
            else net[1](nd.array([1, 2, 2]))
        ),
        lambda net: net[0].weight.data(),
    ],
)
def test_a_sparse_product_can_follow(make):
    def build(nn, **options):
        net = gluon.nn.Sequential()
        net.add(nn.Dense(3, in_units=4, **options), nn.Embedding(5, 3, **options))
        net.initialize()
        return net

    seeded, edges = build(gs.nn, budget=0.5), nd.array([[0, 2, 0], [0, 1, 1]]).tostype("csr")
    stock = copy_into(build(gluon.nn), seeded)
    assert_twins(seeded, stock, call=lambda net: nd.sparse.dot(edges, make(net)))


@pytest.mark.parametrize("both_ways", [False, True])
def test_projection_clipping_and_lengths_against_numpy(both_ways):
    options = {"projection_size": 3, "state_clip_min": -0.2, "state_clip_max": 0.3}
    layer = gs.rnn.LSTM(5, bidirectional=both_ways, use_sequence_length=True, budget=0.5, **options)
    layer.initialize(mx.init.Normal(1))
    x, lengths = noise(4, 3, 2), [4, 1, 3]
    outputs, (hidden, cells) = layer(x, layer.begin_state(3), nd.array(lengths, dtype="int32"))
    expected = np.zeros((4, 3, 1 + both_ways, 3))
    for side, example in np.ndindex(1 + both_ways, 3):
        i2h, h2h, h2r = (
            getattr(layer, f"{'lr'[side]}0_{link}_weight").data().asnumpy()
            for link in ("i2h", "h2h", "h2r")
        )
        h, c = np.zeros(3), np.zeros(5)
        for time in range(lengths[example])[:: -1 if side else 1]:
            gates = (i2h @ x.asnumpy()[time, example] + h2h @ h).reshape(4, 5)
            enter, keep, _, leave = 1 / (1 + np.exp(-gates))
            c = np.clip(keep * c + enter * np.tanh(gates[2]), -0.2, 0.3)
            expected[time, example, side] = h = h2r @ (leave * np.tanh(c))
        assert_close(hidden[side, example], h)
        assert_close(cells[side, example], c)
    assert_close(outputs, expected.reshape(4, 3, -1))
    with pytest.raises(ValueError, match="3 lengths from 0 to 4"):
        layer(x, layer.begin_state(3), nd.array([5, 1, 1]))


def test_projection_gradients_against_the_stock_cell():
    layer, x = gs.rnn.LSTM(5, projection_size=3, input_size=2, budget=0.5), noise(4, 3, 2)
    layer.initialize(mx.init.Normal(0.5))
    cell = gluon.contrib.rnn.LSTMPCell(5, 3, input_size=2)
    cell.initialize()
    parts = {name: getattr(layer, f"l0_{name}") for name in cell._reg_params}
    for name, weight in parts.items():
        getattr(cell, name).set_data(weight.data())
    for run in (lambda: layer(x), lambda: cell.unroll(4, x, layout="TNC", merge_outputs=True)[0]):
        with autograd.record():
            loss = run().square().sum()
        loss.backward()
    for name, weight in parts.items():
        assert_close(weight.grad(), getattr(cell, name).grad().asnumpy().flat[weight.indices])


def test_clipping_can_stop_a_nan():
    layer = gs.rnn.LSTM(2, state_clip_min=-1, state_clip_max=1, state_clip_nan=True)
    layer.initialize()
    _, (_, cells) = layer(noise(1, 1, 3), [nd.zeros((1, 1, 2)), nd.full((1, 1, 2), np.nan)])
    assert cells.asnumpy().tolist() == [[[-1, -1]]]


def formerly_dense():
    """Release 0.1.0 converted only the last layer. The fixture depends on this."""
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Embedding(9, 4, sparse_grad=True), gluon.nn.Dense(8, in_units=4))
    gs.convert(net, 0.5).initialize()
    return net, gs.Trainer(net.collect_params(), "adam", selection=gs.Fixed())


def test_files_from_when_convert_left_a_layer_dense_still_load():
    (net, trainer), (later, _) = formerly_dense(), formerly_dense()
    assert len(net[0].weight.indices) < 36
    with pytest.warns(UserWarning, match="budget"):
        gs.load_checkpoint(FIXTURES / "v1-sparse.checkpoint", net, trainer)
        later.load_parameters(str(FIXTURES / "v1-sparse-later.params"))
    for ours, theirs in zip(values(fit(net, trainer, range(3, 6))), values(later)):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_faded_recurrence_matches_stock_also_after_its_positions_have_moved(kind):
    layer, x = getattr(gs.rnn, kind)(24, input_size=6, budget=0.2), noise(5, 3, 6)
    layer.initialize(mx.init.Normal(0.5))
    recipe = gs.Recipe(20, fade=True)
    trainer = gs.Trainer(layer.collect_params(), "adam", {"learning_rate": 0.01}, recipe=recipe)
    for _ in range(11):
        with autograd.record():
            loss = (layer(x) - 0.5).square().sum()
        loss.backward()
        trainer.step(1)
    assert layer.l0_h2h_weight.slice.matrix.base.level == 0
    stock = getattr(gluon.rnn, kind)(24, input_size=6)
    assert_twins(layer, copy_into(stock, layer), x)
    listed = next(row for row in gs.summary(layer).seeded if "h2h_weight" in row.name)
    assert listed.optimizer_bytes == 8 * listed.stored_values
