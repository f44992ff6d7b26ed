"""gs.Trainer against gluon.Trainer and closed forms."""

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same_values,
    backward,
    copy_into,
    mlp,
    noise,
    train,
    values,
    weights,
)
from numpy.testing import assert_allclose, assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def test_the_founding_recipe(backend):
    w = gs.get_weight(gluon.ParameterDict(), "weight", (2, 2), track=np.s_[0, :])
    w.initialize()
    start = w.data().asnumpy()
    trainer = gs.Trainer([w], "sgd", {"learning_rate": 0.1})
    for _ in range(10):
        with autograd.record():
            loss = ((1 - w.data()) ** 2).sum()
        loss.backward()
        trainer.step(1)
    assert_allclose(w.data().asnumpy()[0], 1 - (1 - start[0]) * 0.8**10, rtol=1e-6)
    assert_array_equal(w.data().asnumpy()[1], start[1])
    assert w.delta.shape == (2,)


def test_bare_arrays():
    w = nd.zeros((2, 2))
    row = w[0]
    with pytest.raises(ValueError, match="attach_grad"):
        gs.Trainer([row], "sgd")
    row.attach_grad()
    trainer = gs.Trainer([row], "sgd", {"learning_rate": 0.1})
    for _ in range(10):
        with autograd.record():
            loss = ((1 - row) ** 2).sum()
        loss.backward()
        trainer.step(1)
    assert_allclose(w.asnumpy(), [[1 - 0.8**10] * 2, [0, 0]], rtol=1e-6)


def test_fixed_positions_follow_a_masked_dense_run(backend):
    seeded = mlp(budget=0.2)
    stock = copy_into(mlp(gluon.nn), seeded)
    settings = {"learning_rate": 0.01, "wd": 0.1}
    train(seeded, gs.Trainer(seeded.collect_params(), "adam", settings, selection=gs.Fixed()), 10)
    trainer, start = gluon.Trainer(stock.collect_params(), "adam", settings), values(stock)
    for step in range(10):
        train(stock, trainer, [step])
        for param, weight, first in zip(stock.collect_params().values(), weights(seeded), start):
            first.flat[weight.indices] = param.data().asnumpy().flat[weight.indices]
            param.set_data(nd.array(first))
    for ours, theirs in zip(values(seeded), values(stock)):
        assert_close(ours, theirs)


def test_delta_decay_pulls_towards_the_seeded_values():
    w = gs.get_weight(gluon.ParameterDict(), "weight", (5, 5), budget=4)
    w.initialize()
    w.delta[:] = 1
    trainer = gs.Trainer([w], "adam", {"learning_rate": 0.1}, delta_decay=0.5)
    for _ in range(3):
        with autograd.record():
            loss = 0 * w.data().sum()
        loss.backward()
        trainer.step(1)
    assert_allclose(w.delta.asnumpy(), 0.95**3, rtol=1e-6)


def test_clip_global_norm_matches_the_stock_utility():
    ours, theirs = mlp(budget=0.3, seed=1), mlp(budget=0.3, seed=1)
    train(ours, gs.Trainer(ours.collect_params(), "sgd", clip_global_norm=0.5), 3)
    trainer = gs.Trainer(theirs.collect_params(), "sgd")
    for step in range(3):
        backward(theirs, step)
        trainer.allreduce_grads()
        assert gluon.utils.clip_global_norm([w.grad() for w in weights(theirs)], 0.5) > 0.5
        trainer.update(16)
    for a, b in zip(weights(ours), weights(theirs)):
        assert_allclose(a.delta.asnumpy(), b.delta.asnumpy(), atol=1e-7)
        assert a.delta.asnumpy().any()


def with_layer_norm(ctx=None):
    net = gluon.nn.Sequential()
    net.add(
        gs.nn.Dense(30, budget=0.3, seed=1),
        gluon.nn.LayerNorm(),
        gs.nn.Dense(4, budget=0.3, seed=2),
    )
    net.initialize(mx.init.Xavier(), ctx)
    return net


