"""gs.summary and the plots."""

import gc
import re
from types import FunctionType, ModuleType

import numpy as np
import pytest
from helpers import mlp, noise, train, weights
from matplotlib.figure import Figure

import gluon_seeded as gs
from gluon_seeded._mx import arrays

from mxnet import autograd, gluon, nd


def test_byte_counts_are_those_of_the_real_arrays():
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "adam", selection=gs.Regrow(2))
    report = gs.summary(train(net, trainer, 3), trainer)
    slices = [weight.slice for weight in weights(net)]

    def total(field):
        return sum(getattr(row, field) for row in report.seeded)

    assert total("delta_bytes") == sum(s.values.asnumpy().nbytes for s in slices)
    assert total("gradient_bytes") == sum(s.grads[0].asnumpy().nbytes for s in slices)
    assert total("optimizer_bytes") == 494 * (2 + 4 + 4)
    assert total("position_bytes") == sum(
        layer.weight.slice.matrix.positions.nbytes for layer in net
    )
    assert (report.stored_values, report.dense_values) == (494, 1509)
    assert report.stored_bytes == 494 * 4 + 435 * 4

    stock = mlp(gluon.nn)
    theirs = gluon.Trainer(stock.collect_params(), "adam")
    train(stock, theirs, 1)
    arrays = [a for p in stock.collect_params().values() for a in (p.data(), p.grad())]
    arrays += [a for state in theirs._updaters[0].states.values() for a in state]
    assert total("dense_bytes") == sum(array.asnumpy().nbytes for array in arrays)


def reachable_bytes(root):
    """Of the NumPy arrays and NDArrays that an object leads to. Shared memory counts once."""
    stack, seen, sizes = [root], set(), {}
    while stack:
        part = stack.pop()
        if isinstance(part, nd.NDArray):
            part = arrays.writable(part)
        if isinstance(part, np.ndarray):
            sizes[part.ctypes.data] = max(part.nbytes, sizes.get(part.ctypes.data, 0))
        elif id(part) not in seen and not isinstance(part, (type, ModuleType, FunctionType)):
            seen.add(id(part))
            stack += gc.get_referents(part)
    return sum(sizes.values())


@pytest.mark.parametrize("steps", [1, 4, 9])
def test_under_a_recipe_it_counts_all_that_the_trainer_holds(steps):
    net = mlp(sizes=(20, 1000, 1000, 4), budget=0.2)
    trainer = gs.Trainer(net.collect_params(), "adam", recipe=gs.Recipe(1000))
    report = gs.summary(train(net, trainer, steps), trainer)
    total = report.stored_bytes + report.training_bytes
    assert total == pytest.approx(reachable_bytes(trainer), rel=0.05)


def test_a_deep_net_fits_a_screen_and_its_groups_add_up():
    net = gs.convert(gluon.model_zoo.vision.resnet50_v1(), 0.01)
    net.initialize()
    with autograd.record():
        net(noise(2, 3, 32, 32))
    report = gs.summary(net)
    tables = [table.splitlines()[1:] for table in str(report).split("\n\n")]
    assert len(str(report).splitlines()) < 50 and len(report.seeded) > 80
    assert any(re.match(r"features.7.\*.body.\*.weight \(9\) ", line) for line in tables[0])
    assert (
        sum(int(line.split()[-1].replace(",", "")) for line in tables[2]) == report.activation_bytes
    )


def test_text_and_html():
    net = gluon.nn.Sequential()
    net.register_child(gs.nn.Dense(50, in_units=50, budget=100), "<script>&")
    net.add(gs.nn.Dense(50, params=net[0].params), gluon.nn.BatchNorm())
    report = gs.summary(net)
    assert (report.stored_values, len(report.ordinary)) == (150, 4)
    assert len({len(line) for line in str(report).split("\n\n")[0].splitlines()}) == 1
    assert "<script>" not in report._repr_html_()
    assert "<td>&lt;script&gt;&amp;.weight</td>" in report._repr_html_()
    with pytest.raises(ValueError, match="deferred"):
        gs.summary(gs.nn.Dense(3))


@pytest.mark.parametrize("options", [{"track": np.s_[2:4, 1]}, {"budget": 1.0}, {"budget": 0}])
def test_positions_of_a_small_weight_are_drawn_exactly(options):
    weight = gs.get_weight(gluon.ParameterDict("$\\x$"), "weight", (5, 7), **options)
    weight.initialize()
    ax = Figure().subplots()
    assert gs.plot.positions(weight, ax) is ax
    assert np.flatnonzero(ax.images[0].get_array() == 100).tolist() == weight.indices.tolist()
    ax.figure.draw_without_rendering()


def test_positions_of_a_weight_too_large_to_build():
    weight = gs.get_weight(gluon.ParameterDict(), "weight", (10**6, 10**6), track=np.s_[-1, :1000])
    weight.initialize()
    image = gs.plot.positions(weight, Figure().subplots(), bins=10).images[0].get_array()
    assert image[9, 0] == image.sum() == pytest.approx(100 * 1000 / 10**10)


def test_budgets():
    net = mlp(budget=0.3)
    trainer = gs.Trainer(net.collect_params(), "sgd", selection=gs.Regrow(1))
    history = [gs.summary(train(net, trainer, 1)) for _ in range(3)]
    ax = gs.plot.budgets(history, Figure().subplots(), steps=[1, 2, 3])
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "2.weight",
        "1.weight",
        "0.weight",
    ]
    assert ax.get_ylim()[1] == 435
