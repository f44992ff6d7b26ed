"""Random nets under random programs, against stock Gluon with the method emulated in NumPy."""

import copy
import os

import numpy as np
from helpers import Residual, assert_close, copy_into, noise
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gluon_seeded as gs
from gluon_seeded.model.conversion.carrying import give_plain_twins
from gluon_seeded.tape import saved

import mxnet as mx
from mxnet import autograd, gluon, nd

RATE, MOMENTUM, DECAY, BATCH = 0.05, 0.5, 0.01, 4
BUDGETS = st.sampled_from([None, 0, 0.1, 0.5, 1.0])  # None is a stock layer
PARTS = st.sampled_from(["conv", "tied", "fork", "norm", "pool", "residual", "residual"])
MEMORY = st.sampled_from(["small", "shared", "recomputed", "stages"])
ACTIONS = ["train"] * 4 + ["backward", "forward", "accumulate", "freeze", "zero", "inspect"]
ACTIONS += ["save", "load", "parameters"]


def has_near_tie(x):
    """Whether rounding may decide which pixel of a window is the largest, and gets the gradient."""
    padded = np.pad(x.asnumpy(), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1e9)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    *_, second, first = np.sort(windows.reshape(-1, 9)).T
    return ((first > second) & (first < second + 2e-6)).any()


class Net(gluon.Block):
    def __init__(self, parts, head, seeded):
        super().__init__()

        def layer(name, budget, *args, **options):
            stock = budget is None or not seeded
            kind = getattr(gluon.nn if stock else gs.nn, name)
            return kind(*args, **options, **({} if stock else {"budget": budget}))

        self.parts, self.body = [part for part, _ in parts], gluon.nn.Sequential()
        shape = {"padding": 1, "in_channels": 8}
        for part, budget in parts:
            if part == "norm":
                self.body.add(gluon.nn.BatchNorm(in_channels=8))
            elif part == "residual":
                self.body.add(block := Residual(8))
                for name in ("conv1", "conv2"):
                    conv = layer("Conv2D", budget, 8, 3, **shape, use_bias=False)
                    vars(block).pop(name), setattr(block, name, conv)
            elif part == "pool":
                self.body.add(gluon.nn.MaxPool2D(ceil_mode=True))
            else:
                self.body.add(gluon.nn.Sequential())
                self.body[-1].add(first := layer("Conv2D", budget, 8, 3, **shape))
                if part == "tied":
                    self.body[-1].add(layer("Conv2D", budget, 8, 3, **shape, params=first.params))
        self.head, self.is_seeded = layer("Dense", head, 3), seeded
        self.shift = self.params.get("shift", shape=(1, 3))  # so that something always learns

    def forward(self, x):
        for part, block in zip(self.parts, self.body):
            if part in ("fork", "pool") and autograd.is_recording() and not self.is_seeded:
                assume(not has_near_tie(x))
            if part == "fork":
                x = nd.Pooling(x, (3, 3), "max", pad=(1, 1)) + block(x).tanh()
            else:
                x = block(x).sin() if part == "tied" else block(x)
        return self.head(x) + self.shift.data()


class Watching(gs.Regrow):
    """Regrow, which keeps the candidates that it was shown."""

    def select(self, step, pool):
        for weight in pool:
            self.seen[weight.name] = np.concatenate([tile.copy() for _, tile in weight.tiles()])
        return super().select(step, pool)