@pytest.mark.parametrize("mode", ["contexts", "accumulation"])
def test_half_batches_equal_a_whole_one(mode):
    contexts = [mx.cpu(0), mx.cpu(1)] if mode == "contexts" else [mx.cpu(0)] * 2
    whole, halves = with_layer_norm(), with_layer_norm(list(dict.fromkeys(contexts)))
    if mode == "accumulation":
        halves.collect_params().setattr("grad_req", "add")
    for net, places in ((whole, [mx.cpu()]), (halves, contexts)):
        trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(2))
        for step in range(7):
            for x in gluon.utils.split_and_load(noise(16, 20, seed=step), places):
                with autograd.record():
                    loss = (net(x) - 1).square().sum()
                loss.backward()
            trainer.step(16)
            net.collect_params().zero_grad()
    for a, b in zip(weights(whole), weights(halves)):
        assert_array_equal(a.indices, b.indices)
        assert a.delta.abs().max() > 0.003
    for a, b in zip(values(whole), values(halves)):
        assert_close(a, b)
    assert_close(halves[1].gamma.data(contexts[1]), whole[1].gamma.data())


def test_reset_ctx_keeps_values_and_optimizer_state():
    moved, still = mlp(budget=0.3, seed=1), mlp(budget=0.3, seed=1)
    for net, ctx in ((moved, mx.cpu(1)), (still, mx.cpu(0))):
        trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(2))
        train(net, trainer, 3)
        if net is moved:
            net.collect_params().reset_ctx(ctx)
        with ctx:
            train(net, trainer, 3)
    assert moved[0].weight.grad().ctx == mx.cpu(1)
    assert_same_values(moved, still)
    assert moved[0].weight.delta.abs().max() > 0.004
    with pytest.raises(RuntimeError, match=r"not on cpu\(0\)"):
        moved(noise(2, 20))


def test_stale_gradients():
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
    with autograd.record():
        loss = net[0](noise(4, 20)).sum()
    loss.backward()
    with pytest.raises(UserWarning, match=net[1].weight.name):
        trainer.step(4)
    assert not net[0].weight.delta.asnumpy().any()
    unused = net[1].weight.indices
    trainer.step(4, ignore_stale_grad=True)
    assert net[0].weight.delta.asnumpy().any()
    assert not net[1].weight.delta.asnumpy().any()
    assert_array_equal(net[1].weight.indices, unused)
    with pytest.raises(UserWarning, match=net[0].weight.name):
        trainer.step(4)


def test_freezing_and_thawing():
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(1))
    for frozen in (True, False, True):
        net.collect_params(f"{net[1].name}_").setattr("grad_req", "null" if frozen else "write")
        before = values(net)
        after = values(train(net, trainer, 3))
        changed = [not np.array_equal(a, b) for a, b in zip(before, after)]
        assert changed == [True, True, not frozen, not frozen, True, True]


def test_two_trainers_can_share_weights():
    net = mlp(budget=0.3)
    trainers = [
        gs.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}, selection=gs.Regrow(4))
        for _ in "ab"
    ]
    first = backward(net, 0).asscalar()
    for step in range(30):
        train(net, trainers[step % 2], [0])
    assert backward(net, 0).asscalar() < first / 2
    assert sum(len(w.indices) for w in weights(net)) == 435 + 59


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("rule", [gs.Regrow(1), gs.DropBack(), gs.Fixed()], ids=repr)
def test_a_bad_gradient_is_named_and_changes_nothing(rule, bad):
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=rule)
    train(net, trainer, 2)
    before, positions = values(net), [w.indices for w in weights(net)]
    with autograd.record():
        loss = net(noise(4, 20)).sum() * bad
    loss.backward()
    with pytest.raises(FloatingPointError, match=net[2].weight.name):
        trainer.step(4)
    for weight, old, indices in zip(weights(net), before, positions):
        assert_array_equal(weight.data().asnumpy(), old)
        assert_array_equal(weight.indices, indices)
    assert all(np.isfinite(array).all() for array in values(train(net, trainer, 2)))


def test_a_bad_gradient_at_an_untracked_position():
    w = gs.get_weight(gluon.ParameterDict(), "weight", (4, 4), budget=3)
    w.initialize()
    trainer, before = gs.Trainer([w], "sgd", selection=gs.Regrow(1)), w.indices
    slope = np.full(16, np.nan)
    slope[before] = 1
    with autograd.record():
        loss = (w.data() * nd.array(slope).reshape(4, 4)).sum()
    loss.backward()
    with pytest.raises(FloatingPointError, match="weight is NaN"):
        trainer.step(1)
    assert_array_equal(w.indices, before)


