"""`gs.nn.Attention`, against attention written out in stock operators."""

import numpy as np
import pytest
from helpers import assert_close, assert_twins, noise

import gluon_seeded as gs

import mxnet as mx
from mxnet import autograd, gluon, nd

SIZE, ANGLES = 8, [1, 0.3, 0.05, 0.01]
SETTINGS = {
    "encoder": {"heads": 2},
    "decoder": {"heads": 4, "key_heads": 2, "causal": True, "rotary": ANGLES},
    "window": {"heads": 3, "key_heads": 1, "causal": True, "window": 4, "rotary": ANGLES[:3]},
    "band": {"heads": 1, "window": 3, "scale": 0.7},
}
each_kind = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def by_hand(
    q, k, v, mask, heads, key_heads=None, causal=False, window=99999, rotary=(), scale=None
):
    def turned(x, places):
        matrices = np.tile(np.eye(SIZE), (len(places), 1, 1))
        for i, angle in enumerate(rotary):
            j, cosine, sine = i + len(rotary), np.cos(angle * places), np.sin(angle * places)
            matrices[:, i, i] = matrices[:, j, j] = cosine
            matrices[:, i, j], matrices[:, j, i] = sine, -sine
        return nd.batch_dot(x.swapaxes(0, 1), nd.array(matrices)).swapaxes(0, 1)

    asked = np.arange(k.shape[1])
    asking, results = asked[-q.shape[1] :], []
    shown = (abs(asking[:, None] - asked) < window) & ((asked <= asking[:, None]) | (not causal))
    hidden = nd.array(-1e9 * ~(shown & (True if mask is None else mask.asnumpy() != 0)))
    for head in range(heads):
        own, theirs = (
            slice(n * SIZE, (n + 1) * SIZE) for n in (head, head * (key_heads or heads) // heads)
        )
        scores = nd.batch_dot(
            turned(q[:, :, own], asking), turned(k[:, :, theirs], asked), transpose_b=True
        )
        shares = nd.broadcast_add(scores * (scale or SIZE**-0.5), hidden).softmax()
        results.append(nd.batch_dot(shares, v[:, :, theirs]))
    return nd.concat(*results, dim=2)


def inputs(settings, queries=7, keys=7, batch=2):
    features = SIZE * settings.get("key_heads", settings["heads"])
    return noise(batch, queries, SIZE * settings["heads"]), *noise(2, batch, keys, features)


def check(call, settings, q, k, v, mask=None):
    ours, theirs = gluon.Block(), gluon.Block()
    ours.forward, theirs.forward = call, lambda *given: by_hand(*given, mask, **settings)
    assert_twins(ours, theirs, q, k, v)


class Parent(gluon.HybridBlock):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def hybrid_forward(self, F, *given):
        return self.child(*given)


def layer(settings, compiled=False):
    """A compiled parent makes it run in stock operators."""
    parent = Parent(gs.nn.Attention(**settings))
    parent.hybridize(compiled)
    return parent


@each_kind
@pytest.mark.parametrize("compiled", [False, True])
def test_three_arrays_with_a_mask_and_fewer_queries(settings, compiled, nodes):
    attend, mask = layer(settings, compiled), nd.array([[[1, 0, 1, 1, 1, 1, 0, 1, 1]], [[1] * 9]])
    check(lambda *given: attend(*given, mask), settings, *inputs(settings, 5, 9), mask)
    assert len(nodes) == (not compiled)


@each_kind
@pytest.mark.parametrize("compiled", [False, True])
def test_one_array(settings, compiled):
    attend = layer(settings, compiled)
    check(lambda *given: attend(nd.concat(*given, dim=2)), settings, *inputs(settings))


def test_a_long_sequence_whose_heads_are_shared_between_tasks(backend, sharing):
    settings = SETTINGS["decoder"]
    check(layer(settings), settings, *inputs(settings, 520, 520, batch=1))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_query_that_sees_nothing_gives_zeros(compiled):
    mask, (q, k, v) = nd.array([[[0, 0], [0, 1]]]), noise(3, 1, 2, SIZE)
    q.attach_grad()
    with autograd.record():
        y = layer({"heads": 1}, compiled)(q, k, v, mask)
    y.backward()
    assert_close(y[0], nd.stack(0 * v[0, 1], v[0, 1]))
    assert_close(q.grad, 0 * q)


def test_only_some_inputs_need_a_gradient():
    settings = SETTINGS["decoder"]
    (q, k, v), found = inputs(settings), []
    k.attach_grad()
    for call in (layer(settings), lambda *given: by_hand(*given, None, **settings)):
        with autograd.record():
            y = call(q, k, v)
        y.backward(q)
        found.append(k.grad.copy())
    assert_close(*found)


@pytest.mark.parametrize("kind", ["decoder", "window"])
def test_a_cache_gives_what_the_whole_sequence_does(kind):
    attend, cache = gs.nn.Attention(**SETTINGS[kind]), gs.nn.KeyValueCache()
    given, mask = inputs(SETTINGS[kind], 12, 12), nd.array(np.arange(24).reshape(2, 1, 12) % 5 != 3)
    parts = [
        attend(*(x[:, start:end] for x in given), mask=mask[:, :, :end], cache=cache)
        for start, end in [(0, 3), (3, 4), (4, 9), (9, 10), (10, 12)]
    ]
    assert_close(nd.concat(*parts, dim=1), by_hand(*given, mask, **SETTINGS[kind]))
    with pytest.raises(ValueError, match="each batch a new one"):
        attend(*(x[:1] for x in given), cache=cache)
    with autograd.record(), pytest.raises(ValueError, match="outside autograd"):
        attend(*given, cache=cache)
    assert len(cache) == 12


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mask_of_integers(dtype):
    settings, mask = SETTINGS["decoder"], nd.array([[[1, 0, 2, 1, 1, 0, 1]]], dtype="int32")

    def call(*given):
        return layer(settings)(*(x.astype(dtype) for x in given), mask).astype("float32")

    check(call, settings, *inputs(settings), mask)
    with pytest.raises(TypeError, match="must be an NDArray"):
        layer(settings)(*inputs(settings), mask.asnumpy())


def test_numpy_arrays():
    x = noise(2, 5, 3 * SIZE)
    with mx.util.np_shape(True), mx.util.np_array(True):
        y = gs.nn.Attention(1)(x.as_np_ndarray())
    assert isinstance(y, mx.np.ndarray)
    assert_close(y.asnumpy(), by_hand(*x.split(3, axis=2), None, 1))


@pytest.mark.parametrize(
    ("settings", "shapes", "cause"),
    [
        ({"heads": 0}, [], "heads must be a positive"),
        ({"heads": 2, "window": 0}, [], "window must be a positive"),
        ({"heads": 4, "key_heads": 3}, [], "must divide"),
        ({"heads": 2, "rotary": 10000}, [], "vector of angles"),
        ({"heads": 2}, [(5, 12)], "batch, time, features"),
        ({"heads": 2}, [(1, 5, 16)], "cannot be 2 heads"),
        ({"heads": 2}, [(1, 5, 4), (1, 6, 4), (1, 5, 4)], "cannot be 2 heads"),
        ({"heads": 2}, [(1, 5, 4)] * 2, "or all in one"),
        ({"heads": 2}, [(1, 5, 4)] * 3 + [(1, 5)], "the mask must be"),
        ({"heads": 2, "rotary": [1, 2]}, [(1, 5, 12)], "2 angles"),
    ],
)
def test_a_mistake_is_named(settings, shapes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        gs.nn.Attention(**settings)(*map(nd.ones, shapes))
