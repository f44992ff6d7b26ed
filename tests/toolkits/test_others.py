"""The other recipes of docs/toolkits.md. Each runs only where its toolkit is installed."""

import numpy as np
import pytest
from helpers import noise, weights

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


def dense_matrices(net):
    params = (p for p in net.collect_params().values() if not isinstance(p, gs.SeededWeight))
    return [p.name for p in params if p.grad_req != "null" and len(p.shape) > 1]


@pytest.mark.parametrize("name", ["ssd_300_mobilenet0.25_voc", "yolo3_mobilenet0.25_voc"])
def test_gluoncv_keeps_a_class_through_reset_class(name):
    zoo, x = pytest.importorskip("gluoncv.model_zoo"), noise(2, 3, 96, 96)
    net, stock = (zoo.get_model(name, pretrained_base=False) for _ in range(2))
    gs.convert(net, 0.1).initialize()
    net(x)
    gs.copy_weights(net, stock)
    for each in (net, stock):
        each.reset_class(["person"], reuse_weights=["person"])
    gs.convert(net, 0.1, base=True)
    assert not dense_matrices(net)
    with autograd.train_mode():
        ours, theirs = net(x)[0], stock(x)[0]
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()  # BatchNorm on two values is sensitive


def test_gluonnlp_trains_under_weight_dropout():
    nlp, ids = pytest.importorskip("gluonnlp"), nd.arange(40).reshape(10, 4) % 7
    net = gs.convert(nlp.model.train.AWDRNN("lstm", 50, 16, 24, 2), 0.3, custom=True)
    net.initialize(nlp.initializer.TruncNorm(stdev=0.1))
    params, losses = net.collect_params(), []
    with gs.override_trainer(recipe=gs.Recipe(40)):
        trainer = gluon.Trainer(params, "adam", {"learning_rate": 0.02})
    for _ in range(40):
        with autograd.record():
            losses.append(gluon.loss.SoftmaxCELoss()(net(ids)[0], ids).mean())
        losses[-1].backward()
        nlp.utils.clip_grad_global_norm(params.values(), 0.25)
        trainer.step(1)
    assert not dense_matrices(net) and losses[-1] < 0.7 * losses[0]


def test_d2l_trains_and_clips():
    d2l = pytest.importorskip("d2l.mxnet")
    mx.npx.set_np()
    try:
        net = gluon.nn.Sequential()
        net.add(gluon.nn.Conv2D(8, 3, activation="relu"), gluon.nn.Dense(2))
        x = np.random.default_rng(0).standard_normal((160, 1, 6, 6), np.float32)
        data = d2l.load_array((mx.np.array(x), mx.np.array(x.sum((1, 2, 3)) > 0, "float32")), 16)
        gs.convert(net, 0.3)
        with gs.override_trainer(recipe=gs.Recipe(50)):
            d2l.train_ch6(net, data, data, 5, 0.1, mx.cpu())
        assert d2l.evaluate_accuracy_gpu(net, data) > 0.75
        d2l.grad_clipping(net, 1e-3)
        norm = sum(float((weight.grad() ** 2).sum()) for weight in weights(net)) ** 0.5
        assert norm == pytest.approx(1e-3, rel=1e-3)
    finally:
        mx.npx.reset_np()
