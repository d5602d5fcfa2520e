"""`precision="half"` on CPUs: products and convolutions of scaled int16, against float64."""

import numpy as np
import pytest

import tensorkiln as tk
from compiler.targets.runners import run_elsewhere
from models import load, normal, parse
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import PLATFORMS, host
from tensorkiln.graph.interpreter import interpret
from tensorkiln.ops.primitives.reduce import Normalize
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledLayer
from tensorkiln.selection.operands import Operands

NATIVE = [target.name for target in PLATFORMS[host().platform] if target.tier in host().features]
HALF = Options(precision="half")
FLOAT16_ERROR = 3e-4
"""The root mean square of what rounding both operands to float16 does to a product, over that of the product."""


def product(weights, rows="n"):
    depth, outputs = weights.shape
    return parse(f"(float[{rows},{depth}] x) => (float[{rows},{outputs}] y) {{ y = MatMul(x, w) }}", w=weights)


def layers():
    """Depths of one block and of several, odd and even, with padded, strided and dilated windows, and a fused norm."""
    model = parse(
        """(float[n,1101] rows, float[1,34,h,9] image) => (float[?,?] y, float[?,?,?,?] z) {
            a = MatMul(rows, w1) b = LayerNormalization(a, gain, bias) c = MatMul(b, w2) d = MatMul(b, w3)
            e = Relu(c) y = Concat<axis=1>(e, d)
            f = Conv<pads=[1,1,1,1]>(image, f1, bias) g = Conv<pads=[2,0,1,1], strides=[2,1], dilations=[1,2]>(f, f2)
            z = Conv(g, f3)
        }""",
        **{
            name: normal(*shape, seed=seed) / np.float32(np.prod(shape) / shape[-(len(shape) == 2)]) ** 0.5
            for seed, (name, shape) in enumerate(
                {
                    "w1": (1101, 96),
                    "w2": (96, 37),
                    "w3": (96, 64),
                    "f1": (96, 34, 3, 3),
                    "f2": (17, 96, 3, 2),
                    "f3": (20, 17, 1, 1),
                }.items()
            )
        },
        gain=normal(96, seed=10),
        bias=normal(96, seed=11),
    )
    return model, [{"rows": normal(n, 1101), "image": normal(1, 34, h, 9)} for n, h in ((13, 7), (1, 1), (0, 2))]


def assert_as_accurate_as_float16(results, expected, layers_deep):
    for name, wanted in expected.items():
        assert results[name].shape == wanted.shape
        assert np.linalg.norm(results[name] - wanted) <= FLOAT16_ERROR * layers_deep**0.5 * np.linalg.norm(wanted), name


def test_layers_share_a_rounding_which_takes_in_the_norm_before_it(always_half):
    model, feeds = layers()
    optimized = optimize(model, HALF, Progress())
    kinds = [{type(member.op) for member in group.members} for group in optimized.groups]
    assert sum(isinstance(value.op, ScaledLayer) for value in optimized.graph.order()) == 6
    assert sum(RoundRows in each for each in kinds) == 5
    assert all(RoundRows in each for each in kinds if Normalize in each)
    assert_as_accurate_as_float16(interpret(optimized.graph, feeds[0]), load(model)(feeds[0]), 3)


@pytest.mark.parametrize("target", [*NATIVE, pytest.param("x86_64-linux", marks=pytest.mark.slow)])
def test_every_tier_is_as_accurate_as_float16(always_half, target):
    model, feeds = layers()
    with tk.compile(model, precision="half", target=target) as compiled:
        for feed in feeds:
            assert_as_accurate_as_float16(compiled.run(feed), load(model)(feed), 3)


