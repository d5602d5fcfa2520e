"""Ranges, scales and errors, against plain NumPy."""

import numpy as np
import pytest
from onnx import helper

from models import f32, normal
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.measure import Error
from tensorkiln.tools.quantize.ranges import Grid, Histogram
from tensorkiln.tools.quantize.weights import quantize_weights

METHODS = ("minmax", "percentile", "mse")
TINY = float(np.finfo(np.float32).tiny)


def grid_of(values, method):
    histogram = Histogram()
    for part in np.array_split(f32(values), 3):
        histogram.add(part)
    return histogram.grid(method)


def squared_error(values, grid):
    return np.mean((np.rint(values.clip(grid.low, grid.high) / grid.scale) * grid.scale - values) ** 2)


def heavy_tails():
    return f32(np.random.default_rng(0).laplace(0.5, 1, 400_000))


def test_minmax_and_percentile_end_where_numpy_says():
    values = np.append(heavy_tails(), f32(1e4))
    for method, share in (("minmax", 0), ("percentile", 1e-5)):
        grid = grid_of(values, method)
        expected = [np.quantile(values, share, method="higher"), np.quantile(values, 1 - share, method="lower")]
        assert [grid.low, grid.high] == pytest.approx(expected, abs=grid.scale)


@pytest.mark.parametrize("values", [heavy_tails(), heavy_tails().clip(0), -(heavy_tails() ** 2)])
def test_mse_is_as_good_as_a_direct_search(values):
    shares = np.linspace(0.5, 1, 8)
    best = min(squared_error(values, Grid.over(a * values.min(), b * values.max())) for a in shares for b in shares)
    assert squared_error(values, grid_of(values, "mse")) <= 1.01 * best


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[], [0], [5, 5], [-5], [1e-44, -1e-44], [-3.4e38, 3.4e38], [0] * 300_000 + [9]])
def test_any_tensor_gets_a_normal_scale_that_holds_it(method, values):
    grid = grid_of(values, method)
    assert grid.scale**2 >= TINY and np.isfinite(np.float32(grid.scale)) and 0 <= grid.zero <= 255
    assert all(grid.low - grid.scale <= value <= grid.high + grid.scale for value in set(values))


@pytest.mark.parametrize("input_size", [1e-30, 1, 1e12])
@pytest.mark.parametrize("depth", [3, 70_000])
def test_no_input_can_overflow_a_sum(input_size, depth):
    weights = np.ones((depth, 1), np.float32) * f32([0, 0, 1e-42, 1e-9, 1, 1, -1e9])
    bias = f32([0, 1e3, 1, -1e9, 0, 1e12, 1e-20])
    grid = Grid.over(-input_size, input_size)
    result = quantize_weights(Layer(helper.make_node("Gemm", [], []), weights, bias, "y"), grid, np.full(depth, 1e20))
    assert (np.concatenate([result.scales, result.bias_scales]) >= TINY).all()
    assert (255 * np.abs(result.weights.astype(int)).sum(axis=0) + np.abs(result.bias.astype(int)) < 2**31).all()
    assert result.bias[1] * result.bias_scales[1] == pytest.approx(1e3)


def test_the_bias_takes_back_the_mean_error_of_the_weights():
    weights, means = normal(6, 4, 3), 2 + normal(8, seed=1).astype(float)
    layer = Layer(helper.make_node("Conv", [], [], group=2), weights, None, "y")
    result = quantize_weights(layer, Grid.over(-8, 8), means)
    inputs = means.reshape(2, 4, 1).repeat(3, axis=0)
    drift = ((result.weights * result.scales[:, None, None] - weights) * inputs).sum(axis=(1, 2))
    assert np.abs(result.bias).max() > 10
    assert (np.abs(drift + result.bias * result.bias_scales) <= 0.51 * result.bias_scales).all()


@pytest.mark.parametrize(
    ("got", "expected", "share"),
    [
        (f32([3, 5]), f32([3, 4]), 0.2),
        (f32([3e30, 5e30, -np.inf]), f32([3e30, 4e30, -np.inf]), 0.2),
        (f32([3, np.nan]), f32([3, 4]), 0.8),
        (f32([3]), f32([3, 4]), 1),
        (f32([0]), f32([0]), 0),
        (f32([1]), f32([0]), 1),
        (np.array([1, 2, 3, 9]), np.array([1, 2, 3, 4]), 0.25),
    ],
)
def test_an_error_is_always_a_finite_share(got, expected, share):
    error = Error()
    error.add(got, expected)
    assert error.share == pytest.approx(share)
