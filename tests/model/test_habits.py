"""Changing a seeded net by hand: its budget, its values, its copies and its vocabulary."""

import copy
import warnings

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same_values,
    backward,
    mlp,
    noise,
    perturb,
    train,
    values,
    weights,
    with_norm,
)
from numpy.testing import assert_allclose, assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def stored(net):
    return gs.summary(net).stored_values


def trained(steps=6, rule=None, **options):
    net = mlp(budget=0.2, seed=1, **options)
    settings = {"learning_rate": 0.02}
    trainer = gs.Trainer(net.collect_params(), "adam", settings, selection=rule or gs.Regrow(2))
    return train(net, trainer, steps), trainer


@pytest.mark.parametrize(("budget", "total"), [(700, 700), (0.8, 1207), (1.0, 1509)])
def test_growing_the_budget_keeps_the_outputs_and_the_optimizers_state(budget, total):
    (net, trainer), (twin, its_trainer) = trained(rule=gs.Fixed()), trained(rule=gs.Fixed())
    old, before = net[0].weight.indices, values(net)[0]
    gs.set_budget(net, budget)
    assert stored(net) == total
    assert_same_values(net, twin)
    after, expected = (
        values(train(*pair, [9]))[0] for pair in ((net, trainer), (twin, its_trainer))
    )
    assert_allclose(after.flat[old], expected.flat[old], atol=1e-6)
    new = np.setdiff1d(net[0].weight.indices, old)
    assert_allclose(abs(after - before).flat[new], 0.02, rtol=0.01)  # Adam's first step


def test_shrinking_the_budget_drops_the_smallest_deltas():
    net, trainer = trained()

    def deltas():
        return np.sort(np.concatenate([abs(layer.weight.delta.asnumpy()) for layer in net]))

    before = deltas()
    gs.set_budget(net, 159)
    assert_array_equal(deltas(), before[-100:])
    assert stored(train(net, trainer, 4)) == 159
    for bad in (30, 10**6):
        with pytest.raises(ValueError, match=f"set_budget: budget {bad} must be from 62"):
            gs.set_budget(net, bad)


def test_set_budget_before_training_and_on_fixed_layers():
    net = gluon.nn.Sequential()
    net.add(gs.nn.Dense(30, budget=0), gs.nn.Dense(30, track=np.s_[0]), gs.nn.Dense(40))
    with pytest.raises(ValueError, match="deferred"):
        gs.set_budget(net, 500)
    gs.set_budget(net, 0.5)
    net.initialize()
    net(noise(1, 20))
    assert [len(w.indices) for w in weights(net)] == [0, 0, 30, 30, 600, 40]
    gs.set_budget(net, 200)
    assert [len(w.indices) for w in weights(net)] == [0, 0, 30, 30, 100, 40]
    frozen = mlp(budget=0)
    gs.set_budget(frozen, 300)
    assert stored(train(frozen, gs.Trainer(frozen.collect_params(), "sgd"), 1)) == 300
    with pytest.warns(UserWarning, match="set_budget"):
        gs.convert(frozen, 0.5)


def test_writes_into_a_full_weight_reach_it():
    def run(layer):
        layer.initialize()
        held = layer.bias.data()
        layer.bias.set_data(nd.arange(6))
        held[0] = -1  # the other values are those of now, and not those of the copy
        layer.bias.data()[1:3] += 10
        layer.bias.data().reshape(2, 3)[1][1:] = layer.bias.data()[:2]
        layer.bias.data()[nd.array([3])] *= 2
        return layer.bias.data().asnumpy().tolist()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ours = run(gs.nn.Dense(6, in_units=2, bias_initializer="ones"))
    assert ours == run(gluon.nn.Dense(6, in_units=2)) == [-1, 11, 12, 6, -1, 11]


