"""A write through any view of `weight.data()` reaches the weight, or is refused."""

import pytest
from helpers import noise
from numpy.testing import assert_array_equal

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon

VIEWS = {
    "numpy": lambda w: w.as_np_ndarray(),
    "legacy": lambda w: w.as_nd_ndarray(),
    "there and back": lambda w: w.as_np_ndarray()[1:].as_nd_ndarray(),
    "rows": lambda w: w[1:3, :],
    "part of a row": lambda w: w.as_nd_ndarray()[2, 1:4],
    "ellipsis": lambda w: w.as_nd_ndarray()[None, ...],
    "reshape_view": lambda w: w.as_np_ndarray().reshape_view(-1),
    "detached": lambda w: w.as_np_ndarray().detach()[1, 2:],
    "iterated": lambda w: next(iter(w)),
    "in place": lambda w: w.as_nd_ndarray().expand_dims(0, inplace=True),
}
WRITES = [
    lambda view: view.__setitem__(slice(None), 3),
    lambda view: view.__imul__(2),
    lambda view: view.slice_assign_scalar(5, begin=(0,), end=(1,), step=(1,)),
]


@pytest.fixture(params=[False, True], ids=["nd", "np"])
def flavour(request):
    if request.param:
        mx.npx.set_np()
    yield (lambda array: array.as_np_ndarray()) if request.param else (lambda array: array)
    mx.npx.reset_np()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view(view, flavour):
    stock = gluon.nn.Dense(4, in_units=5)
    full, partial = (gs.nn.Dense(4, in_units=5, budget=budget) for budget in (1.0, 0.5))
    for layer in (stock, full, partial):
        layer.initialize()
    before = partial.weight.data().asnumpy()
    for write in WRITES:
        for layer in (stock, full):
            layer.weight.set_data(flavour(noise(4, 5)))
            write(view(layer.weight.data()))
        assert_array_equal(full.weight.data().asnumpy().round(5), rounded(stock))
        with pytest.raises(ValueError, match="is a copy"):
            write(view(partial.weight.data()))
    assert_array_equal(partial.weight.data().asnumpy(), before)


def rounded(layer):
    return layer.weight.data().asnumpy().round(5)


def test_views_pass_gradients_on_and_results_are_the_users_own():
    layer = gs.nn.Dense(4, in_units=5, budget=0.5)
    layer.initialize()
    with autograd.record():
        loss = (layer.weight.data()[1:3, :].as_np_ndarray() * 2).sum()
    loss.backward()
    assert_array_equal(layer.weight.grad().asnumpy(), 2 * (abs(layer.weight.indices - 9.5) < 5))
    layer.weight.data()[:, 1:3][:] = 1  # a copy in stock Gluon too
    with pytest.raises(ValueError, match="is a copy"):
        layer.weight.data().to_dlpack_for_write()
