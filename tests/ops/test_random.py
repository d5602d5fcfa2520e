"""The distributions of the random operators. The numbers are fixed, and each bound is five standard errors."""

import math

import numpy as np
import pytest

import tensorkiln as tk
from models import f32, load, parse

COUNT = 100_000
ERROR = 5 / math.sqrt(COUNT)


def draw(body, dtype="float"):
    """Compiled, so that the count is not known and nothing is folded."""
    model, feed = parse(f"({dtype}[n] x) => (y) {{ {body} }}", 22), {"x": np.zeros(COUNT, dtype.replace("float", "f"))}
    compiled = tk.compile(model)
    y = compiled.run(feed)["y"]
    np.testing.assert_array_equal(y, compiled.run(feed)["y"])
    np.testing.assert_allclose(y, load(model)(feed)["y"], atol=1e-5)
    return y


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_uniform(dtype):
    y = draw("y = RandomUniformLike<low = 2.0, high = 3.0, seed = 1.0>(x)", dtype) - 2
    assert np.abs(np.sort(y) - np.linspace(0, 1, COUNT)).max() < ERROR / 2
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < ERROR


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_normal(dtype):
    y = (draw("y = RandomNormalLike<mean = 1.0, scale = 2.0>(x)", dtype) - 1) / 2
    for point in (-2, -1, 0, 0.5, 2):
        assert abs((y < point).mean() - math.erfc(-point / math.sqrt(2)) / 2) < ERROR / 2


def test_only_nodes_with_one_seed_draw_the_same():
    body = "a = RandomUniform<shape = [9], seed = 1.0>() b = RandomUniform<shape = [9], seed = 1.0>()"
    body += " c = RandomUniform<shape = [9], seed = 2.0>() d = RandomNormal<shape = [9]>()"
    a, b, c, d, e = load(parse(f"() => (a, b, c, d, e) {{ {body} e = RandomNormal<shape = [9]>() }}"))({}).values()
    assert (a == b).all() and (a != c).all() and (d != e).all()


def test_bernoulli():
    chances = np.repeat(np.float16([[0], [0.25], [1]]), COUNT, 1)
    y = tk.compile(parse("(float16[3, n] x) => (y) { y = Bernoulli(x) }"))(chances)
    never, sometimes, always = y.mean(1, float)
    assert (y.dtype, never, always) == (np.float16, 0, 1)
    assert abs(sometimes - 0.25) < ERROR / 2


def test_multinomial():
    chances = f32([[0.1, 0.2, 0.7], [0.5, 0, 0.5]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 3
    y = tk.compile(parse(f"(float[2, 3] x) => (y) {{ y = Multinomial<sample_size = {COUNT}>(x) }}"))(logits)
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    assert 1 not in y[1]
    np.testing.assert_allclose([np.bincount(row) / COUNT for row in y], chances, atol=ERROR / 2)
