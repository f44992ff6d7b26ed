"""Format 2: quantized files, and layers that have not run."""

import struct
import zlib

import numpy as np
import pytest
from fixture_nets import FUZZ, build, digest
from helpers import FIXTURES, mlp, noise, perturb, train, values, weights, with_norm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from recipe_nets import fit, start

import gluon_seeded as gs
from gluon_seeded.core import Matrix, Seeded
from gluon_seeded.files import record

# The least root mean square error that so many levels can have on a unit normal (Max, 1960).
BEST = {2: 0.343, 3: 0.186, 4: 0.097}


@pytest.mark.parametrize("bits", range(2, 9))
def test_error_and_size(bits, tmp_path):
    net, other = perturb(mlp(sizes=(500, 500, 50), budget=0.05)), mlp(sizes=(500, 500, 50))
    gs.save_checkpoint(tmp_path / "f", net, bits=bits)
    gs.load_checkpoint(tmp_path / "f", other)
    for ours, theirs in zip(weights(other), weights(net)):
        assert_array_equal(ours.indices, theirs.indices)
        before, after = theirs.delta.asnumpy(), ours.delta.asnumpy()
        assert len(np.unique(after)) <= 2**bits
        if bits in BEST:
            assert (after - before).std() < (1.05 if len(before) > 999 else 1.5) * BEST[
                bits
            ] * before.std()
        else:
            assert abs(after - before).max() < 0.501 * np.ptp(before) / (2**bits - 1)
    assert_array_equal(gs.read(tmp_path / "f")["0.weight"].to_numpy(), values(other)[0])
    # Positions at 5% have 5.7 bits of entropy each.
    assert (tmp_path / "f").stat().st_size < (bits + 5.8) / 8 * gs.summary(net).stored_values + 600


def test_only_files_that_need_it_are_of_version_2(tmp_path):
    def version(net, *trainer, **options):
        gs.save_checkpoint(tmp_path / "f", net, *trainer, **options)
        return (tmp_path / "f").read_bytes()[8]

    net, trainer = build()
    assert version(net, trainer) == 2  # it has not run
    assert version(train(net, trainer, 1), trainer) == version(net, dtype="float16") == 1
    assert version(net, bits=8) == 2
    assert version(net, gs.Trainer(net.collect_params(), "sgd", recipe=gs.Recipe())) == 4
    for options in ({"bits": 1}, {"bits": 9}, {"bits": 4.0}, {"bits": 4, "dtype": "float16"}):
        with pytest.raises(ValueError, match="bits"):
            version(net, **options)


@given(
    data=st.data(),
    shape=st.sampled_from([(1,), (3, 3), (40, 50), (2**31 - 1, 2**17)]),
    bits=st.integers(2, 8),
)
def test_any_positions_and_a_constant_delta_are_exact(data, shape, bits):
    size = int(np.prod(shape))
    chosen = np.array(sorted(data.draw(st.sets(st.integers(0, size - 1), max_size=40))), np.int64)
    delta = np.full(len(chosen), data.draw(st.sampled_from([0, -2.5, np.inf])), "f")
    w = record.decode(record.encode(Matrix(Seeded(1, 2, 3), shape, chosen, delta), bits=bits))
    assert (w.positions.tolist(), w.delta.tolist()) == (chosen.tolist(), delta.tolist())


def clustered():
    rows, cols = np.divmod(np.arange(0, 400, 3), 20)
    positions = (rows * 37 * 1000 + cols * 41).astype("I")
    return Matrix(Seeded(1, 2, 3), (1000, 1000), positions, noise(len(rows)).asnumpy())


def test_empty_rows_and_columns_cost_nothing():
    data = record.encode(clustered(), bits=2)
    assert_array_equal(record.decode(data).positions, clustered().positions)
    assert len(data) < 100 + len(
        clustered().delta
    )  # a byte each; scattered positions alone take two


@FUZZ
@given(
    edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3),
    cut=st.integers(0, 30),
)
def test_a_forged_record_is_refused_or_sound(edits, cut):
    w = clustered()
    w.delta[::50] *= 1000 if cut % 3 else 1
    body = bytearray(record.encode(w, bits=3 + 3 * (cut % 2))[:-4])
    for at, byte in edits:
        body[at % len(body)] = byte
    body = bytes(body[: len(body) - max(0, cut - 25)])
    try:
        w = record.decode(body + struct.pack("<I", zlib.crc32(body)))
    except gs.CheckpointError:
        return
    assert len(w.indices) == len(w.delta) <= 8 * len(body)
    assert (np.diff(w.indices, prepend=-1, append=w.size) > 0).all()


@pytest.mark.filterwarnings("ignore:The file.s budget")
def test_files_of_format_2_load_for_ever():
    for bits, expected in ((3, "7a258439a16a4e6a"), (7, "a7b9c9ecf14e9afc")):
        net, _ = build(initialize=False)
        gs.load_checkpoint(FIXTURES / f"v2-{bits}-bits.checkpoint", net)
        assert digest(net) == expected
    net = with_norm(initialize=False)
    gs.load_checkpoint(FIXTURES / "v2-waiting.checkpoint", net)
    net(noise(2, 20))
    assert digest(net) == "a0b03ff2b0c63357"
    recipe = gs.Recipe(30, headroom=2)
    gs.load_checkpoint(FIXTURES / "v2-recipe.checkpoint", *(pair := start("sgd", recipe, seed=2)))
    assert digest(pair[0]) == "42b107292dd7953e"
    held = {name for own in pair[1]._state.held_bytes().values() for name in own}
    assert {"seen sums", "nominee sums"} <= held
    assert gs.summary(fit(*pair, range(7, 20))).stored_values == 200


@pytest.mark.parametrize("count", [8, 2000])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_outliers_are_exact_and_cost_the_others_nothing(bits, count):
    def error(delta):
        data = record.encode(Matrix.dense(delta), bits=bits)
        return record.version_of(data), abs(record.decode(data).delta - delta)

    delta = noise(count).asnumpy()
    far = np.arange(3, count, 400)
    version, usual = error(delta)
    delta[far] = 300 * (-3.0) ** np.arange(len(far))
    newer, found = error(delta)
    assert (version, newer) == (2, 4)
    assert not found[far].any() and found.mean() < 1.5 * usual.mean()


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_idle_entries_stay_zero(bits):
    delta = np.r_[np.zeros(5), np.random.default_rng(0).normal(0.3, 1, 95)].astype("f")
    w = Matrix.dense(delta.reshape(10, 10))
    assert abs(record.decode(record.encode(w, bits=bits)).delta[:5]).max() < 1e-6
