"""Subclasses of seeded layers, and `convert(custom=True)`."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_twins, copy_into, noise, perturb, run_script, weights

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd


class Normalized:
    def hybrid_forward(self, F, x, weight, bias):
        with autograd.pause():
            size = F.norm(weight)  # the first use is not recorded, and later ones must be
        return super().hybrid_forward(F, x, F.broadcast_div(weight, size), bias)


class Around:
    def hybrid_forward(self, F, x, *args, **weights):
        return super().hybrid_forward(F, F.tile(x, (1, 1, 2)), *args, **weights)


class Raw:
    def hybrid_forward(self, F, x, weight, bias):
        return F.FullyConnected(x, F.tanh(weight), bias, num_hidden=4)


@pytest.mark.parametrize(
    ("mixin", "name", "arguments"),
    [
        (Normalized, "Dense", (4, None, True, True, "float32", None, "zeros", 15)),
        (Normalized, "Conv1D", (4, 2, 1, 0, 1, 1, "NCW", None, True, None, "zeros", 3)),
        (Around, "Dense", (4,)),
        (Around, "Conv1DTranspose", (4, 2)),
        (Around, "GRU", (4,)),
        (Raw, "Dense", (4,)),
    ],
)
def test_a_subclass_gets_arrays_as_in_gluon(mixin, name, arguments):
    ours, theirs = (gs.rnn, gluon.rnn) if name == "GRU" else (gs.nn, gluon.nn)
    seeded = type("Mine", (mixin, getattr(ours, name)), {})(*arguments, budget=0.4)
    stock, x = type("Mine", (mixin, getattr(theirs, name)), {})(*arguments), noise(2, 3, 5)
    seeded.initialize(mx.init.Xavier())
    seeded(x)
    assert_twins(seeded, copy_into(stock, perturb(seeded)), x)
    dense = gs.to_dense(seeded)
    dense.hybridize()
    assert_close(dense(x), seeded(x))
    assert not weights(dense) and dense._cached_op is not None


def test_a_weight_that_a_subclass_only_passes_on_is_never_built():
    class Scaled(gs.nn.Embedding):
        def hybrid_forward(self, F, x, weight):
            assert len(self.weight.indices) == 9 and not hasattr(weight, "indices")
            return super().hybrid_forward(F, x, weight) * weight.shape[1]

    table = Scaled(10**8, 64, weight_initializer="ones", budget=9)
    table.initialize()
    assert (table(nd.array([5])).asnumpy() == 64).all()


class Cosine(gluon.nn.Dense):
    def __init__(self):
        super().__init__(6, use_bias=False, in_units=288)
        self.gain = self.params.get("gain", shape=(1, 6), init="ones")

    def hybrid_forward(self, F, x, weight, gain):
        return F.broadcast_mul(super().hybrid_forward(F, x, F.L2Normalization(weight)), gain)


class Upsample(gluon.HybridBlock):
    def __init__(self, **options):
        super().__init__()
        self.options = {"kernel": (3, 3), "stride": (2, 2), "num_filter": 4, **options}
        self.kernel = self.params.get("kernel", shape=(0, 4, 3, 3), allow_deferred_init=True)
        self.bias = self.params.get("bias", shape=4)

    def hybrid_forward(self, F, x, kernel, bias):
        return F.Deconvolution(x, kernel, bias, no_bias=False, **self.options)


class Model(gluon.Block):
    def __init__(self):
        super().__init__()
        self.up, self.cosine = Upsample(pad=(1, 0), adj=(1, 0)), Cosine()
        self.cell = gluon.contrib.rnn.LSTMPCell(5, 3, input_size=6)
        self.mix = self.params.get("mix", shape=(3, 8))

    def forward(self, x):
        sequence = self.cosine(self.up(x)).expand_dims(1).tile((1, 2, 1))
        return nd.dot(self.cell.unroll(2, sequence)[0][-1], self.mix.data())


@pytest.mark.parametrize("sample", [True, False])
def test_custom_seeds_every_matrix_and_to_dense_undoes_it(sample, tmp_path):
    net, x = Model(), noise(2, 3, 4, 4)
    gs.convert(net, 0.4, sample=x if sample else None, custom=True).initialize(mx.init.Normal(0.5))
    net(x)
    assert [row.name for row in gs.summary(net).ordinary] == [
        *("up.bias", "cosine.gain", "cell.i2h_bias", "cell.h2h_bias")
    ]
    assert isinstance(net.cosine, Cosine)
    assert_twins(net, copy_into(Model(), perturb(net)), x)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), dense := gs.to_dense(net)):
        assert_close(twin(x), net(x))
    assert type(dense.cosine) is Cosine and b"gluon_seeded" not in pickle.dumps(dense)
    gs.save_checkpoint(tmp_path / "f", net)
    other = gs.convert(Model(), 0.4, sample=x if sample else None, custom=True)
    gs.load_checkpoint(tmp_path / "f", other)
    np.testing.assert_array_equal(other(x).asnumpy(), net(x).asnumpy())


def test_deconvolution_to_a_target_shape():
    net, x = gs.convert(Upsample(target_shape=(7, 5)), 0.4, custom=True), noise(2, 3, 4, 4)
    net.initialize()
    net.kernel.complete_shape((3, 4, 3, 3))
    # MKLDNN's operator fails on target_shape, so it is given the padding that this amounts to.
    assert_twins(net, copy_into(Upsample(pad=(1, 2)), net), x)


def test_what_stays_dense_is_named_by_parameter():
    net = Model()
    with pytest.warns(UserWarning, match="custom=True") as caught:
        gs.convert(net, 0.4, exclude=["up.kernel", net.cell.h2h_weight.name, net.cell.i2h_weight])
    (message,) = (str(each.message) for each in caught if "custom=True" in str(each.message))
    named = {name for name in net.collect_params() if name in message}
    assert named == {net.mix.name, net.cosine.weight.name, net.cell.h2r_weight.name}
    assert not weights(net)
    gs.convert(net, 0.4, exclude="mix", custom=True)
    assert len(weights(net)) == 5 and type(net.mix) is gluon.Parameter


@pytest.mark.parametrize("way", ["attribute", "hook"])
def test_a_result_may_leave_a_converted_block_by_another_way(way):
    class Leaky(gluon.Block):
        def __init__(self):
            super().__init__()
            self.weight, self.act = self.params.get("weight", shape=(96, 96)), gluon.nn.ELU()

        def forward(self, x):
            hidden = self.act(nd.dot(x, self.weight.data()))
            if way == "attribute":
                self.extras = [hidden]
            return x * 2

    def call(net, x):
        found = []
        hook = way == "hook" and net.act.register_forward_hook(lambda *args: found.append(args[2]))
        net(x)
        return found if hook else net.extras

    net = gs.convert(Leaky(), 0.2, custom=True)
    net.initialize()
    assert_twins(net, copy_into(Leaky(), net), noise(2, 96), call=call)


def test_custom_weights_are_released_until_backward():
    """Sixteen weights of 16 MB."""
    run_script("""
        class Layer(gluon.HybridBlock):
            def __init__(self):
                super().__init__()
                self.weight = self.params.get("weight", shape=(2048, 2048))

            def hybrid_forward(self, F, x, weight):
                return F.dot(x, weight).tanh()

        base = peak_mb()
        net = gluon.nn.HybridSequential()
        net.add(*(Layer() for _ in range(16)))
        gs.convert(net, 0.002, custom=True).initialize()
        net.hybridize()
        train(net, gs.Trainer(net.collect_params(), "adam"), 1, features=2048)
        assert peak_mb() - base < 160, peak_mb() - base
    """)
