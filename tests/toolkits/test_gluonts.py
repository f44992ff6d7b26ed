"""The recipe of docs/toolkits.md, on GluonTS itself. `.ci/run` installs that, and runs this."""

import numpy as np
import pytest
from helpers import assert_close, weights

import gluon_seeded as gs

import mxnet as mx

ts = pytest.importorskip("gluonts.mx")
from gluonts.dataset.common import ListDataset  # noqa: E402
from gluonts.model.predictor import Predictor  # noqa: E402
from gluonts.mx.trainer import callback, model_averaging, model_iteration_averaging  # noqa: E402

SERIES = 5 + np.sin(np.arange(120) + np.arange(8)[:, None])
DATA = ListDataset([{"start": "2024-01-01", "target": row} for row in SERIES], freq="D")
MODELS = {
    "deepar": (ts.DeepAREstimator, {"freq": "D", "num_cells": 16}),
    "feedforward": (ts.SimpleFeedForwardEstimator, {}),
    "transformer": (ts.TransformerEstimator, {"freq": "D", "model_dim": 16, "num_heads": 2}),
}
CALLBACKS = {
    "default": lambda: None,
    "epochs": lambda: model_averaging.ModelAveraging(model_averaging.SelectNBestSoftmax(3)),
    "iterations": lambda: model_iteration_averaging.ModelIterationAveraging(
        model_iteration_averaging.Alpha_Suffix(epochs=3, alpha=0.9)
    ),
}


@pytest.fixture(autouse=True)
def repeatable_batches():
    np.random.seed(0)


def seeded(model, *callbacks, epochs=3):
    kind, options = MODELS[model]
    callbacks = list(filter(None, callbacks))
    trainer = ts.Trainer(epochs=epochs, num_batches_per_epoch=4, callbacks=callbacks)
    estimator = kind(prediction_length=4, batch_size=8, trainer=trainer, **options)
    estimator.create_training_network = lambda f=estimator.create_training_network: gs.convert(
        f(), 0.1
    )
    return estimator


def forecast(predictor):
    mx.random.seed(0)
    return np.array([each.samples for each in predictor.predict(DATA)])


def dense_values(net):
    return {name: p.data().asnumpy() for name, p in net._collect_params_with_prefix().items()}


@pytest.mark.parametrize("averaging", CALLBACKS)
@pytest.mark.parametrize("model", MODELS)
def test_train_predict_serialize(model, averaging, tmp_path):
    estimator = seeded(model, CALLBACKS[averaging]())
    with gs.override_trainer(recipe=gs.Recipe(12)):
        _, net, predictor = estimator.train_model(DATA, DATA)
    assert all(len(row.shape) == 1 for row in gs.summary(net).ordinary)
    if averaging == "default":
        assert not any(weight.slice.matrix.base.tensor for weight in weights(net))
    predictor.serialize(tmp_path)
    again = Predictor.deserialize(tmp_path)
    assert not weights(again.prediction_net)
    np.testing.assert_equal(dense_values(again.prediction_net), dense_values(net))
    assert_close(forecast(again), forecast(predictor))


@pytest.mark.parametrize("how", ["callback", "train_from"])
@pytest.mark.parametrize("model", MODELS)
def test_a_warm_start(model, how):
    with gs.override_trainer():
        first = seeded(model).train(DATA)
        before = dense_values(first.prediction_net)
        if how == "callback":
            second = seeded(model, callback.WarmStart(first), epochs=1).train(DATA)
        else:
            second = seeded(model, epochs=1).train_from(first, DATA)
    after = dense_values(second.prediction_net)
    assert 0 < max(abs(after[name] - before[name]).max() for name in before) < 0.01
