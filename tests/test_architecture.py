"""What docs/architecture.md says of the code's shape."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_twins, copy_into, noise

import gluon_seeded as gs
from gluon_seeded import kernels
from gluon_seeded.core import Matrix

import mxnet as mx
from mxnet import gluon, nd

PACKAGE = Path(gs.__file__).parent
LAYERS = [
    "kernels",
    "core",
    "selection",
    "files __main__",
    "_mx",
    "weight",
    "tape",
    "ops",
    "nn rnn",
    "training",
    "demo plot model _legacy",
    "__init__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = {p.relative_to(PACKAGE).with_suffix("").parts: p for p in PACKAGE.rglob("*.py")}


def nodes(module, kind):
    return [n for n in ast.walk(ast.parse(MODULES[module].read_text())) if isinstance(n, kind)]


def imports(module):
    """The package's modules that one imports, also for typing or inside a function."""
    for node in nodes(module, ast.ImportFrom):
        start = (*module[: -node.level], *(node.module or "").split(".")) if node.level else None
        for name in node.names if start else []:
            path = tuple(filter(None, start))
            guesses = (*path, name.name), (*path, name.name, "__init__"), path, (*path, "__init__")
            yield next(guess for guess in guesses if guess in MODULES)


def test_imports_point_down_and_form_no_cycle():
    graph = {module: set(imports(module)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
    upward = [(m, o) for m in graph for o in graph[m] if LEVELS[o[0]] > LEVELS[m[0]]]
    assert [pair for pair in upward if pair[0][0] != "demo"] == []  # the demo is a user


def derives_from_mxnet(module, name):
    kind = getattr(importlib.import_module(".".join([gs.__name__, *module])), name)
    return any(base.__module__.startswith("mxnet.") for base in kind.__mro__)


def test_only_mx_touches_what_is_private_to_mxnet():
    root = Path(mx.__file__).parent
    files = [*root.glob("gluon/*.py"), *root.glob("gluon/*nn/*.py"), *root.glob("optimizer/*.py")]
    source = "".join(path.read_text() for path in files)
    theirs = set(re.findall(r"(?:self\.|    def )(_[a-z]\w*)", source)) | {"_fresh_grad"}
    found = []
    for module in (module for module in MODULES if LEVELS[module[0]] > LEVELS["_mx"]):
        for top in ast.parse(MODULES[module].read_text()).body:
            inherits = isinstance(top, ast.ClassDef) and derives_from_mxnet(module, top.name)
            for node in ast.walk(top):
                name = getattr(node, "attr", None) or (inherits and getattr(node, "name", None))
                own = not inherits and getattr(getattr(node, "value", None), "id", "") == "self"
                found += [(module, name)] * (name in theirs and not own)
    assert found == []
    assert not any("_getframe" in path.read_text() for path in MODULES.values())


class Table:
    """A kind of base that the package has never heard of."""

    seed, level = 0, None

    def __init__(self, values):
        self.values = values.reshape(-1)

    def fill(self, start, out):
        out[:] = self.values[start : start + len(out)]

    def gather(self, positions, out):
        out[:] = self.values[positions]


@pytest.mark.parametrize("name", ["Dense", "Conv1D", "Embedding"])
def test_a_new_kind_of_base_needs_only_fill_and_gather(name, monkeypatch):
    monkeypatch.setattr(kernels, "_active", kernels.load("numpy"))
    arguments = {"Dense": (4,), "Conv1D": (4, 2), "Embedding": (9, 4)}[name]
    layer, x = getattr(gs.nn, name)(*arguments), nd.arange(24).reshape(2, 3, 4) % 9
    layer.initialize()
    layer(x)
    table = noise(*layer.weight.shape).asnumpy()
    layer.weight.restore(Matrix(Table(table), table.shape, np.uint32([1, 5]), np.zeros(2, "f")))
    assert_close(layer.weight.data(), table)
    trainer = gs.Trainer(layer.collect_params(), "adam", selection=gs.Regrow(1))
    assert_twins(layer, copy_into(getattr(gluon.nn, name)(*arguments), layer), x, input_grad=False)
    trainer.step(1)
    assert np.count_nonzero(layer.weight.data().asnumpy() != table) == 1
    assert layer.weight.indices.tolist() != [1, 5]