@pytest.mark.parametrize("how", ["forwards", "backwards", "load_dict", "another net"])
def test_an_earlier_snapshot_can_be_restored_though_budget_has_moved(how):
    net, trainer = trained(2)
    snapshot, counts = values(net), [len(w.indices) for w in weights(net)]
    train(net, trainer, 12)
    assert counts != [len(w.indices) for w in weights(net)]
    net = copy.deepcopy(net) if how == "another net" else net
    if how == "load_dict":
        net.collect_params().load_dict(dict(zip(net.collect_params(), map(nd.array, snapshot))))
    for weight, array in list(zip(weights(net), snapshot))[:: -1 if how == "backwards" else 1]:
        how == "load_dict" or weight.set_data(nd.array(array))
    for ours, theirs in zip(values(net), snapshot):
        assert_allclose(ours, theirs, atol=1e-7)
    assert stored(net) == sum(counts)
    assert how == "another net" or stored(train(net, trainer, 3)) == sum(counts)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.clip(-0.35, 0.35),
        lambda w: w * 0.1,
        lambda w: w * 0.995 + w * 0.005,
        nd.zeros_like,
        lambda w: nd.eye(*w.shape) + 2,
    ],
)
def test_set_data_takes_what_the_budget_can_hold(change):
    net, trainer = trained()
    weight = net[0].weight
    before, count = weight.data(), len(weight.indices)
    weight.set_data(change(before))
    assert_allclose(weight.data().asnumpy(), change(before).asnumpy(), rtol=1e-6, atol=1e-7)
    assert len(weight.indices) == count
    with pytest.raises(ValueError, match=f"{weight.name}.*in 599"):
        weight.set_data(noise(30, 20))
    assert_close(weight.data(), change(before))
    assert np.isfinite(values(train(net, trainer, 3))[0]).all()


def test_pinned_positions_do_not_move_for_set_data():
    layer = gs.nn.Dense(3, in_units=3, track=np.s_[0], weight_initializer="zeros")
    layer.initialize()
    with pytest.raises(ValueError, match="pinned"):
        layer.weight.set_data(nd.eye(3))


def test_entries_that_are_never_given_back_are_warned_of():
    net, trainer = trained(rule=gs.Fixed())
    net[2].weight.set_data(net[2].weight.data() + nd.one_hot(nd.zeros(4), 25))
    with pytest.warns(UserWarning, match="raised its budget by"):
        train(net, trainer, 1)


def test_copy_weights():
    net, blank, placed = with_norm(), with_norm(initialize=False), with_norm(mx.cpu(1))
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
    for steps in (2, 1):
        train(net, trainer, steps)
        for target in (blank, placed):
            gs.copy_weights(net, target)
            assert_same_values(target, net)
    assert placed[0].weight.list_ctx() == placed[1].gamma.list_ctx() == [mx.cpu(1)]
    before = values(net)
    train(net, trainer, 1)
    assert_array_equal(values(blank)[0], before[0])
    other = with_norm()
    other(noise(1, 21))
    for wrong, message in ((other, r"0\.weight.*\(30, 20\)"), (mlp(), "only one")):
        with pytest.raises(ValueError, match=message):
            gs.copy_weights(wrong, blank)
    assert_array_equal(values(blank)[-1], before[-1])


@pytest.mark.parametrize("state", ["blank", "waiting", "trained"])
@pytest.mark.parametrize("how", ["copy", "file"])
def test_a_net_that_has_not_run_yet(how, state, tmp_path):
    net, other = with_norm(), with_norm(initialize=state != "blank")
    pair = [gs.Trainer(net.collect_params(), "adam")] * (state == "trained")
    others = [gs.Trainer(other.collect_params(), "adam") for _ in pair]
    others and train(other, *others, 2)
    if how == "file":
        gs.save_checkpoint(tmp_path / "f", net, *pair)
        gs.load_checkpoint(tmp_path / "f", other, *others)
        assert list(gs.read(tmp_path / "f")) == ["0.bias", "2.bias"]
    else:
        gs.copy_weights(net, other)
    assert_array_equal(other(noise(2, 20)).asnumpy(), net(noise(2, 20)).asnumpy())
    assert_array_equal(other[0].weight.indices, net[0].weight.indices)


@pytest.mark.parametrize(
    ("rule", "error"), [(gs.Fixed(), 1e-6), (gs.Regrow(9), 1e-6), (gs.Regrow(1, 0.5), 0.02)]
)
def test_the_average_against_a_dense_one(rule, error):
    net = with_norm()
    trainer = gs.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02}, selection=rule)
    backward(net, 0)
    average, expected = gs.Average(net, 0.8), values(net)
    for step in range(20):
        train(net, trainer, [step])
        average.update()
        expected = [0.8 * mean + 0.2 * now for mean, now in zip(expected, values(net))]
    count = stored(net)
    with average.applied():
        for ours, theirs in zip(values(net), expected):
            assert_allclose(ours, theirs, atol=error, rtol=1e-5)
        assert stored(net) <= 2 * count
        with pytest.raises(RuntimeError, match="inside applied"):
            average.update()
    assert abs(values(net)[0] - expected[0]).max() > 0.03


