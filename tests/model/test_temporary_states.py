"""`applied()` and `base_only`, with training, saving and editing around and inside them."""

import contextlib
import copy
import pickle

import pytest
from helpers import assert_close, assert_same_values, backward, copy_into, noise, train, values
from numpy.testing import assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def build():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(12, "tanh", in_units=20), gluon.nn.LayerNorm(in_channels=12))
    net.add(gluon.nn.Dense(8, "tanh", in_units=12), gluon.nn.Dense(4, in_units=8))
    return net


def tuned():
    """A fine-tune with seeded weights and ordinary Parameters, its trainer and its average."""
    mx.random.seed(0)
    (net := build()).initialize(mx.init.Xavier())
    gs.convert(net, 0.3, 1, base=True, exclude=["2"])
    trainer = gs.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05})
    average = gs.Average(net, 0.5)
    train(net, trainer, 3)
    average.update()
    return net, trainer, average


def temporary(how, net, average):
    return average.applied() if how == "applied" else gs.base_only(net)


@pytest.mark.parametrize("how", ["applied", "base_only"])
@pytest.mark.parametrize("pause", [autograd.pause, contextlib.nullcontext])
def test_gradients_around_a_reference_are_those_of_two_stock_nets(how, pause):
    net, _, average = tuned()
    stock, x = copy_into(build(), net), noise(5, 20)
    with temporary(how, net, average):
        reference = copy_into(build(), net)
    with autograd.record():
        y = net(x)
        with temporary(how, net, average), pause():
            target = net(x)
        loss = (y - target).square().sum() + (stock(x) - reference(x)).square().sum()
    loss.backward()
    for ours, theirs in zip(net.collect_params().values(), stock.collect_params().values()):
        at = ours.indices if isinstance(ours, gs.SeededWeight) else slice(None)
        assert_close(ours.grad().reshape(-1), theirs.grad().asnumpy().reshape(-1)[at])


@pytest.mark.parametrize("how", ["applied", "base_only"])
def test_what_would_be_lost_is_refused_and_changes_nothing(how, tmp_path):
    (net, trainer, average), (twin, its_trainer, _) = tuned(), tuned()
    run, params, new = tmp_path / "run", str(tmp_path / "params"), tmp_path / "new"
    gs.save_checkpoint(run, net, trainer)
    net.save_parameters(params)
    backward(net, 3), backward(twin, 3)
    with temporary(how, net, average):
        backward(net, 9)
        shown = values(net)
        for action in (
            lambda: trainer.step(16),
            lambda: trainer.save_states(new),
            lambda: gs.save_checkpoint(new, net, trainer),
            lambda: pickle.dumps(trainer),
            lambda: copy.deepcopy((net, trainer)),
            lambda: trainer.load_states(run),
            lambda: gs.load_checkpoint(run, net),
            lambda: net.load_parameters(params),
            lambda: gs.copy_weights(twin, net),
            lambda: gs.set_budget(net, 0.5),
            lambda: net[0].bias.set_data(nd.ones(12)),
            lambda: net.initialize(force_reinit=True),
            average.update,
        ):
            with pytest.raises(RuntimeError, match=r"inside applied\(\) or base_only"):
                action()
        for now, before in zip(values(net), shown):
            assert_array_equal(now, before)
    assert not new.exists()
    trainer.step(16), its_trainer.step(16)
    assert_same_values(train(net, trainer, 2), train(twin, its_trainer, 2))


def test_a_table_is_not_resized_inside():
    table = gs.nn.Embedding(10, 4)
    table.initialize()
    with gs.Average(table, 0.5).applied(), pytest.raises(RuntimeError, match="resize"):
        table.resize(12)
    assert table.weight.shape == table.weight.data().shape == (10, 4)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("first_out", [0, 1])
def test_they_nest_and_may_end_in_any_order(order, first_out):
    net, _, average = tuned()
    x, hows, alone = noise(2, 20), ["applied", "base_only"], []
    own = net(x).asnumpy()
    for how in hows:
        with temporary(how, net, average):
            alone.append(net(x).asnumpy())
    blocks = [temporary(how, net, average) for how in hows]
    for number in order:
        blocks[number].__enter__()
        assert_array_equal(net(x).asnumpy(), alone[number])
    blocks[first_out].__exit__(None, None, None)
    assert_array_equal(net(x).asnumpy(), alone[1 - first_out])
    blocks[1 - first_out].__exit__(None, None, None)
    assert_array_equal(net(x).asnumpy(), own)


def test_freezing_inside_stays():
    net, trainer, average = tuned()
    before = values(net)
    with average.applied():
        net[:2].collect_params().setattr("grad_req", "null")
    changed = [(a != b).any() for a, b in zip(values(train(net, trainer, 1)), before)]
    assert changed == [False] * 4 + [True] * 4


def test_an_average_starts_afresh_as_a_whole_when_other_seeds_are_loaded():
    nets = [gs.convert(build(), 0.3, seed) for seed in (1, 2)]
    for net in nets:
        net.initialize(mx.init.Xavier())
    average = gs.Average(nets[0], 0.9)
    train(nets[1], gs.Trainer(nets[1].collect_params(), "adam"), 2)
    gs.copy_weights(nets[1], nets[0])
    average.update()
    with average.applied():
        assert_same_values(*nets)