class Run:
    """The emulation takes the seeded net's choice of positions, and works out all else."""

    def __init__(self, parts, head, interval, memory, folder):
        self.net, self.stock = Net(parts, head, True), Net(parts, head, False)
        if memory != "small":
            give_plain_twins(self.net)
        for block in self.net.body if memory == "recomputed" else ():
            gs.recompute(block)
        if memory == "stages":
            gs.recompute(self.net, auto=True)
        self.net.initialize(mx.init.Xavier())
        self.net(self.batch(0))
        copy_into(self.stock, self.net)
        self.pairs = list(zip(*(net.collect_params().values() for net in (self.net, self.stock))))
        for ours, theirs in self.pairs:
            theirs.grad_req = ours.grad_req
        self.learners = [pair for pair in self.pairs if pair[0].grad_req != "null"]
        options = {"learning_rate": RATE, "momentum": MOMENTUM, "wd": DECAY}
        rule = Watching(interval)
        self.trainer = gs.Trainer(self.net.collect_params(), "sgd", options, selection=rule)
        self.seeds = [theirs.data().asnumpy().ravel() for _, theirs in self.learners]
        self.momenta = [np.zeros_like(seed) for seed in self.seeds]
        self.folder, self.saved = folder, None

    def batch(self, n):
        return noise(BATCH, 8, 6, 6, seed=n)

    def tracked(self, param):
        is_seeded = isinstance(param, gs.SeededWeight)
        return param.indices if is_seeded else np.arange(param.data().size)

    def forward(self, n):
        assert_close(self.net(self.batch(n)), self.stock(self.batch(n)))

    def backward(self, n):
        for net in (self.net, self.stock):
            with autograd.record():
                y = net(self.batch(n))
                # The sine of a large output would magnify its rounding.
                loss = (y / (1 + y.abs().max().asscalar())).sin().sum()
            loss.backward()
        for ours, theirs in self.learners:
            if ours.grad_req != "null":
                assert_close(
                    ours.grad().reshape(-1), theirs.grad().asnumpy().flat[self.tracked(ours)]
                )

    def train(self, n):
        self.backward(n)
        before = [self.tracked(ours) for ours, _ in self.learners]
        self.trainer.selection.seen = seen = {}
        self.trainer.step(BATCH)
        assert sum(len(self.tracked(ours)) for ours, _ in self.learners) == sum(map(len, before))
        for (ours, theirs), at, seed, momentum in zip(
            self.learners, before, self.seeds, self.momenta
        ):
            if ours.grad_req == "null":
                assert_array_equal(self.tracked(ours), at)
                continue
            w, grad = theirs.data().asnumpy().ravel(), theirs.grad().asnumpy().ravel() / BATCH
            momentum[at] = MOMENTUM * momentum[at] - RATE * (grad[at] + DECAY * w[at])
            w[at] += momentum[at]
            dropped = np.setdiff1d(at, self.tracked(ours))
            w[dropped], momentum[dropped], grad[at] = seed[dropped], 0, 0
            selects = len(at) < len(w) and self.trainer.selection.is_due(self.trainer._state.steps)
            assert (ours.name in seen) == selects
            if selects:
                assert_close(seen[ours.name].ravel(), grad)
            theirs.set_data(nd.array(w).reshape(theirs.shape))
        self.zero(n)

    def zero(self, _):
        for net in (self.net, self.stock):
            net.collect_params().zero_grad()

    def accumulate(self, n):
        self.require(*self.learners[n % len(self.learners)], "add")

    def freeze(self, n):
        ours, theirs = self.learners[n % len(self.learners)]
        if isinstance(ours, gs.SeededWeight):
            self.require(ours, theirs, "write" if ours.grad_req == "null" else "null")

    def require(self, ours, theirs, req):
        if ours.grad_req != req:
            # The stock operators give no bias gradient once their weight is frozen.
            ours.grad_req, theirs.grad_req = req, req.replace("null", "write")
            theirs.zero_grad()

    def inspect(self, n):
        for ours, _ in self.pairs:
            [getattr(ours, name) for name in dir(ours)]
        gs.summary(self.net, self.trainer)
        assert_close(gs.to_dense(self.net)(self.batch(n)), self.stock(self.batch(n)))

    def save(self, _):
        gs.save_checkpoint(self.folder / "ours", self.net, self.trainer)
        self.stock.save_parameters(str(self.folder / "theirs"))
        self.saved = copy.deepcopy(self.momenta)

    def load(self, n):
        if self.saved is not None:
            gs.load_checkpoint(self.folder / "ours", self.net, self.trainer)
            self.stock.load_parameters(str(self.folder / "theirs"))
            self.momenta = copy.deepcopy(self.saved)
            self.zero(n)

    def parameters(self, n):
        self.net.save_parameters(str(self.folder / "params"))
        self.net.load_parameters(str(self.folder / "params"))
        self.zero(n)

    def compare(self):
        for ours, theirs in self.pairs:
            assert_close(ours.data(), theirs.data())
            theirs.set_data(ours.data())  # or rounding errors grow with every step


def has_pixels(parts):
    """Three poolings leave one, which a fourth refuses."""
    return sum(part == "pool" for part, _ in parts) < 4


@settings(max_examples=int(os.environ.get("GLUON_SEEDED_FUZZ", 25)), phases=[Phase.generate])
@given(
    parts=st.lists(st.tuples(PARTS, BUDGETS), min_size=1, max_size=4).filter(has_pixels),
    head=st.sampled_from([0.1, 1.0]),
    interval=st.integers(1, 3),
    memory=MEMORY,
    program=st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99)), min_size=6, max_size=16
    ),
)
def test_any_program_agrees_with_a_dense_emulation(
    tmp_path, monkeypatch, parts, head, interval, memory, program
):
    mx.random.seed(0)
    monkeypatch.setattr(saved, "LARGE", 1 << 18 if memory == "small" else 1)
    run = Run(parts, head, interval, memory, tmp_path)
    for action, number in [*program, ("train", 0)]:
        getattr(run, action)(number)
        run.compare()
