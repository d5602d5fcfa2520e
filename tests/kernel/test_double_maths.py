"""The float64 functions, with and without fused multiply-add, against x87 long doubles and the C library."""

import math

import numpy as np
import pytest

from kernel.test_maths import name_of, on_each_target, run
from tensorkiln.kernel import double_maths

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = np.array([0, 5e-324, 1e-310, 2.3e-308, 0.5, 1, 1.5, 2, 3, 2**53 - 1, 2**53, 1e300, 1.7e308, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])
RANDOM = np.random.default_rng(0)
ANYWHERE = RANDOM.integers(1 << 64, size=20_000, dtype=np.uint64).view(float)
ANYWHERE[np.isnan(ANYWHERE)] = np.nan
DENSE = np.concatenate([RANDOM.uniform(-reach, reach, 20_000) for reach in (2, 7, 750)])
HARDEST_TO_REDUCE = 6381956970095103 * 2.0**797
ARGUMENTS = np.concatenate([ANYWHERE, DENSE, EDGES, np.arange(1000) * (math.pi / 2)])


def erf(x):
    return np.fromiter(map(math.erf, x.astype(float).tolist()), float, len(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ULP_BOUNDS = {
    double_maths.exp: (np.exp, 1.5),
    double_maths.log: (np.log, 1.5),
    double_maths.sin: (np.sin, 3),
    double_maths.cos: (np.cos, 3),
    double_maths.tanh: (np.tanh, 3),
    double_maths.sigmoid: (sigmoid, 3),
    double_maths.erf: (erf, 8),
}


def assert_within(got, exact, ulps):
    rounded = exact.astype(float)
    is_special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(got[is_special], rounded[is_special])
    assert (np.signbit(got) == np.signbit(rounded))[~np.isnan(rounded)].all()
    assert (np.abs(got - exact) / np.spacing(np.abs(rounded)) / ulps)[~is_special].max() <= 1


def pairs(first, second):
    edges = [grid.ravel() for grid in np.meshgrid(EDGES, EDGES)]
    return np.concatenate([edges[0], *first]), np.concatenate([edges[1], *second])


@on_each_target
@pytest.mark.parametrize("function", ULP_BOUNDS, ids=name_of)
def test_bound(function, target):
    exact, bound = ULP_BOUNDS[function]
    assert_within(run(function, target, ARGUMENTS), exact(ARGUMENTS.astype(np.longdouble)), bound)


@on_each_target
def test_the_number_nearest_to_a_quarter_turn(target):
    x = np.array([HARDEST_TO_REDUCE])
    np.testing.assert_allclose(run(double_maths.cos, target, x), np.cos(x), rtol=1e-12)


@on_each_target
def test_power(target):
    near_one = RANDOM.uniform(0.7, 1.5, len(DENSE))
    x, y = pairs([ANYWHERE, near_one, DENSE], [DENSE[: len(ANYWHERE)], DENSE / np.log(near_one), np.rint(DENSE[::-1])])
    bound = 1.5 + np.nan_to_num(np.abs(y * np.log(np.abs(x)))) / 12
    assert_within(run(double_maths.power, target, x, y), np.power(x.astype(np.longdouble), y), bound)


@on_each_target
def test_remainder_is_exact(target):
    x, y = pairs([ANYWHERE, DENSE], [ANYWHERE[::-1], DENSE[::-1]])
    assert_within(run(double_maths.remainder, target, x, y), np.fmod(x, y), 0.5)


@on_each_target
def test_gelu(target):
    x = np.append(DENSE, 1e300)
    gates = {
        double_maths.gelu: (1 + erf(x / math.sqrt(2))) / 2,
        double_maths.gelu_tanh: sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    }
    for function, gate in gates.items():
        assert (np.abs(run(function, target, x) - x * gate) <= 1e-15 * np.abs(x)).all()
        np.testing.assert_array_equal(run(function, target, np.array([-np.inf, np.inf, np.nan])), [0, np.inf, np.nan])