def test_backward_after_the_slice_moved_is_an_error():
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
    with autograd.record():
        late = net(noise(4, 20)).sum()
    train(net, trainer, 1)
    late.backward()
    with pytest.raises(RuntimeError, match="between a forward pass and its backward"):
        trainer.step(4)
    assert all(np.isfinite(array).all() for array in values(train(net, trainer, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression_params": {"type": "2bit"}}, "compression_params"),
        ({"update_on_kvstore": True}, "update_on_kvstore"),
        ({"kvstore": "dist_async"}, "dist_sync"),
        ({"kvstore": "nonsense"}, "nonsense"),
        ({"kvstore": "dist_sync", "selection": gs.DropBack()}, "DropBack"),
        ({"selection": gs.Regrow}, "selection"),
        ({"clip_global_norm": 0}, "clip_global_norm"),
        ({"delta_decay": -1}, "delta_decay"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.Trainer(mlp().collect_params(), "sgd", **options)


def test_a_local_kvstore_object_is_accepted():
    nets = mlp(seed=1), mlp(seed=1)
    for net, store in zip(nets, (mx.kv.create("local"), None)):
        train(net, gs.Trainer(net.collect_params(), "sgd", kvstore=store), 2)
    assert_same_values(*nets)
    assert nets[0][0].weight.delta.asnumpy().any()


def test_the_wrong_trainer():
    with pytest.raises(TypeError, match=r"gs\.Trainer"):
        gluon.Trainer(mlp().collect_params(), "sgd")
    with pytest.warns(UserWarning, match=r"gs\.convert"):
        gs.Trainer(mlp(gluon.nn).collect_params(), "sgd")


def test_a_gan_with_one_forward_pass():
    maker, judge = mlp(sizes=(20, 20), budget=0.3), mlp(budget=0.3)
    trainers = [
        gs.Trainer(n.collect_params(), "adam", selection=gs.Regrow(2)) for n in (judge, maker)
    ]
    for step in range(5):
        with autograd.record():
            score = judge(maker(noise(4, 20, seed=step)))
            losses = score.sum(), -score.sum()
        for loss, trainer in zip(losses, trainers):
            loss.backward(retain_graph=True)
            trainer.step(4)
    assert maker[0].weight.delta.abs().max() > 0.003
    assert all(np.isfinite(array).all() for array in values(maker) + values(judge))


def test_an_assigned_rule_is_checked_and_takes_effect_at_once():
    net = mlp(budget=0.3)
    trainer, before = gs.Trainer(net.collect_params(), "adam"), net[0].weight.indices
    for bad, error in ((gs.DropBack(), ValueError), (gs.Regrow, TypeError)):
        with pytest.raises(error, match="Regrow"):
            trainer.selection = bad
    trainer.selection = gs.Regrow(1)
    assert set(train(net, trainer, 1)[0].weight.indices) != set(before)


def test_a_users_rule_says_what_it_accepts():
    class Picky(gs.Fixed):
        accepted_optimizers = ("Adam", "NAG")

    assert gs.Trainer(mlp().collect_params(), "nag", selection=Picky()).optimizer
    with pytest.raises(ValueError, match=r"Picky cannot run with SGD\. Use Adam or NAG"):
        gs.Trainer(mlp().collect_params(), "sgd", selection=Picky())


def test_a_subclass_can_override_the_stock_hooks():
    class Tripling(gs.Trainer):
        def _allreduce_grads(self):
            for param in self._params:
                param.list_grad()[0] *= 3

    nets = mlp(budget=0.3, seed=1), mlp(budget=0.3, seed=1)
    for net, kind, rate in zip(nets, (Tripling, gs.Trainer), (0.01, 0.03)):
        train(net, kind(net.collect_params(), "sgd", {"learning_rate": rate}), 2)
    assert_close(*(net[0].weight.delta * 100 for net in nets))
    assert nets[0][0].weight.delta.abs().max() > 0.001
