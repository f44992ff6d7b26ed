"""What a checkpoint restores of a run, and what it warns that it does not."""

import random
import warnings

import numpy as np
import pytest
from helpers import assert_same_values, mlp, train

import gluon_seeded as gs

from mxnet import lr_scheduler


class Nested(lr_scheduler.LRScheduler):
    def __init__(self):
        super().__init__(0.01)
        self.stages = {"main": (lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.01), np.sqrt)}
        self.calls = {}

    def __call__(self, step):
        self.calls[step] = np.int64(1)
        stage, shape = self.stages["main"]
        stage.base_lr *= 0.99
        return stage(step) / shape(len(self.calls))


def start(budget=0.3, schedule=None, **options):
    net = mlp(budget=budget, seed=1)
    return net, gs.Trainer(net.collect_params(), "sgd", {"lr_scheduler": schedule}, **options)


def test_state_nested_in_a_scheduler_resumes(tmp_path):
    first, second = start(schedule=Nested()), start(schedule=Nested())
    gs.save_checkpoint(tmp_path / "f", train(*first, 5), first[1])
    gs.load_checkpoint(tmp_path / "f", *second)
    assert second[1].optimizer.lr_scheduler.calls == dict.fromkeys(range(1, 6), 1)
    assert_same_values(train(*first, 3), train(*second, 3))


def test_state_that_cannot_be_saved_is_warned_of(tmp_path):
    net, trainer = start(schedule=Nested())
    trainer.optimizer.lr_scheduler.jitter = [random.Random(0)]
    with pytest.warns(UserWarning, match="Nested.jitter holds a Random"):
        gs.save_checkpoint(tmp_path / "f", net, trainer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": gs.Regrow(7)}, "Regrow.interval was 2, and is 7"),
        ({"selection": gs.Fixed()}, "selection was Regrow, and is Fixed"),
        ({"clip_global_norm": None}, "clip_global_norm was 5, and is None"),
        ({"delta_decay": 0.5}, "delta_decay was 0.0, and is 0.5"),
        ({"budget": 0.1}, "budget of 494 values replaces the net's own, of 204"),
    ],
)
def test_other_settings_are_warned_of(options, message, tmp_path):
    saved = {"selection": gs.Regrow(2), "clip_global_norm": 5}
    net, trainer = start(**saved)
    gs.save_checkpoint(tmp_path / "f", train(net, trainer, 4), trainer)
    with pytest.warns(UserWarning, match=message):
        gs.load_checkpoint(tmp_path / "f", *start(**{**saved, **options}))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for budget in (0.3, None):  # though selection has moved it between the weights
            gs.load_checkpoint(tmp_path / "f", *start(budget, **saved))


def test_load_parameters_warns_of_another_budget_too(tmp_path):
    mlp(budget=0.3).save_parameters(str(tmp_path / "f"))
    with pytest.warns(UserWarning, match="budget of 494"):
        mlp(budget=0.1).load_parameters(str(tmp_path / "f"))
