"""What one step does with its gradients, worked by hand."""

import numpy as np
import pytest
from helpers import assert_same_values, backward, mlp, train, weights
from numpy.testing import assert_allclose, assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd

CONTEXTS = [mx.cpu(0), mx.cpu(1)]


def lone(name="weight", ctx=None):
    weight = gs.get_weight(gluon.ParameterDict(), name, (2, 4), "zeros", budget=4)
    weight.initialize(ctx=ctx)
    return weight


def push(weight, slope, ctx=None):
    with autograd.record():
        loss = slope * weight.data(ctx).sum()
    loss.backward()


def test_every_context_gets_the_sum_and_a_stale_one_adds_nothing():
    weight = lone(ctx=CONTEXTS)
    trainer = gs.Trainer([weight], "sgd", {"learning_rate": 1})
    for slope, ctx in zip((1, 2), CONTEXTS):
        push(weight, slope, ctx)
    trainer.allreduce_grads()
    assert_array_equal([grad.asnumpy() for grad in weight.list_grad()], np.full((2, 4), 3))
    trainer.update(1)
    push(weight, 10, CONTEXTS[0])
    trainer.step(1, ignore_stale_grad=True)
    assert_array_equal(weight.delta.asnumpy(), [-13] * 4)


@pytest.mark.parametrize(("slope", "moved"), [(0.25, 0.25), (3, 0.5)])
def test_clipping_only_ever_shrinks(slope, moved):
    push(weight := lone(), slope)
    gs.Trainer([weight], "sgd", {"learning_rate": 1}, clip_global_norm=1).step(1)
    assert_allclose(weight.delta.asnumpy(), [-moved] * 4, rtol=1e-6)


def test_a_gradient_is_applied_once():
    push(weight := lone(), 1)
    trainer = gs.Trainer([weight], "sgd", {"learning_rate": 1})
    trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    assert_array_equal(weight.delta.asnumpy(), [-1] * 4)


def test_a_frozen_weight_keeps_its_momentum_while_another_joins():
    first, second = lone("first"), lone("second")
    second.grad_req = "null"
    trainer = gs.Trainer([first, second], "sgd", {"learning_rate": 1, "momentum": 0.5})
    for learning, frozen in ((first, second), (second, first), (first, second)):
        learning.grad_req, frozen.grad_req = "write", "null"
        push(learning, 1)
        trainer.step(1)
    assert_array_equal(first.delta.asnumpy(), [-2.5] * 4)


def test_delta_decay_follows_wd_mult():
    weight = lone()
    weight.delta, weight.wd_mult = np.ones(4), 0.5
    push(weight, 0)
    gs.Trainer([weight], "sgd", {"learning_rate": 0.5}, delta_decay=0.5).step(1)
    assert_array_equal(weight.delta.asnumpy(), [0.875] * 4)


@pytest.mark.parametrize("delta_decay", [0, 3])
def test_a_rule_sees_nothing_learned_where_only_decay_acted(delta_decay):
    seen = []

    class Shifting(gs.Selection):
        """Each swap changes the place of every entry, so a record that stays put is wrong."""

        def is_due(self, step):
            return step % 3 == 0

        def select(self, step, pool):
            seen.extend(abs(weight.learned).max() for weight in pool)
            free = (np.setdiff1d(range(np.prod(w.shape)), w.positions)[-1:] for w in pool)
            return [gs.Swap(np.array([0]), grow) for grow in free]

    class Idle(mx.optimizer.SGD):
        def update_multi_precision(self, indices, weights, grads, states):
            super().update_multi_precision(indices, weights, [0 * g for g in grads], states)

    net, optimizer = mlp(budget=0.1, use_bias=False), Idle(learning_rate=0.1, wd=0.5)
    options = {"selection": Shifting(), "delta_decay": delta_decay}
    train(net, gs.Trainer(net.collect_params(), optimizer, **options), 12)
    assert min(nd.max(weight.delta.abs()) for weight in weights(net)) > 0.01
    assert len(seen) == 12 and max(seen) < 0.003 * delta_decay + 1e-6


class Scripted(gs.Selection):
    """Looks at the gradient, and makes a given swap."""

    def __init__(self, swap=None):
        self.swap, self.seen = swap or gs.Swap(np.array([], int), np.array([], int)), []

    def is_due(self, step):
        return True

    def select(self, step, pool):
        self.seen = [[tile.copy() for _, tile in weight.tiles()] for weight in pool]
        return [self.swap] * len(pool)


def test_a_limit_that_is_not_reached_leaves_the_candidates_as_they_are():
    weight, rule = lone(), Scripted()
    trainer = gs.Trainer([weight], "sgd", selection=rule, clip_global_norm=100)
    push(weight, 3)
    trainer.step(1)
    assert rule.seen[0][0].max() == 3


def test_first_deltas_and_kept_gradients_follow_their_positions():
    weight = lone()
    old, free = weight.indices, np.setdiff1d(range(8), weight.indices)
    rule = Scripted(gs.Swap(np.array([0, 1]), free[[3, 0]], np.array([7, 9])))
    trainer = gs.Trainer([weight], "sgd", {"learning_rate": 0.5}, selection=rule)
    push(weight, 2)
    trainer.step(1)
    assert weight.data().asnumpy().flat[[free[3], free[0], *old]].tolist() == [7, 9, 0, 0, -1, -1]
    assert_array_equal(weight.grad().asnumpy(), 2 * np.isin(weight.indices, old))


def test_the_kl_terms_candidates_are_from_before_the_update():
    seen = []
    for rate in (1e-9, 1):
        layer = gs.nn.VariationalDense(4, in_units=4, use_bias=False, budget=0.5, seed=1)
        layer.initialize()
        layer.log_variance.restore(
            layer.log_variance.slice.matrix._replace(positions=np.arange(8, dtype="I"))
        )
        rule = Scripted()
        trainer = gs.Trainer([layer.log_variance], "sgd", {"learning_rate": rate}, selection=rule)
        with autograd.record():
            loss = layer.kl()
        loss.backward()
        layer.weight.delta[:] = rate  # as another trainer's update would
        trainer.step(1)
        seen.append(rule.seen[0][0])
    assert seen[0].any() and (seen[0] == seen[1]).all()


@pytest.mark.parametrize("count", [nd.array([16], dtype="int32"), np.array(16), nd.array([16])])
def test_the_batch_size_may_be_an_array(count):
    nets = mlp(seed=1), mlp(seed=1)
    for net, size in zip(nets, (count, 16)):
        trainer = gs.Trainer(net.collect_params(), "sgd")
        backward(net, 0)
        with pytest.raises(ValueError, match="one number"):
            trainer.step(nd.ones(2))
        trainer.step(size)
    assert_same_values(*nets)
