"""`precision="half"` on ARM: scaled float16, under qemu on cores with and without its arithmetic, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.half.test_layers import FLOAT16_ERROR, layers, product
from compiler.targets.runners import run_elsewhere
from models import load, normal, parse
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import DOTPROD
from tensorkiln.graph.interpreter import interpret
from tensorkiln.ops.primitives.float16 import Float16Layer
from tensorkiln.selection.operands import Operands

HALF = Options(precision="half", target="aarch64-linux", name="net")
CORES = {"cortex-a53": "neon", "cortex-a76": "dotprod", "max": "dotprod"}
SUMS_ERROR = 2.5 * FLOAT16_ERROR


def relative_error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def on_each_core(bundle, feed, expected, folder):
    for cpu, wanted in CORES.items():
        tier, results = run_elsewhere(bundle, feed, expected, folder, cpu)
        assert tier == wanted
        yield tier, results


def test_the_interpreter_rounds_the_operands(always_half):
    model, (feed, *_) = layers()
    graph = optimize(model, HALF, Progress()).graph
    assert sum(isinstance(value.op, Float16Layer) for value in graph.order()) == 6
    results = interpret(graph, feed)
    for name, exact in load(model)(feed).items():
        assert relative_error(results[name], exact) < FLOAT16_ERROR * 3**0.5


@pytest.mark.slow
def test_layers_on_every_core(always_half, tmp_path):
    model, feeds = layers()
    bundle = compile_model(model, HALF).bundle
    for feed in feeds[:2]:
        expected = load(model)(feed)
        for tier, results in on_each_core(bundle, feed, list(expected.values()), tmp_path):
            bound = (1.2 * FLOAT16_ERROR if tier == "neon" else SUMS_ERROR) * 3**0.5
            for name, exact in expected.items():
                assert relative_error(results[name], exact) < bound, (tier, name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_any_candidate_gives_the_same(always_half, tmp_path, seed):
    model, (feed, *_) = layers()
    shapes = {name: array.shape for name, array in feed.items()} if seed % 2 else None
    options, random = replace(HALF, target=DOTPROD.name, shapes=shapes), np.random.default_rng(seed)
    optimized, expected = optimize(model, options, Progress()), load(model)(feed)
    choices = {
        group.key: str(
            random.choice([x.label for x in backend_for(DOTPROD).candidates(Operands(group), HALF.techniques)])
        )
        for group in optimized.groups
    }
    bundle = compile_optimized(optimized, "net", replace(options, choices=choices), Progress()).bundle
    _, results = run_elsewhere(bundle, feed, list(expected.values()), tmp_path, "cortex-a76")
    assert all(relative_error(results[name], exact) < SUMS_ERROR * 3**0.5 for name, exact in expected.items())


def test_rows_of_any_size_and_special_values(always_half, tmp_path):
    depth, weights = 600, normal(600, 41, seed=1) / 25
    # The largest sums that there can be, a column of zeros, and a weight that is too small for float16.
    weights[:, 0], weights[:, 3], weights[5, 7] = np.nextafter(np.float32(1), 0), 0, -1e-20
    weights *= np.float32(2.0) ** np.linspace(-40, 0, 41, dtype=np.float32)
    sizes = np.float32([0, 1e-36, 1e-20, 1e-10, 1, 1e20, 1e30, 5e37])
    level = np.outer([0.9999, np.finfo(np.float32).min], np.ones(depth))
    finite = np.float32([*normal(len(sizes), depth) * sizes[:, None], *level])
    special = normal(5, depth)
    special[0, 5], special[1, 599], special[2, 7], special[3, [1, 500]] = np.inf, -np.inf, np.nan, np.inf
    special[4, [1, 2]] = np.inf, np.nan
    x, count = np.concatenate([finite, special]), len(finite)
    with np.errstate(invalid="ignore"):
        exact = (x[:, :, None].astype(float) * weights).sum(1)
    bound = np.outer(np.linalg.norm(finite.astype(float), axis=1), np.linalg.norm(weights.astype(float), axis=0))
    fits = np.abs(finite.astype(float)) @ np.abs(weights) < 1e38

    bundle = compile_model(product(weights, len(x)), HALF).bundle
    for _, results in on_each_core(bundle, {"x": x}, [exact], tmp_path):
        assert (np.abs(results["y"][:count] - exact[:count]) <= 3e-4 * bound + 1e-42)[fits].all()
        np.testing.assert_array_equal(results["y"][count:], exact[count:])


@pytest.mark.slow
def test_a_nan_reaches_only_the_windows_that_hold_it(always_half, tmp_path):
    text = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    model, x = parse(text, w=normal(16, 16, 3, 3)), normal(1, 16, 8, 8)
    x[0, 3, 4, 4], x[0, 2, 0, 0] = np.nan, 1e30
    exact = load(model)({"x": x})["y"]
    for _, results in on_each_core(compile_model(model, HALF).bundle, {"x": x}, [exact], tmp_path):
        np.testing.assert_array_equal(np.isnan(results["y"]), np.isnan(exact))
        np.testing.assert_allclose(results["y"][..., 2:, :], exact[..., 2:, :], atol=0.04)


def test_weights_take_two_bytes():
    weights, options = normal(512, 512), Options(precision="half", target="aarch64-linux:dotprod")
    plan = compile_model(product(weights, rows=64), options).planned.plan
    assert plan.weights.size + plan.derived_bytes < 0.51 * weights.nbytes