def test_webassembly_is_too(always_half, tmp_path):
    model, (feed, *_) = layers()
    bundle, expected = (
        compile_model(model, Options(precision="half", target="wasm32", name="net")).bundle,
        load(model)(feed),
    )
    _, results = run_elsewhere(bundle, feed, list(expected.values()), tmp_path, None)
    assert_as_accurate_as_float16(results, expected, 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_candidate_gives_the_same(always_half, seed):
    model, feeds = layers()
    shapes = {name: array.shape for name, array in feeds[0].items()} if seed % 2 else None
    optimized, random = (
        optimize(model, Options(precision="half", shapes=shapes), Progress()),
        np.random.default_rng(seed),
    )
    choices = {}
    for group in optimized.groups:
        options = backend_for(host()).candidates(Operands(group), HALF.techniques)
        choices[group.key] = options[random.integers(len(options))].label
    bundle = compile_optimized(optimized, "net", Options(precision="half", choices=choices), Progress()).bundle
    assert_as_accurate_as_float16(tk.Model(bundle).run(feeds[0]), load(model)(feeds[0]), 3)


@pytest.mark.parametrize("depth", [16, 512, 1030])
def test_no_sum_overflows_when_a_row_is_parallel_to_a_column(always_half, depth):
    """That is where the bound of Cauchy and Schwarz is reached. Some have a few large elements, or ties to round."""
    random = np.random.default_rng(depth)
    dense = [np.ones(depth), random.choice([-1, 1], depth), *random.standard_normal((20, depth))]
    sparse = [(np.arange(depth) % step == 0) * sign for step in (2, 3, depth // 2, depth) for sign in (1, -1)]
    # As long as the norm allows, with all elements but one rounded away from zero.
    halves = np.full(depth, np.floor(46_000 / min(depth, 512) ** 0.5) - 0.49)
    halves[0] = (46_000**2 - (min(depth, 512) - 1) * halves[1] ** 2) ** 0.5
    rows = np.array([*dense, *sparse, halves], np.float32)
    rows = np.concatenate([rows, -rows])
    exact = rows.astype(float) @ rows.T
    result = tk.compile(product(rows.T.copy()), precision="half")(rows)
    norms = np.linalg.norm(rows, axis=1)
    assert (np.abs(result - exact) <= 1e-3 * np.outer(norms, norms)).all()


def test_rows_of_any_size_and_special_values(always_half):
    depth, weights = 600, normal(600, 40, seed=1) / 25
    weights[np.abs(weights) < 1e-3], weights[:, 3] = 1e-3, 0
    weights *= np.float32(10.0) ** np.linspace(-12, 0, 40, dtype=np.float32)
    compiled = tk.compile(product(weights), precision="half")

    sizes = np.float32([0, 1e-20, 1e-10, 1, 1e20, 1e30, 5e37])
    x = normal(len(sizes), depth) * sizes[:, None]
    bound = np.outer(np.linalg.norm(x.astype(float), axis=1), np.linalg.norm(weights.astype(float), axis=0))
    assert (np.abs(compiled(x) - x.astype(float) @ weights) <= 1e-4 * bound).all()

    tiny = normal(1, depth) * np.float32(1e-36)
    np.testing.assert_allclose(compiled(tiny)[0, -1], (tiny.astype(float) @ weights)[0, -1], atol=2e-39)

    x = normal(7, depth)
    x[0, 5], x[1, 599], x[2, 7], x[3, [1, 500]], x[4, [1, 2]], x[5, [1, 2]] = (
        np.inf,
        -np.inf,
        np.nan,
        np.inf,
        np.inf,
        (np.inf, np.nan),
    )
    with np.errstate(invalid="ignore"):
        result, exact = compiled(x), (x[:, :, None] * weights).sum(1)
    np.testing.assert_array_equal(result[:4], exact[:4])
    assert np.isnan(result[4:6]).all(), "two infinities in a block may cancel"
    assert np.isfinite(result[6]).all()


def test_a_nan_reaches_only_the_windows_that_hold_it(always_half):
    text = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    model, x = parse(text, w=normal(16, 16, 3, 3)), normal(1, 16, 8, 8)
    x[0, 3, 4, 4], x[0, 2, 0, 0] = np.nan, 1e30
    result, exact = tk.compile(model, precision="half")(x), load(model)({"x": x})["y"]
    np.testing.assert_array_equal(np.isnan(result), np.isnan(exact))
    np.testing.assert_allclose(result[..., 2:, :], exact[..., 2:, :], atol=0.02)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (normal(8, 512), "under 16 elements"),
        (normal(512, 2), "as fast in float32"),
        (np.where(np.eye(512), np.inf, normal(512, 512)).astype(np.float32), "not finite"),
    ],
)
def test_a_layer_that_would_gain_nothing_stays_in_float(weights, reason):
    optimized = optimize(product(weights, rows=64), Options(precision="half", target="x86_64-linux:avx2"), Progress())
    assert not any(isinstance(value.op, ScaledLayer) for value in optimized.graph.order())
    assert any(reason in miss.reason for miss in optimized.near_misses)


def test_weights_take_two_bytes_in_the_file_and_in_memory():
    weights = normal(512, 512)
    plan = compile_model(product(weights, rows=64), Options(precision="half", target="x86_64-linux:avx2")).planned.plan
    assert plan.weights.size + plan.derived_bytes < 0.51 * weights.nbytes


@pytest.mark.parametrize("height", ["9", "h"])
def test_a_pointwise_layer_is_computed_band_by_band_with_the_window_after_it(always_half, height):
    text = f"""(float[1,48,{height},11] x) => (float[1,80,?,11] y) {{
        wide = Conv(x, w) r = Relu(wide) y = Conv<group=80, pads=[1,1,1,1]>(r, f)
    }}"""
    model, feed = parse(text, w=normal(80, 48, 1, 1), f=normal(80, 1, 3, 3)), {"x": normal(1, 48, 9, 11)}
    compilation = compile_model(model, HALF)
    (band,) = (each for each in compilation.planned.step_groups if each.kernel.label.startswith("band"))
    assert any(isinstance(member.op, ScaledLayer) for member in band.group.members)
    assert_as_accurate_as_float16(tk.Model(compilation.bundle).run(feed), load(model)(feed), 1)


def test_each_tier_of_a_bundle_has_its_own_instruction(tmp_path):
    options = Options(precision="half", target="x86_64-linux", emit="source", name="net")
    compile_model(product(normal(256, 256), rows=64), options).bundle.save(tmp_path)
    code = "".join(file.read_text() for file in tmp_path.rglob("*.c"))
    assert all(spelling in code for spelling in ('"pmaddwd', '"vpmaddwd', "vex%} vpdpwssd", '"vpdpwssd'))


def test_a_tied_table_is_read_from_the_layers_words():
    text = "(int64[1,9] ids) => (float[1,9,1000] y) { x = Gather(w, ids) t = Transpose(w) y = MatMul(x, t) }"
    weights, feed = normal(1000, 601), {"ids": np.arange(9)[None] * 111}
    model = parse(text, w=weights)
    compilation = compile_model(model, HALF)
    assert compilation.planned.plan.weights.size < 0.53 * weights.nbytes
    assert_as_accurate_as_float16(tk.Model(compilation.bundle).run(feed), load(model)(feed), 1)
