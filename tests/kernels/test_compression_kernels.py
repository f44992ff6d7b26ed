"""Codes with a range for each group: the C loops against NumPy, and both against arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gluon_seeded import kernels
from gluon_seeded.kernels import GROUP, reference

pytestmark = pytest.mark.parametrize("bits", [4, 8, 16])


def round_trip(x, bits, seed=1, module=kernels):
    groups, out = -(-len(x) // GROUP), np.empty_like(x)
    codes, ranges = np.empty((groups, GROUP * bits // 8), np.uint8), np.empty((groups, 2), "f")
    module.compress(x, bits, seed, codes, ranges)
    module.expand(codes, ranges, bits, out)
    return out


@pytest.mark.parametrize("size", [1, 255, 256, 700, 200_003])
def test_each_value_is_within_a_step_on_every_cpu(loops, bits, size):
    x = np.random.default_rng(size).standard_normal(size, np.float32) + 5
    found = round_trip(x, bits, 2**32 - 9)
    assert_array_equal(found, round_trip(x, bits, 2**32 - 9, reference))
    assert abs(found - x).max() <= np.ptp(x) / (2**bits - 1) + 2e-6


def test_the_mean_of_many_roundings_is_the_value(bits):
    x = np.random.default_rng(0).random(GROUP, np.float32)
    errors = (round_trip(np.tile(x, 2500), bits).reshape(-1, GROUP) - x) * (2**bits - 1)
    assert errors.std() > 0.3 and abs(errors.mean(0)).max() < 0.05


def test_extreme_groups(loops, bits):
    x = np.tile(np.linspace(0, 1, GROUP, dtype="f"), (6, 1))
    x[0, 7], x[1, 200], x[2, 3], x[3], x[4, :2] = np.nan, np.inf, -np.inf, 0.3, (-3e38, 3e38)
    found = round_trip(x.ravel(), bits).reshape(x.shape)
    assert np.isnan(found[:3]).all() and np.isfinite(found[3:]).all()
    assert_array_equal(found[3], x[3])
    assert found[5, 0] == 0  # as a ReLU's zeros are
