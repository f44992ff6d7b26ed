"""A base that would load into a net, and still not be its model."""

import warnings

import numpy as np
import pytest
from helpers import noise
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import gluon_seeded as gs

from mxnet import gluon
from mxnet.gluon import nn

W, B = noise(6, 4).asnumpy(), noise(6).asnumpy()


@pytest.fixture
def convert(tmp_path):
    def run(net, tensors, **options):
        save_file(tensors, tmp_path / "base.safetensors")
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return gs.convert(net, 1.0, base=tmp_path / "base.safetensors", **options)

    return run


def tied():
    net = nn.Sequential()
    net.add(table := nn.Embedding(6, 4), nn.Dense(6, use_bias=False, params=table.params))
    return net


@pytest.mark.parametrize("exclude", [[], ["0", "1"]])
def test_a_tie_needs_equal_tensors(convert, exclude):
    net, tensors = tied(), {"0.weight": W, "1.weight": W + 1}
    with pytest.raises(gs.CheckpointError, match=r"allow_misfit(.|\n)*'1.weight' differs"):
        convert(net, tensors, exclude=exclude)
    convert(net, tensors, exclude=exclude, allow_misfit="0.weight")
    assert_array_equal(net[0].weight.data().asnumpy(), W + 1)
    convert(tied(), {"0.weight": W, "1.weight": W.astype("d")}, exclude=exclude)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "bool"])
@pytest.mark.parametrize("exclude", [[], [nn.Dense]])
def test_integers_are_no_weights(convert, dtype, exclude):
    net, tensors = nn.Dense(6), {"weight": (9 * abs(W)).astype(dtype), "bias": B}
    net.weight.grad_req = "null"
    with pytest.raises(gs.CheckpointError, match=f"'weight' is {dtype}"):
        convert(net, tensors, exclude=exclude)
    convert(net, tensors, exclude=exclude, allow_misfit=True)
    assert_array_equal(net.weight.data().asnumpy(), tensors["weight"])


def test_a_constant_takes_integers_that_it_can_hold(convert):
    def build():
        net = nn.Dense(6)
        net.ids = net.params.get_constant("ids", np.zeros(2))
        return net

    net = convert(build(), {"weight": W, "bias": B, "ids": np.int64([3, 4])})
    assert net.ids.data().asnumpy().tolist() == [3, 4]
    with pytest.raises(gs.CheckpointError, match="cannot hold"):
        convert(build(), {"weight": W, "bias": B, "ids": np.int64([3, 2**24 + 1])})


@pytest.mark.parametrize(
    ("weight", "dropped"),
    [
        ("q.weight", "q.bias"),
        ("in_proj_weight", "in_proj_bias"),
        ("weight_ih_l0", "bias_ih_l0"),
        ("dense/kernel", "dense/bias"),
        ("q.weight", "q.weight_scale"),
    ],
)
def test_a_layer_may_not_drop_a_part_of_itself(convert, weight, dropped):
    net, tensors = nn.Dense(6, use_bias=False), {weight: W, dropped: B}
    with pytest.raises(gs.CheckpointError, match=f"'{dropped}' belongs with"):
        convert(net, tensors, rename={"weight": weight})
    with pytest.raises(ValueError, match="'other', which the base lacks"):
        convert(net, tensors, rename={"weight": weight}, allow_misfit=["other"])
    assert type(net.weight) is gluon.Parameter
    convert(net, tensors, rename={"weight": weight}, allow_misfit=[dropped])


def test_unused_vectors_give_a_warning_and_buffers_none(convert):
    buffers = {"steps": np.int64([3]), "attn.bias": np.ones((1, 1, 2, 2), "f"), "inv_freq": B}
    convert(nn.Dense(6), {"weight": W, "bias": B, **buffers})
    with pytest.raises(UserWarning, match=r"base's norm\.gamma$"):
        convert(nn.Dense(6), {"weight": W, "bias": B, "norm.gamma": B, **buffers})
