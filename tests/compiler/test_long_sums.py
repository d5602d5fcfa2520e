"""The error of a sum does not grow with its length. The terms are all alike, which is where a plain loop loses most."""

import numpy as np
import pytest

import tensorkiln as tk
from gpu.environment import needs_opencl
from models import i64, parse

LONG = 400_003
OPENCL = pytest.param("opencl", marks=[needs_opencl, pytest.mark.slow])


def alike(*shape):
    return np.random.default_rng(shape).uniform(0.7, 0.9, shape).astype(np.float32)


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def assert_close(results, expected):
    for name, wanted in expected.items():
        error = np.abs(results[name] - wanted).max() / np.abs(wanted).max()
        assert error < (1e-5 if name.endswith("norm") else 1e-6), name


@pytest.mark.parametrize("target", ["host", OPENCL])
@pytest.mark.parametrize("length", [LONG, "n"])
def test_reductions_along_any_axes(length, target):
    model = parse(
        f"""(float[1,{length}] row, float[{length},3] columns, float[8,{length},2,2] apart)
        => (float[] total, float[] totals, float[] two_axes, float[] norm, float[] columns_norm, float[] weights) {{
            total = ReduceSum(row)
            totals = ReduceSum(columns, first)
            two_axes = ReduceSum(apart, odd)
            norm = LayerNormalization(row, one)
            columns_norm = MeanVarianceNormalization<axes=[0]>(columns)
            weights = Softmax<axis=0>(columns)
        }}""",
        first=i64([0]),
        odd=i64([1, 3]),
        one=np.ones(1, np.float32),
    )
    with tk.compile(model, target=target) as compiled:
        for n in [LONG] if length == LONG else [5, 1025, 2048, LONG]:
            feed = {"row": alike(1, n), "columns": alike(n, 3), "apart": alike(8, n, 2, 2)}
            row, columns, apart = (x.astype(np.float64) for x in feed.values())
            expected = {
                "total": row.sum(),
                "totals": columns.sum(0),
                "two_axes": apart.sum((1, 3), keepdims=True),
                "norm": standardized(row, 1),
                "columns_norm": (columns - columns.mean(0)) / columns.std(0),
                "weights": softmax(columns, 0),
            }
            assert_close(compiled.run(feed), expected)


@pytest.mark.parametrize("length", [LONG, "n"])
def test_products_attention_and_pools(length):
    model = parse(
        f"""(float[3,4] queries, float[4,{length}] keys, float[{length},5] values, float[1,2,640,640] image)
        => (float[] product, float[] attended, float[] pooled) {{
            product = MatMul(keys, values)
            scores = MatMul(queries, keys)
            weights = Softmax(scores)
            attended = MatMul(weights, values)
            pooled = AveragePool<kernel_shape=[639,640]>(image)
        }}"""
    )
    feed = {"queries": alike(3, 4), "keys": alike(4, LONG), "values": alike(LONG, 5), "image": alike(1, 2, 640, 640)}
    queries, keys, values, image = (x.astype(np.float64) for x in feed.values())
    pooled = np.stack([image[:, :, top : top + 639].mean((2, 3)) for top in (0, 1)], -1)[..., None]
    with tk.compile(model) as compiled:
        expected = {"product": keys @ values, "attended": softmax(queries @ keys, 1) @ values, "pooled": pooled}
        assert_close(compiled.run(feed), expected)


def test_what_is_not_finite_passes_through_the_carry():
    x = np.ones((5000, 5), np.float32)
    x[7, :3], x[:, 3], x[3000, 2] = (np.inf, np.nan, -np.inf), 2e35, np.inf
    with tk.compile(parse("(float[n,5] x) => (float[] y) { y = ReduceSum(x, first) }", first=i64([0]))) as compiled:
        np.testing.assert_array_equal(compiled(x), [[np.inf, np.nan, np.nan, np.inf, 5000]])
