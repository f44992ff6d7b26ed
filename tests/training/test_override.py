"""What a toolkit does with a net whose trainer it makes itself."""

import pickle
import threading

import pytest
from helpers import assert_close, assert_same_values, backward, mlp, train, values, weights

import gluon_seeded as gs

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon import Trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_only_seeded_nets_and_only_inside():
    net, twin, found = mlp(budget=0.3, seed=0), mlp(budget=0.3, seed=0), []

    def elsewhere():
        with pytest.raises(TypeError, match="override_trainer") as error:
            Trainer(net.collect_params(), "sgd")
        found.append(error)

    with gs.override_trainer(clip_global_norm=0.1, update_on_kvstore=None):
        trainer = Trainer(net.collect_params(), "sgd", {"wd": 0.1}, "local", None, True)
        assert type(gluon.Trainer(mlp(gluon.nn).collect_params(), "sgd")) is Trainer
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    elsewhere()
    assert len(found) == 2
    theirs = gs.Trainer(twin.collect_params(), "sgd", {"wd": 0.1}, clip_global_norm=0.1)
    assert_same_values(train(net, trainer, 3), train(twin, theirs, 3))
    with pytest.raises(TypeError, match="not recipie"):
        gs.override_trainer(recipie=None)


def test_a_toolkits_subclass():
    class Counting(Trainer):
        steps = 0

        def step(self, batch_size):
            self.steps += 1
            super().step(batch_size)

    class Ring(Trainer):
        def _allreduce_grads(self):
            pass

    net = mlp(budget=0.3)
    with gs.override_trainer():
        train(net, trainer := Counting(net.collect_params(), "sgd"), 2)
        with pytest.raises(TypeError, match=r"Ring replaces .*_allreduce_grads"):
            Ring(net.collect_params(), "sgd")
    assert trainer.steps == 2 and net[0].weight.delta.asnumpy().any()


def test_an_average_that_is_swapped_in_and_out_leaves_training_as_it_was():
    def run(swaps):
        net = mlp(budget=0.2, seed=0)
        trainer, params = gluon.Trainer(net.collect_params(), "adam"), weights(net)
        means = [param.data().copy() for param in params]
        for step in range(1, 31):
            train(net, trainer, [step])
            for mean, param in zip(means, params):
                mean += (param.data() - mean) / step
            if swaps and step % 10 == 0:
                cached = [param.data().copy() for param in params]
                for param, mean in zip(params, means):
                    param.set_data(mean)
                    assert_close(param.data(), mean)
                backward(net, 0)
                for param, own in zip(params, cached):
                    param.set_data(own)
        return net

    with gs.override_trainer(recipe=gs.Recipe(60)):
        net, plain = run(True), run(False)
    for ours, theirs in zip(values(net), values(plain)):
        assert_close(ours, theirs)
    assert not any(weight.slice.matrix.base.tensor for weight in weights(net))


def test_files_that_a_toolkit_averages_itself(tmp_path):
    net, paths, epochs = mlp(budget=0.2), [str(tmp_path / name) for name in "ab"], []
    with gs.override_trainer(recipe=gs.Recipe(40)):
        trainer = gluon.Trainer(net.collect_params(), "adam")
        for path in paths:
            epochs.append(values(train(net, trainer, 12)))
            net.save_parameters(path)
        first, second = map(mx.nd.load, paths)
        nd.save(paths[0], {name: (first[name] + second[name]) / 2 for name in first})
        with pytest.warns(UserWarning, match="budget"):  # it tracks the positions of both
            net.load_parameters(paths[0])
        for ours, a, b in zip(values(net), *epochs):
            assert_close(ours, (a + b) / 2)
        net.load_parameters(paths[1])
    for ours, theirs in zip(values(net), epochs[1]):
        assert (ours == theirs).all()
    assert nd.load(paths[1])["0.weight"].ndim == 1


def test_a_fine_tune_is_back_on_its_base_after_a_swap(tmp_path):
    mlp(gluon.nn).save_parameters(path := str(tmp_path / "base.params"))
    net = gs.convert(mlp(gluon.nn), 0.2, base=path)
    base = values(net)
    before = values(train(net, gs.Trainer(net.collect_params(), "adam"), 2))
    with gs.override_trainer():
        for arrays in ([array + 1 for array in before], [array + 2 for array in before], before):
            for weight, array in zip(weights(net), arrays):
                weight.set_data(nd.array(array))
    for ours, theirs in zip(values(net), before):
        assert_close(ours, theirs)
    with gs.base_only(net):
        assert all((ours == theirs).all() for ours, theirs in zip(values(net), base))


class Logging(Trainer):
    pass


def test_a_toolkits_subclass_can_be_pickled():
    net = mlp(budget=0.3)
    with gs.override_trainer():
        train(net, trainer := Logging(net.collect_params(), "adam"), 1)
    twin, its_trainer = pickle.loads(pickle.dumps((net, trainer)))
    assert type(its_trainer) is type(trainer)
    assert_same_values(train(twin, its_trainer, 2), train(net, trainer, 2))
