"""Every kernel against plain NumPy on the dense matrix."""

import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gluon_seeded import kernels
from gluon_seeded.core import Matrix, Seeded
from gluon_seeded.kernels import generator, reference


def build(rows, cols, share, kind=generator.UNIFORM, dtype="I", scale=0.5):
    """A tensor, its dense matrix, and its positions."""
    rng = np.random.default_rng(rows * cols)
    size = rows * cols
    positions = np.sort(rng.choice(size, round(share * size), replace=False))
    delta = rng.standard_normal(len(positions), "f")
    dense = np.empty(size, "f")
    generator.values_at(42, kind, scale, np.arange(size), dense)
    dense[positions] += delta
    stored = None if share == 1 else positions.astype(dtype)
    return (
        Matrix(Seeded(kind, 42, scale), (rows, cols), stored, delta),
        dense.reshape(rows, cols),
        positions,
    )


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


SHARES = st.sampled_from([0, 0.01, 0.3, 1])
KINDS = st.sampled_from([generator.UNIFORM, generator.NORMAL, generator.CONSTANT])


@given(
    height=st.integers(1, 140),
    cols=st.integers(1, 600),
    batch=st.integers(0, 40),
    groups=st.integers(1, 3),
    share=SHARES,
    kind=KINDS,
    dtype=st.sampled_from("Iq"),
)
@example(height=800, cols=1300, batch=131, groups=1, share=0.01, kind=1, dtype="I")
@example(height=7, cols=9001, batch=3, groups=2, share=0.3, kind=2, dtype="q")
@example(height=200, cols=9, batch=1100, groups=2, share=0.3, kind=1, dtype="I")
def test_products(loops, height, cols, batch, groups, share, kind, dtype):
    rows = height * groups
    w, dense, positions = build(rows, cols, share, kind, dtype)
    x, dy = noise(groups * cols, batch), noise(rows, batch)
    blocks = dense.reshape(groups, height, cols).astype("d")
    xs, dys = x.reshape(groups, cols, batch), dy.reshape(groups, height, batch)
    close = {"rtol": 1e-4, "atol": 5e-4}

    assert_allclose(kernels.matmul(w, x, groups), np.concatenate(blocks @ xs), **close)
    expected = np.concatenate(blocks.swapaxes(1, 2) @ dys)
    assert_allclose(kernels.matmul(w, dy, groups, transposed=True), expected, **close)

    gradient = np.concatenate(dys.astype("d") @ xs.swapaxes(1, 2))
    sampled = np.ones(len(positions), "f")
    kernels.sampled(w, dy, x, sampled, groups)
    assert_allclose(sampled, 1 + gradient.flat[positions], **close)
    tile = np.ones((rows - rows // 3, cols), "f")
    kernels.outer(w, dy, x, rows // 3, tile, groups)
    assert_allclose(tile, 1 + gradient[rows // 3 :], **close)
    assert_array_equal(kernels.transpose(x), x.T)


@given(
    height=st.integers(1, 60),
    cols=st.integers(1, 200),
    batch=st.integers(0, 300),
    groups=st.integers(1, 3),
    share=st.sampled_from([0, 0.004, 0.15]),
    dtype=st.sampled_from("Iq"),
)
@example(height=300, cols=700, batch=100, groups=1, share=0.004, dtype="I")
def test_sparse_products(loops, monkeypatch, height, cols, batch, groups, share, dtype):
    monkeypatch.setattr(kernels, "_SPARSE_COST", (0, 0))
    monkeypatch.setattr(kernels._active, "matmul", None)
    w, dense, _ = build(height * groups, cols, share, dtype=dtype, scale=0)
    x, dy = noise(groups, cols, batch), noise(groups, height, batch)
    blocks = dense.reshape(groups, height, cols)
    for operand, matrices, transposed in ((x, blocks, False), (dy, blocks.swapaxes(1, 2), True)):
        product = kernels.matmul(w, np.concatenate(operand), groups, transposed)
        assert_allclose(product, np.concatenate(matrices @ operand), atol=1e-4)


@given(rows=st.integers(1, 90), cols=st.integers(1, 500), share=SHARES, kind=KINDS)
def test_values_are_exact(loops, rows, cols, share, kind):
    w, dense, positions = build(rows, cols, share, kind)
    ids = np.random.default_rng(0).integers(rows, size=20)
    assert_array_equal(kernels.rows(w, slice(rows // 2, rows)), dense[rows // 2 :])
    assert_array_equal(kernels.take_rows(w, ids), dense[ids])
    assert_array_equal(kernels.tracked_values(w), dense.flat[positions])


@pytest.mark.parametrize("rows", [2**16, 2**30])
def test_the_last_position_of_a_huge_tensor(loops, rows):
    size = rows * 2**16
    positions = np.array([0, size - 1], kernels.position_dtype(size))
    w = Matrix(Seeded.constant(0), (rows, 2**16), positions, np.array([1, 2], "f"))
    for last in (
        kernels.rows(w, slice(rows - 1, rows)),
        kernels.take_rows(w, np.array([rows - 1])),
    ):
        assert last.sum() == last[0, -1] == 2


def test_commit(loops):
    w, dense, positions = build(2, 2, 1)
    before = w.delta.copy()
    ages = np.array([0, 1, 9, 65535], "H")
    kernels.commit(w, dense.flat[positions] + 1, ages, np.array([2, 3], "f"), 0.5)
    assert_allclose(w.delta, before / 2 + [2, 3, 3, 3], rtol=1e-6)
    assert ages.tolist() == [1, 2, 10, 65535]


def test_the_thread_count_changes_no_bit(monkeypatch):
    native = kernels.load("native")
    monkeypatch.setattr(kernels, "_active", native)
    w, _, positions = build(500, 700, 0.05, generator.NORMAL)
    x, dy = noise(700, 50), noise(500, 50)
    results = set()
    for threads in (1, 2, 7):
        native.configure(threads, True)
        sampled = np.zeros(len(positions), "f")
        kernels.sampled(w, dy, x, sampled)
        outputs = kernels.matmul(w, x), kernels.matmul(w, dy, transposed=True), sampled
        faded = w._replace(base=Seeded.constant(0))
        outputs += kernels.matmul(faded, x), kernels.matmul(faded, dy, transposed=True)
        results.add(b"".join(array.tobytes() for array in outputs))
    kernels.load("native")
    assert len(results) == 1


def test_c_refuses_arguments_that_do_not_fit():
    native = kernels.load("native")
    w, _, _ = build(6, 10, 0.3)
    x, y = noise(10, 4), noise(6, 4)
    calls = [
        lambda: native.matmul(w, x[:9], y, 1, False),
        lambda: native.matmul(w, x, y[:5], 1, False),
        lambda: native.matmul(w, x.astype("d"), y, 1, False),
        lambda: native.matmul(w, noise(4, 10).T, y, 1, False),
        lambda: native.matmul(w, x, y, 0, False),
        lambda: native.matmul(w, x, y, 4, False),
        lambda: native.matmul(w._replace(delta=w.delta[1:]), x, y, 1, False),
        lambda: native.matmul(w._replace(positions=None), x, y, 1, False),
        lambda: native.matmul(w._replace(shape=(2**62, 10)), x, y, 1, False),
        lambda: native.matmul(w._replace(base=Seeded(9, 0, 1)), x, y, 1, False),
        lambda: native.fill(w, 55, np.empty(6, "f")),
        lambda: native.fill(w, -1, np.empty(6, "f")),
        lambda: native.take_rows(w, np.array([6]), np.empty((1, 10), "f")),
        lambda: native.sampled(w, y, x, np.empty(3, "f"), 1),
        lambda: native.outer(w, y, x, 5, np.empty((2, 10), "f"), 1),
        lambda: native.commit(w, w.delta, np.zeros(2, "H"), w.delta, 1),
        lambda: native.transpose(x, y),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("dtype", "Iq")
def test_c_stays_in_bounds_on_wild_positions(dtype):
    native = kernels.load("native")
    positions = np.random.default_rng(0).integers(-3000, 9000, 500).astype(dtype)
    w = Matrix(Seeded(1, 1, 1), (60, 50), positions, np.ones(500, "f"))
    x, dy = noise(50, 20), noise(60, 20)
    for shape, call in [
        ((60, 20), lambda out: native.matmul(w, x, out, 1, False)),
        ((50, 20), lambda out: native.matmul(w, dy, out, 1, True)),
        ((60, 20), lambda out: native.sparse_matmul(w, x, out, 1, False)),
        ((50, 20), lambda out: native.sparse_matmul(w, dy, out, 1, True)),
        ((500,), lambda out: native.sampled(w, dy, x, out, 1)),
        ((3000,), lambda out: native.fill(w, 0, out)),
    ]:
        fenced = np.zeros((9, *shape), "f")
        call(fenced[4])
        assert np.isfinite(fenced).all()
        assert not fenced[:4].any() and not fenced[5:].any()


def test_backend_choice(monkeypatch):
    with pytest.raises(ValueError, match="'fast'"):
        kernels.load("fast")
    monkeypatch.setitem(sys.modules, "gluon_seeded.kernels._native", None)
    with pytest.warns(RuntimeWarning, match="NumPy kernels"):
        assert kernels.load("") is reference
    with pytest.raises(ImportError, match="C compiler"):
        kernels.load("native")


def test_omp_num_threads_is_respected(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert kernels.thread_count() == 5
