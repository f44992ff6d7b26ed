"""Arrays, graphs and Parameters that a program holds on to while the net changes."""

import threading
import warnings

import numpy as np
import pytest
from candidates import assert_candidates
from helpers import (
    assert_close,
    assert_same_values,
    assert_twins,
    backward,
    copy_into,
    mlp,
    noise,
    values,
    weights,
)
from numpy.testing import assert_array_equal

import gluon_seeded as gs
from gluon_seeded._mx import graph

import mxnet as mx
from mxnet import autograd, gluon, nd


@pytest.mark.parametrize(
    "use",
    [
        lambda nn, **o: nn.Conv2D(8, 1, **o),
        lambda nn, **o: nn.Conv2DTranspose(8, 1, **o),
        lambda nn, **o: nn.Dense(8, **o),
    ],
)
def test_an_input_that_stock_pooling_reads_too_keeps_its_layout(use):
    class Fork(gluon.Block):
        def __init__(self, nn, **options):
            super().__init__()
            self.stem, self.side = gluon.nn.Conv2D(16, 3), use(nn, **options)

        def forward(self, x):
            features = self.stem(x)
            return gluon.nn.MaxPool2D()(features), self.side(features)

    seeded, x = Fork(gs.nn, budget=0.3), noise(4, 16, 10, 10)
    seeded.initialize()
    seeded(x)
    assert_twins(seeded, copy_into(Fork(gluon.nn), seeded), x)


def test_looking_at_a_net_changes_no_candidate(tmp_path):
    def run(net):
        backward(net, 0)
        for param in net.collect_params().values():
            for name in dir(param):
                getattr(param, name)
            param.data(), param.grad(), repr(param)
        gs.save_checkpoint(tmp_path / "f", net), gs.summary(net), net(noise(1, 20))
        x = noise(2, 20)
        x.attach_grad()
        with autograd.record():
            autograd.grad(net(x), [x])

    seeded = mlp(budget=0.2)
    assert_candidates(seeded, copy_into(mlp(gluon.nn), seeded), run)


@pytest.mark.parametrize("budget", [1.0, 0.3])
def test_gradients_and_deltas_collected_once_follow_the_weight(budget, tmp_path):
    def run(collect_once):
        net = mlp(budget=budget, seed=1)
        held = [(w.grad(), w.delta) for w in weights(net)]
        trainer = gs.Trainer(
            net.collect_params(), "sgd", {"learning_rate": 9}, selection=gs.Regrow(2)
        )
        gs.save_checkpoint(tmp_path / "f", net)
        for step in range(7):
            backward(net, step)
            grads, deltas = zip(
                *(held if collect_once else [(w.grad(), w.delta) for w in weights(net)])
            )
            gluon.utils.clip_global_norm(grads, 0.1)
            trainer.step(16)
            for delta in deltas if collect_once else [w.delta for w in weights(net)]:
                delta *= 0.5
            if step == 2:
                gs.load_checkpoint(tmp_path / "f", net)
        return net

    assert_same_values(run(True), run(False))


@pytest.mark.parametrize("budget", [1.0, 0.3])
def test_graphs_outlive_steps_that_move_nothing(budget):
    seeded = mlp(budget=budget)
    stock = copy_into(mlp(gluon.nn), seeded)
    trainer = gs.Trainer(seeded.collect_params(), "sgd", {"learning_rate": 0.1})
    with autograd.record():
        losses = [
            [net(noise(4, 20, seed=i)).square().sum() for net in (seeded, stock)] for i in (0, 1)
        ]
    for pair in losses:
        for loss in pair:
            loss.backward()
        trainer.step(1)
        for ours, theirs in zip(weights(seeded), stock.collect_params().values()):
            assert_close(ours.grad(), theirs.grad().asnumpy().flat[ours.indices])
            theirs.set_data(ours.data())


def test_a_penalty_on_the_deltas_adds_to_their_gradient():
    net = mlp(budget=0.3)
    backward(net, 0)
    plain, x = net[0].weight.grad().asnumpy(), noise(16, 20)
    with autograd.record():
        loss = (net(x) - x[:, :4].sin()).square().sum() + 3 * net[0].weight.delta.sum()
    loss.backward()
    assert_close(net[0].weight.grad(), plain + 3)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: nd.ones(w.shape).copyto(w),
        lambda w: nd.negative(w, out=w),
        lambda w: nd.clip(w, -1, w.max().asscalar() * 0.9999, out=w),
    ],
)
def test_a_write_into_data_that_cannot_be_refused_is_warned_of(write, held):
    net, copies = mlp(budget=0.3), []
    before = values(net)
    with pytest.warns(UserWarning, match=f"{net[0].weight.name} is a copy") as caught:
        copies.append(net[0].weight.data())
        write(copies[0] if held else copies.pop())
        net(noise(1, 20))
    assert len([w for w in caught if w.category is UserWarning]) == 1
    assert_array_equal(values(net)[0], before[0])


def test_a_copy_that_an_operator_reorders_is_not_taken_for_written():
    layer, x = gs.nn.Conv2D(32, 3, in_channels=32, use_bias=False), noise(2, 32, 9, 9)
    layer.initialize()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        w = layer.weight.data()
        y = nd.Convolution(x, w, kernel=(3, 3), num_filter=32, no_bias=True)
        assert_close(layer(x), y)


@pytest.mark.parametrize("initialized", [False, True])
def test_a_tie_that_convert_cuts_is_not_silent(initialized):
    owner = gluon.nn.Dense(9, in_units=9)
    borrower = gluon.nn.Dense(9, params=owner.params)
    if initialized:
        owner.initialize()
    gs.convert(owner, 0.5, discard_weights=True).initialize()
    with (pytest.warns if initialized else pytest.raises)(
        Exception if not initialized else UserWarning, match="convert replaced"
    ):
        borrower(noise(2, 9))
    with pytest.raises(RuntimeError, match="convert replaced"):
        borrower.initialize(force_reinit=True)


def test_a_thread_for_each_context():
    contexts = [mx.cpu(i) for i in range(4)]

    def work(net, ctx):
        with ctx:
            backward(net, ctx.device_id)

    def run(threaded):
        net = gs.nn.Dense(4, budget=0.3, seed=1)
        net.initialize(ctx=contexts)
        trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
        threads = [threading.Thread(target=work, args=(net, mx.cpu(i))) for i in range(4)]
        for thread in threads:
            thread.start()
            threaded or thread.join()
        for thread in threads:
            thread.join()
        trainer.step(1)
        return net

    expected = run(threaded=False)
    for _ in range(20):
        assert_same_values(run(threaded=True), expected)


def test_recording_visits_each_node_a_few_times_however_many_there_are(monkeypatch):
    visits, collect = [], graph.collect
    monkeypatch.setattr(graph, "collect", lambda: (visits.append(len(graph._nodes)), collect()))
    net, x = mlp(sizes=(2, 2)), noise(1, 2)
    with autograd.record():
        outputs = [net(x) for _ in range(1000)]
    assert 0 < sum(visits) < 10 * len(outputs)
    del outputs
    backward(net, 0, features=2)
    assert len(graph._nodes) < 50


def test_an_error_in_backward_is_raised_by_backward(monkeypatch):
    def broken(*_):
        raise MemoryError("no room")

    net = mlp(budget=0.3)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="no room"):
        patch.setattr(gs.kernels, "sampled", broken)
        backward(net, 0)
    backward(net, 0)
    assert np.isfinite(net[0].weight.grad().asnumpy()).all()
