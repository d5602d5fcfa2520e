"""The short forms of rescaling against their definitions in Python's exact integers, at and around every tie."""

import numpy as np
import pytest

from property_tests import seeds
from tensorkiln.core.dtypes import I32
from tensorkiln.graph.graph import Graph
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, nearest_product, rescale


def near_ties(real, largest, random):
    ties = np.round((random.integers(-300, 300, 200) + 0.5) / real).clip(-largest, largest)
    return np.append(ties[:, None] + [-1, 0, 1], [-largest, -1, 0, 1, largest]).clip(-largest, largest).astype(np.int64)


def doubly_rounded(x, significand, left, right):
    high = ((x << left) * significand + (1 << 30)) >> 31
    size = (abs(high) + (1 << right >> 1)) >> right
    return -size if high < 0 else size


def some_scales(random):
    return [*2.0 ** random.uniform(-33, 3, 20), *2.0 ** random.integers(-31, 3, 5), 1 / 6, 0.1, 1 - 2.0**-33]


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("bits", [20, 29, 31])
def test_rescaling(seed, bits):
    random = np.random.default_rng(seed)
    for real in some_scales(random):
        by = Multiplier.of(real)
        largest = (1 << bits - int(by.left)) - 9
        x = near_ties(real, largest, random)
        expected = [doubly_rounded(each, int(by.significand), int(by.left), int(by.right)) + 7 for each in x.tolist()]
        assert rescale(Graph().constant(x, I32), by, largest, 7).data.tolist() == expected


@pytest.mark.parametrize("seed", seeds(2))
def test_the_nearest_product_is_that_of_float64(seed):
    random = np.random.default_rng(seed)
    for real in some_scales(random)[:-2]:
        x = near_ties(real, (1 << 31) - 1, random)
        expected = np.trunc(x * real + np.copysign(0.5, x))
        assert nearest_product(Graph().constant(x, I32), np.array(real), 1 << 31).data.tolist() == expected.tolist()
