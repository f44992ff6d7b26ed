"""What several test files need."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


def noise(*shape, seed=0):
    return nd.array(np.random.default_rng([seed, *shape]).standard_normal(shape))


def weights(net):
    return [p for p in net.collect_params().values() if isinstance(p, gs.SeededWeight)]


def values(net):
    return [p.data(p.list_ctx()[0]).asnumpy() for p in net.collect_params().values()]


def assert_same_values(net, other):
    for ours, theirs in zip(values(net), values(other)):
        np.testing.assert_array_equal(ours, theirs)


def perturb(net):
    """Give the deltas values, as training would."""
    for number, weight in enumerate(weights(net)):
        if len(weight.indices):
            weight.delta[:] = noise(len(weight.indices), seed=number) / 10
    return net


def copy_into(stock, seeded):
    """Make a stock net, built independently, hold a seeded net's weights."""
    stock.initialize(force_reinit=True)
    for theirs, ours in zip(stock.collect_params().values(), values(seeded)):
        theirs.set_data(nd.array(ours))
        theirs._finish_deferred_init()
    return stock


def flatten(tree):
    return (
        [leaf for item in tree for leaf in flatten(item)]
        if isinstance(tree, (list, tuple))
        else [tree]
    )


def assert_close(ours, theirs):
    ours, theirs = (a.asnumpy() if isinstance(a, nd.NDArray) else a for a in (ours, theirs))
    assert ours.shape == theirs.shape
    assert_allclose(ours, theirs, rtol=1e-3, atol=2e-5 * max(1, np.abs(theirs).max(initial=0)))


def assert_twins(seeded, stock, *inputs, call=None, train=True, input_grad=True, passes=1):
    """Outputs, input gradients and slice gradients equal the stock net's."""
    results = []
    for net in (seeded, stock):
        xs = [x.copy() for x in inputs]
        for x in xs if input_grad else []:
            x.attach_grad()
        for _ in range(passes):
            with autograd.record(train_mode=train):
                outputs = flatten(call(net, *xs) if call else net(*xs))
                loss = sum((y * noise(*y.shape).as_in_context(y.ctx)).sum() for y in outputs)
            loss.backward(train_mode=train)
        results.append(outputs + [x.grad for x in xs if input_grad])
    for ours, theirs in zip(*results):
        assert_close(ours, theirs)
    for ours, theirs in zip(seeded.collect_params().values(), stock.collect_params().values()):
        if ours.grad_req != "null":
            at = ours.indices if isinstance(ours, gs.SeededWeight) else slice(None)
            assert_close(ours.grad().reshape(-1), theirs.grad().asnumpy().reshape(-1)[at])


def mlp(nn=gs.nn, sizes=(20, 30, 25, 4), ctx=None, **options):
    net = gluon.nn.HybridSequential()
    for number, (inputs, units) in enumerate(zip(sizes, sizes[1:])):
        own = {**options, "seed": options["seed"] + number} if "seed" in options else options
        activation = "tanh" if number < len(sizes) - 2 else None
        net.add(nn.Dense(units, activation, in_units=inputs, **own))
    net.initialize(mx.init.Xavier(), ctx)
    return net


def backward(net, step, batch=16, features=20):
    """One batch of a regression task that depends only on `step`."""
    x = noise(batch, features, seed=step)
    with autograd.record():
        y = net(x)
        loss = (y - x[:, : y.shape[1]].sin()).square().sum()
    loss.backward()
    return loss


def train(net, trainer, steps, **options):
    for step in range(steps) if isinstance(steps, int) else steps:
        backward(net, step, **options)
        trainer.step(16)
    return net


PRELUDE = """
import gluon_seeded as gs
import mxnet as mx, numpy as np
from mxnet import autograd, gluon, nd
from helpers import *

def peak_mb():
    nd.waitall()
    return int(next(s for s in open("/proc/self/status") if "VmHWM" in s).split()[1]) / 1024
"""


def start_script(source, *arguments, **environment):
    """Start Python source in a new process, with these helpers imported."""
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, limit=150):
    """A process's output. It must exit with status 0 within the limit."""
    try:
        output, _ = process.communicate(timeout=limit)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_script(source, *arguments, **environment):
    return finish(start_script(source, *arguments, **environment))


def chain_twins(build, x, kind=gluon.nn.HybridSequential):
    net, stock = kind(), kind()
    net.add(*build()), stock.add(*build())
    gs.convert(net, 0.5, sample=x).initialize(mx.init.Xavier())
    net(x)
    for number, param in enumerate(net.collect_params(".*(gamma|beta)").values()):
        param.set_data(3 * noise(*param.shape, seed=number))
    return perturb(net), copy_into(stock, net)


def assert_same_state(net, stock):
    for ours, theirs in zip(values(net), values(stock)):
        assert_close(ours, theirs)


class Residual(gluon.HybridBlock):
    """A residual block as GluonCV writes them."""

    def __init__(self, channels, stride=1, downsample=False):
        super().__init__()
        nn = gluon.nn
        self.conv1, self.bn1 = nn.Conv2D(channels, 3, stride, 1, use_bias=False), nn.BatchNorm()
        self.conv2, self.bn2 = nn.Conv2D(channels, 1, use_bias=False), nn.BatchNorm()
        self.relu = nn.Activation("relu")
        self.shortcut = nn.Conv2D(channels, 1, stride, use_bias=False) if downsample else None

    def hybrid_forward(self, F, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return F.Activation(y + (x if self.shortcut is None else self.shortcut(x)), "relu")


def with_norm(ctx=None, initialize=True):
    net = gluon.nn.Sequential()
    net.add(gs.nn.Dense(30, budget=0.2), gluon.nn.BatchNorm(), gs.nn.Dense(4, budget=0.3))
    initialize and net.initialize(mx.init.Normal(0.3), ctx)
    return net
