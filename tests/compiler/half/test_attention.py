"""Attention with both products in scaled int16."""

import numpy as np
import pytest

import tensorkiln as tk
from models import f32, load, normal, parse
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.selection.operands import Operands

FAMILY = "scaled_attention"


def attention(queries, keys, depth, features):
    """Two heads share their keys and values, and a mask is added to the scores."""
    inputs = f"float[2,{queries},{depth}] q, float[1,{keys},{depth}] k, float[1,{keys},{features}] v"
    return parse(
        f"""({inputs}, float[{keys}] mask) => (float[2,?,?] y) {{
            t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) scaled = Mul(s, factor) masked = Add(scaled, mask)
            p = Softmax(masked) y = MatMul(p, v)
        }}""",
        factor=f32(depth**-0.5),
    )


def feed(queries, keys, depth, features):
    shapes = {"q": (2, queries, depth), "k": (1, keys, depth), "v": (1, keys, features)}
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return arrays | {"mask": np.where(np.arange(keys) % 5 == 3, -np.inf, 0).astype(np.float32)}


def in_half(model, target="host", seed=0):
    options = Options(precision="half", target=target)
    optimized = optimize(model, options, Progress())
    (group,) = optimized.groups
    offered = backend_for(find_target(target)).candidates(Operands(group), options.techniques)
    labels = [each.label for each in sorted(offered, key=lambda each: each.cycles) if each.label.startswith(FAMILY)]
    chosen = Options(precision="half", target=target, choices={group.key: labels[7 * seed % len(labels)]})
    return tk.Model(compile_optimized(optimized, "net", chosen, Progress()).bundle)


def assert_close(compiled, model, arrays):
    result, exact = compiled.run(arrays)["y"], load(model)(arrays)["y"]
    assert result.shape == exact.shape
    assert np.linalg.norm(result - exact) <= 4e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize(("seed", "sizes"), [(0, (48, 64, 32, 32)), (1, (37, 601, 21, 19)), (2, (5, 3, 520, 70))])
def test_fixed_sizes(seed, sizes):
    model = attention(*sizes)
    assert_close(in_half(model, seed=seed), model, feed(*sizes))


@pytest.mark.parametrize("target", ["host", pytest.param("x86_64-linux:sse2", marks=pytest.mark.slow)])
def test_symbolic_sizes(target):
    model = attention("queries", "keys", 32, 24)
    compiled = in_half(model, target)
    for queries, keys in ((1, 40), (2, 1), (50, 33), (17, 513), (3, 1100), (0, 4), (4, 0)):
        assert_close(compiled, model, feed(queries, keys, 32, 24))


def test_a_nan_reaches_what_it_would_in_float32():
    sizes = (20, 40, 32, 32)
    model, arrays = attention(*sizes), feed(*sizes)
    arrays["q"][1, 3, 5] = arrays["v"][0, 7, 9] = np.nan
    arrays["q"][0, 4], arrays["q"][0, 6, 2], arrays["v"][..., 11], arrays["v"][..., 12] = 0, np.inf, 1e30, 0
    with np.errstate(invalid="ignore"):
        result, exact = in_half(model).run(arrays)["y"], load(model)(arrays)["y"]
    np.testing.assert_allclose(result, exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("queries", "family"), [(1, "chunked_attention"), (512, FAMILY)])
def test_it_is_chosen_where_it_pays(queries, family):
    options = Options(precision="half", target="x86_64-linux:avx512vnni")
    optimized = optimize(attention(queries, 512, 64, 64), options, Progress())
    offered = backend_for(find_target(options.target)).candidates(Operands(optimized.groups[0]), options.techniques)
    assert min(offered, key=lambda each: each.cycles).family.name == family
