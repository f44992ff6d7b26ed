"""A new kind of base is one class, and one entry in a table."""

import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_twins, copy_into, noise
from numpy.testing import assert_array_equal

import gluon_seeded as gs
from gluon_seeded.core import Matrix
from gluon_seeded.core.base import Base, Record
from gluon_seeded.files import record
from gluon_seeded.kernels import paging

from mxnet import autograd, gluon, nd

ARGUMENTS = {"Dense": (4,), "Conv1D": (4, 2), "Embedding": (9, 4)}
X = nd.arange(24).reshape(2, 3, 4) % 9


class Cycle(Base):
    """Seven values, over and over. The package has never heard of it."""

    def __init__(self, values, scale=1.0):
        self.values, self.scale = values, scale

    def fill(self, start, out):
        self.gather(np.arange(start, start + len(out)), out)

    def gather(self, positions, out):
        out[:] = self.values[positions % 7] * np.float32(self.scale)

    def with_scale(self, scale):
        return Cycle(self.values, scale)

    def record(self):
        return Record(200, self.seed, self.scale, self.values.tobytes())

    @classmethod
    def from_record(cls, record, shape, find):
        return cls(np.frombuffer(record.data, "f", 7).copy(), record.scale), 28


@pytest.fixture(autouse=True)
def registered(backend, monkeypatch):
    monkeypatch.setitem(record.BASES, 200, Cycle)
    monkeypatch.setattr(paging, "PAGE", 12)


def build(name):
    layer = getattr(gs.nn, name)(*ARGUMENTS[name], budget=2)
    layer.initialize()
    layer(X)
    return layer


def on_a_cycle(name):
    """A layer, and the values that its weight should have."""
    layer, values = build(name), noise(7).asnumpy()
    shape = layer.weight.shape
    layer.weight.restore(Matrix(Cycle(values), shape, np.uint32([1, 5]), np.zeros(2, "f")))
    return layer, np.resize(values, shape)


def fit(layer, steps, **options):
    trainer = gs.Trainer(layer.collect_params(), "adam", **options)
    for _ in range(steps):
        with autograd.record():
            loss = layer(X).square().sum()
        loss.backward()
        trainer.step(1)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_computes_as_the_stock_layer_and_learns(name):
    layer, expected = on_a_cycle(name)
    assert_array_equal(layer.weight.data().asnumpy(), expected)
    trainer = gs.Trainer(layer.collect_params(), "adam", selection=gs.Regrow(1))
    stock = copy_into(getattr(gluon.nn, name)(*ARGUMENTS[name]), layer)
    assert_twins(layer, stock, X, input_grad=False)
    trainer.step(1)
    assert np.count_nonzero(layer.weight.data().asnumpy() != expected) == 1
    assert layer.weight.indices.tolist() != [1, 5]


def test_a_recipe_scales_it_and_an_average_follows():
    layer, first = on_a_cycle("Dense")
    average = gs.Average(layer, 0.5)
    fit(layer, 10, recipe=gs.Recipe(10), selection=gs.Fixed())
    last = layer.weight.data().asnumpy()
    untracked = np.delete(np.arange(first.size), layer.weight.indices)
    assert_close(last.flat[untracked], first.flat[untracked] / 4)
    average.update()
    with average.applied():
        assert_close(layer.weight.data(), (first + last) / 2)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_is_saved_loaded_pickled_read_and_merged(name, tmp_path):
    layer, _ = on_a_cycle(name)
    fit(layer, 2, selection=gs.Fixed())
    paths = [str(tmp_path / file) for file in ("run.ckpt", "run.params", "merged.params")]
    gs.save_checkpoint(paths[0], layer)
    layer.save_parameters(paths[1])
    gs.merge(paths[0], paths[2])
    twins = build(name), build(name), pickle.loads(pickle.dumps(layer))
    gs.load_checkpoint(paths[0], twins[0])
    twins[1].load_parameters(paths[1])
    for twin in twins:
        assert_array_equal(twin(X).asnumpy(), layer(X).asnumpy())
    for path in paths:
        assert_array_equal(gs.read(path)["weight"].to_numpy(), layer.weight.data().asnumpy())


def test_without_its_entry_it_is_neither_written_nor_read(tmp_path, monkeypatch):
    layer, _ = on_a_cycle("Dense")
    gs.save_checkpoint(tmp_path / "f", layer, bits=8)
    monkeypatch.delitem(record.BASES, 200)
    with pytest.raises(ValueError, match="Cycle"):
        gs.save_checkpoint(tmp_path / "f", layer)
    with pytest.raises(gs.CheckpointError, match="unknown"):
        gs.read(tmp_path / "f")
