"""A signal at any line leaves the net and its trainer in the old state, or the new."""

import itertools
import signal
import sys

import pytest
from helpers import assert_same_values, backward, mlp, noise, train

import gluon_seeded as gs

from mxnet import autograd, gluon


def signalled_at(line, action, number, modules=("",)):
    """Run `action`, with a signal before that line of these modules. False if it has fewer."""
    lines, names = itertools.count(), tuple(f"gluon_seeded.{name}" for name in modules)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(number)
        return trace if frame.f_globals.get("__name__", "").startswith(names) else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "the signal was lost"
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("what", ["step", "checkpoint", "states", "parameters"])
def test_the_old_state_or_the_new(what, number, tmp_path):
    def started(steps):
        net = mlp(sizes=(20, 6, 4), budget=0.3, seed=1)
        rule = gs.Fixed() if what == "states" else gs.Regrow(2)
        trainer = gs.Trainer(net.collect_params(), "adam", selection=rule)
        backward(train(net, trainer, steps), steps)
        return net, trainer

    def state(name):
        gs.save_checkpoint(tmp_path / name, net, trainer)
        return (tmp_path / name).read_bytes()

    action = {
        "step": lambda: trainer.step(16),
        "checkpoint": lambda: gs.load_checkpoint(tmp_path / "later", net, trainer),
        "states": lambda: trainer.load_states(tmp_path / "later"),
        "parameters": lambda: net.load_parameters(str(tmp_path / "later.params")),
    }[what]
    net, trainer = started(4)
    state("later")
    net.save_parameters(str(tmp_path / "later.params"))
    net, trainer = started(1)
    old = state("now")
    action()
    new = state("now")
    seen = set()
    before = signal.signal(number, signal.default_int_handler)
    try:
        for line in (n * n for n in itertools.count()):
            net, trainer = started(1)
            if not signalled_at(line, action, number):
                break
            seen.add(state("now"))
            assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert seen == {old, new} and old != new


def test_a_first_forward_pass_can_be_run_again():
    def start():
        net = gluon.nn.Sequential()
        net.add(gs.nn.Dense(4, budget=0.3, seed=1), gluon.nn.BatchNorm())
        net.initialize()
        return net, gs.Trainer(net.collect_params(), "adam")

    def forward():
        with autograd.record():
            net(x)

    x, expected = noise(16, 20), train(*start(), 1)
    for line in itertools.count():
        net, trainer = start()
        if not signalled_at(line, forward, signal.SIGINT, ("weight.storage", "_mx.parameter")):
            break
        assert_same_values(train(net, trainer, 1), expected)
    assert line > 20
