"""The generator's known answers, its specification, and its statistical quality."""

import hashlib
import struct

import numpy as np
import pytest
from scipy import stats

from gluon_seeded import kernels
from gluon_seeded.core import Matrix, Seeded
from gluon_seeded.kernels.generator import CONSTANT, NORMAL, UNIFORM, derive_seed

RANDOM = pytest.mark.parametrize("kind", [UNIFORM, NORMAL], ids=["uniform", "normal"])


def untracked(seed, kind, rows, cols, scale=1.0):
    return Matrix(Seeded(kind, seed, scale), (rows, cols), np.empty(0, "I"), np.empty(0, "f"))


def matrix(seed, kind, rows, cols):
    """Values of unit variance."""
    w = untracked(seed, kind, rows, cols, 3**0.5 if kind == UNIFORM else 1)
    return kernels.rows(w, slice(0, rows))


def run(seed, kind, start, count, scale=1.0):
    return kernels.rows(untracked(seed, kind, 2**61, 1, scale), slice(start, start + count))[:, 0]


def specified(seed, kind, scale, position):
    """docs/generator.md, transcribed into scalar Python."""
    f = np.float32

    def mix64(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def horner(x, *coefficients):
        total = f(0)
        for c in coefficients:
            total = total * x + f(c)
        return total

    g = 0x9E3779B97F4A7C15
    key = mix64(mix64((seed + g) % 2**64) ^ (position // 4096 + 1) * g % 2**64)
    x = (key + position % 4096 * (key >> 32 | 1)) % 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    h = x - 2**32 * (x >= 2**31)
    if kind == UNIFORM:
        return f(h) * (f(scale) * f(2**-31))
    u = f(h >> 7 | 1) * f(2**-24)
    (bits,) = struct.unpack("<I", struct.pack("<f", (f(1) - u) * (f(1) + u)))
    m = f(bits % 2**23 / 2**23)
    log = horner(m, 0.04400469, -0.19031903, 0.41234422, -0.70777018, 1.4417403) * m
    s = np.sqrt(f(128 - (bits >> 23)) - log)
    z = horner(
        s, -0.0014242245, 0.026818886, -0.19413519, 0.6450489, -0.7999093, 0.7776465, 0.7990783
    )
    return z * u * f(scale)


@RANDOM
@pytest.mark.parametrize("seed", [0, 1, 2**64 - 1])
@pytest.mark.parametrize("start", [0, 4090, 2**32 - 7, 2**60 + 11])
def test_values_follow_the_specification(loops, kind, seed, start):
    expected = [specified(seed, kind, 0.07, start + i) for i in range(50)]
    assert run(seed, kind, start, 50, 0.07).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "digest"),
    [(UNIFORM, "db09c3295650f26763dd354c5effb859"), (NORMAL, "157ac5825de5c797dd6049b3a950eec4")],
)
def test_known_answers_never_change(loops, kind, digest):
    values = run(2026, kind, 2**32 - 10**6, 2 * 10**6, 0.07)
    assert hashlib.sha256(values.astype("<f4")).hexdigest()[:32] == digest


def test_known_sub_seed_never_changes():
    assert derive_seed(1, "weight") == 5448661153999517038


def test_constant(loops):
    assert run(5, CONSTANT, 4000, 200, -1.5).tolist() == [-1.5] * 200


@RANDOM
def test_any_tiling_gives_the_same_values(loops, kind):
    w = untracked(3, kind, 70, 1001)
    whole = kernels.rows(w, slice(0, 70))
    assert np.array_equal(kernels.rows(w, slice(13, 29)), whole[13:29])
    assert np.array_equal(kernels.take_rows(w, np.array([69, 4, 4])), whole[[69, 4, 4]])
    positions = np.arange(5, w.size, 97, dtype="I")
    tracked = w._replace(positions=positions, delta=np.zeros(len(positions), "f"))
    assert np.array_equal(kernels.tracked_values(tracked), whole.flat[positions])


@pytest.mark.parametrize(("kind", "law"), [(UNIFORM, stats.uniform(-1, 2)), (NORMAL, stats.norm())])
def test_distribution(kind, law):
    values = run(11, kind, 0, 2_000_000).astype("d")
    assert stats.kstest(values, law.cdf).pvalue > 0.001
    assert values.var() == pytest.approx(law.var(), rel=0.004)
    assert stats.kurtosis(values) == pytest.approx(law.stats("k"), abs=0.015)


def test_normal_tails():
    values = np.abs(run(12, NORMAL, 0, 20_000_000))
    for sigmas in (3, 4, 4.5):
        expected = 2 * stats.norm.sf(sigmas) * len(values)
        assert abs((values > sigmas).sum() - expected) < 4 * expected**0.5


def assert_standard_normal(scores):
    scores = np.ravel(scores)
    assert np.abs(scores).max() < stats.norm.isf(1e-4 / len(scores))
    assert scores.std() == pytest.approx(1, abs=4 / (2 * len(scores)) ** 0.5)


def pair_scores(vectors):
    products = vectors @ vectors.T / vectors.shape[1] ** 0.5
    return products[np.triu_indices(len(vectors), 1)]


@RANDOM
def test_neighbouring_seeds_are_uncorrelated(kind):
    golden = [i * 0x9E3779B97F4A7C15 % 2**64 for i in range(1, 20)]
    seeds = [*range(200), *(2**bit for bit in range(8, 64)), *golden]
    assert_standard_normal(pair_scores(np.concatenate([matrix(s, kind, 1, 16384) for s in seeds])))


@RANDOM
@pytest.mark.parametrize("shape", [(1024, 1024), (600, 4096), (1000, 784)])
def test_rows_and_columns_are_uncorrelated(kind, shape):
    values = matrix(7, kind, *shape)
    assert_standard_normal(pair_scores(values))
    assert_standard_normal(pair_scores(values.T[:1024]))


def test_no_block_is_correlated_with_itself():
    """Each block has its own stride, and a poor stride would show here."""
    blocks = matrix(8, UNIFORM, 4000, 4096)
    for lag in (1, 2, 3, 4, 16, 64, 256, 1024, 2048):
        products = np.einsum("ij,ij->i", blocks[:, lag:], blocks[:, :-lag])
        assert_standard_normal(products / (4096 - lag) ** 0.5)


def test_a_very_tall_matrix_has_no_repeated_or_shifted_rows():
    w = untracked(9, UNIFORM, 2**40, 64)
    near = np.arange(30_000)
    rows = kernels.take_rows(
        w, np.concatenate([near, near + 2**26, near + 2**32, near << 24 | 2**23])
    )
    # A shared run at any shift would repeat a pair of neighbours.
    bits = rows.view(np.uint32).astype(np.uint64)
    pairs = np.sort((bits[:, 1:] << np.uint64(32) | bits[:, :-1]).ravel())
    assert (pairs[1:] == pairs[:-1]).sum() == 0


@RANDOM
@pytest.mark.parametrize("shape", [(512, 512), (256, 4096), (8192, 128)])
def test_singular_values_are_a_random_matrix_s(kind, shape):
    ours = np.linalg.svd(matrix(10, kind, *shape), compute_uv=False)
    true = np.linalg.svd(np.random.default_rng(0).standard_normal(shape), compute_uv=False)
    assert np.abs(ours - true).max() < 0.02 * true[0]
