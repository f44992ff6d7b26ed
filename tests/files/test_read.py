"""`gs.read` and the `inspect` command, against the nets that MXNet loads."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest
from fixture_nets import build
from helpers import FIXTURES, noise
from numpy.testing import assert_array_equal

import gluon_seeded as gs
from gluon_seeded.__main__ import main

import mxnet as mx
from mxnet import nd

FILES = ["v1.params", "v1.checkpoint", "v1-float16.checkpoint"]


def loaded(name):
    net, _ = build(initialize=False)
    path = str(FIXTURES / name)
    net.load_parameters(path) if name.endswith("params") else gs.load_checkpoint(path, net)
    return {key: p.data().asnumpy() for key, p in net._collect_params_with_prefix().items()}


@pytest.mark.parametrize("name", FILES)
def test_the_values_are_those_of_the_loaded_net(backend, name):
    tensors, expected = gs.read(FIXTURES / name), loaded(name)
    assert list(tensors) == list(expected)
    for key, tensor in tensors.items():
        assert tensor.shape == expected[key].shape
        assert tensor.to_numpy().tobytes() == expected[key].tobytes()
        assert tensor.to_numpy().flags.writeable


def test_the_lower_half_works_without_mxnet():
    source = """if True:
        import hashlib, importlib, pkgutil, runpy, sys
        sys.modules["mxnet"] = None
        import gluon_seeded as gs
        for name in ("kernels", "core", "selection", "files"):
            package = importlib.import_module(f"gluon_seeded.{name}")
            for module in pkgutil.iter_modules(package.__path__):
                importlib.import_module(f"{package.__name__}.{module.name}")
        values = b"".join(t.to_numpy().tobytes() for t in gs.read(sys.argv[2]).values())
        print(hashlib.sha256(values).hexdigest())
        try:
            gs.Trainer
        except ImportError as error:
            print(error)
        runpy.run_module("gluon_seeded", run_name="__main__")
    """
    command = [sys.executable, "-c", source, "inspect", FIXTURES / "v1.checkpoint"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    values = b"".join(array.tobytes() for array in loaded("v1.checkpoint").values())
    assert hashlib.sha256(values).hexdigest() in output
    assert "gluon_seeded.Trainer needs MXNet" in output
    assert "tied to 4.weight" in output and "7 steps of Adam, with Regrow" in output


def test_inspect(capsys, tmp_path):
    assert gs.read(FIXTURES / "v1.states") == {}
    main(["inspect", str(FIXTURES / "v1.checkpoint")])
    net, _ = build(initialize=False)
    gs.load_checkpoint(FIXTURES / "v1.checkpoint", net)
    report, output = gs.summary(net), capsys.readouterr().out
    assert f"{report.stored_values + 48} of {report.dense_values + 48} values" in output
    with pytest.raises(SystemExit, match=r"nothing.*No such file"):
        main(["inspect", str(tmp_path / "nothing")])


def test_every_kind_of_array_in_a_params_file(tmp_path):
    x, path = noise(4, 3).relu() * nd.array([[1], [0], [1], [9]]), str(tmp_path / "f")
    types = ["float16", "float64", "uint8", "int8", "int32", "int64"]
    arrays = {name: x.astype(name) for name in types}
    arrays.update(
        {name: x.tostype(name) for name in ("row_sparse", "csr")}, bytes=arrays["uint8"][0]
    )
    arrays.update({f"no {name}": (x * 0).tostype(name) for name in ("row_sparse", "csr")})
    nd.waitall()  # MXNet writes a sparse array's size before it waits for the array
    nd.save(path, arrays)
    tensors = gs.read(path)
    for name, array in arrays.items():
        assert_array_equal(tensors[name].to_numpy(), array.asnumpy())
        assert tensors[name].to_numpy().dtype == array.dtype
    with mx.np_shape(True):
        nd.save(path, {"scalar": nd.ones(())})
    assert gs.read(path)["scalar"].to_numpy() == 1


@pytest.mark.parametrize("name", ["v1.params", "v1.checkpoint"])
def test_damage_is_refused_wherever_the_format_can_show_it(name, tmp_path):
    """A .params file has no checksum over its names and its ordinary Parameters."""
    good, path = (FIXTURES / name).read_bytes(), tmp_path / "f"
    seeded = [t.to_numpy() for t in gs.read(FIXTURES / name).values() if "seeded" in repr(t)]
    for at in [*range(200), *range(200, len(good), 7)]:
        path.write_bytes(good[:at])
        with pytest.raises(gs.CheckpointError, match="Cannot load"):
            gs.read(path)
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        try:
            found = [t.to_numpy() for t in gs.read(path).values() if "seeded" in repr(t)]
        except gs.CheckpointError:
            continue
        assert name == "v1.params" and len(found) == len(seeded), at
        assert all(map(np.array_equal, found, seeded))