def test_training_goes_on_after_the_average_as_if_nothing_had_happened():
    (net, trainer), (twin, its_trainer) = trained(1), trained(1)
    average = gs.Average(net, 0.9)
    for model in (train(net, trainer, 4), train(twin, its_trainer, 4)):
        backward(model, 7)
    with pytest.raises(KeyError), average.applied():
        net(noise(2, 20))
        raise KeyError
    trainer.step(16), its_trainer.step(16)
    assert_same_values(train(net, trainer, 3), train(twin, its_trainer, 3))


@pytest.mark.parametrize(("budget", "count"), [(0.25, 60), (40, 40), (1.0, 240)])
def test_resize(budget, count, tmp_path):
    def build(rows):
        net = gluon.nn.Sequential()
        net.add(table := gs.nn.Embedding(rows, 8, budget=budget))
        net.add(gs.nn.Dense(rows, flatten=False, in_units=8, params=table.params))
        net.initialize()
        return net

    def fit(ids):
        for _ in range(9):
            with autograd.record():
                loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(ids), ids)
            loss.backward()
            trainer.step(1)

    net = copy.deepcopy(perturb(build(20)))
    trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(2))
    average = gs.Average(net, 0.5)
    fit(nd.array([1, 19]))
    before = values(net)
    net[0].resize(30)
    after = values(net)
    assert [new[:20].tobytes() for new in after] == [old.tobytes() for old in before]
    assert len(net[0].weight.indices) == count and after[0][20:].std() > 0.02
    fit(nd.array([1, 29]))
    assert (values(net)[0][29] != after[0][29]).any()
    average.update()
    gs.save_checkpoint(tmp_path / "f", net)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gs.load_checkpoint(tmp_path / "f", other := build(30))
    assert_close(gs.to_dense(net)(nd.array([29])), other(nd.array([29])))
    with pytest.raises(ValueError, match="from 30 on, not 29"):
        net[0].resize(29)


def test_a_table_that_outgrows_32_bit_positions():
    table = gs.nn.Embedding(2**25, 64, budget=50)
    table.initialize()
    rows = nd.array(perturb(table).weight.indices // 64, dtype="int64")
    before = table(rows).asnumpy()
    table.resize(2**28)
    assert_array_equal(table(rows).asnumpy(), before)


def test_a_bias_of_minus_infinity():
    layer = gs.nn.Dense(2, in_units=2, bias_initializer=mx.init.Constant(-np.inf))
    layer.initialize()
    assert layer(noise(1, 2)).asnumpy().tolist() == [[-np.inf] * 2]


def test_dense_values_load_without_a_search_of_all_layers_for_each(monkeypatch, tmp_path):
    net = mlp(sizes=[8] * 41, budget=0.3)
    for layer, count in zip(net, [30, 8] * 20):
        gs.set_budget(layer, count + 8)
    gs.to_dense(perturb(net)).save_parameters(path := str(tmp_path / "f"))
    for layer in net:
        gs.set_budget(layer, 19 + 8)
    reads, read = [], type(net[0].weight.slice).read
    monkeypatch.setattr(type(net[0].weight.slice), "read", lambda s: reads.append(1) or read(s))
    net.load_parameters(path)
    assert len(reads) < 8 * 40
    assert [len(layer.weight.indices) for layer in net] == [30, 8] * 20


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_snapshot_from_before_some_softening_is_taken_at_any_density(share):
    net = gs.nn.Dense(32, in_units=32, use_bias=False, budget=share)
    net.initialize()
    trainer = gs.Trainer(net.collect_params(), "adam", recipe=gs.Recipe(40), selection=gs.Fixed())
    for step in range(10):
        with autograd.record():
            loss = (net(noise(8, 32, seed=step)) - 1).square()
        loss.backward()
        trainer.step(8)
        if step == 4:
            snapshot = net.weight.data().copy()
    net.weight.set_data(snapshot)
    assert_close(net.weight.data(), snapshot)
    assert len(net.weight.indices) == round(share * 1024)
