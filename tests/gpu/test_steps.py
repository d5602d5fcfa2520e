"""Scans, scatters and sorts on a GPU."""

import math
from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from frontend.onnx import ml_nodes
from gpu.environment import TARGETS, needs_oclgrind, needs_opencl, python, succeed, under_oclgrind
from models import assert_same, i64, normal, onnxruntime_outputs, parse
from tensorkiln import lang
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.symbolic import highest
from tensorkiln.core.target import find_target
from tensorkiln.kernel.statements import For, LoopKind, statements_in
from tensorkiln.ops.primitives.stepwise import Stepwise

STEPS = parse(
    """(int64[2,n] x, float[2,n] scores, int32[m,3] table, int64[n,1] rows, int32[n,3] updates, int64[4,3] few)
    => (int64[] totals, float[] best, int64[] where, int32[] sums, int32[] last, int32[] short, int64[] brief) {
        totals = CumSum(x, axis)
        brief = CumSum(few, axis)
        best, where = TopK(scores, k)
        sums = ScatterND<reduction="add">(table, rows, updates)
        last = ScatterND(table, rows, updates)
        short = ScatterElements(table, few, distinct)
    }""",
    axis=i64(1),
    k=i64([3]),
    distinct=np.arange(12, dtype=np.int32).reshape(4, 3),
)


def feed_of(n, m):
    """With many equal scores, and many updates for one place."""
    rng = np.random.default_rng(n)
    return {
        "x": rng.integers(-(2**40), 2**40, (2, n)),
        "scores": rng.integers(-50, 50, (2, n)).astype(np.float32),
        "table": rng.integers(-99, 99, (m, 3), np.int32),
        "rows": rng.integers(-m, m, (n, 1)),
        "updates": rng.integers(-99, 99, (n, 3), np.int32),
        "few": rng.integers(min(m, 2), size=(4, 3)),
    }


@cache
def compiled(target):
    n = tk.Dim("n", max=4096)
    return tk.compile(STEPS, target=target, shapes={"x": (2, n), "scores": (2, n), "rows": (n, 1), "updates": (n, 3)})


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_ties_and_repeated_places_keep_their_order_at_each_number_of_levels(target):
    too_slow_to_emulate = [(256, 3), (1060, 5)] if target == "opencl" else []
    for sizes in [(3, 1), (33, 50), (258, 400), *too_slow_to_emulate]:
        assert_same(compiled(target).run(feed := feed_of(*sizes)), onnxruntime_outputs(STEPS, feed), rtol=0, atol=0)


@needs_oclgrind
def test_oclgrind_finds_no_race_or_bounds_fault_in_them(tmp_path):
    compiled("opencl").save(tmp_path / "net")
    np.savez(tmp_path / "feed", **(feed := feed_of(35, 4)))
    script = "import numpy as np, tensorkiln as tk; np.savez('out', **tk.load('net').run(dict(np.load('feed.npz'))))"
    assert succeed(python(script), tmp_path, **under_oclgrind(tmp_path)).stderr == ""
    assert_same(dict(np.load(tmp_path / "out.npz")), onnxruntime_outputs(STEPS, feed))


@needs_opencl
def test_a_row_that_has_three_levels_is_sorted_stably():
    source = parse("(int64[4200] x) => (int64[] y, int64[] order) { y, order = TopK<largest=0>(x, k) }", k=i64([4200]))
    x = np.random.default_rng(0).integers(-99, 99, 4200) << 40
    np.testing.assert_equal(tk.compile(source, target="opencl")(x), (np.sort(x), np.argsort(x, kind="stable")))


@lang.operator
def weighted_look_up(table, rows, weights):
    return lang.stage(lambda n, c: lang.sum(lambda k: table[rows[n], c] * weights[n, k]))


@pytest.mark.parametrize("target", TARGETS)
def test_a_gradient_that_is_scattered(target):
    arrays = table, rows, weights, slopes = normal(4, 5), i64([2, 0, 2, 2, 3, 0]), normal(6, 3), normal(6, 5)
    np.add.at(expected := np.zeros_like(table), rows, slopes * weights.sum(1, keepdims=True))
    compilation = compile_model(weighted_look_up.gradient("table").bind(*arrays), Options(target=target))
    assert compilation.planned.step_groups[-1].kernel.label.startswith("steps")
    np.testing.assert_allclose(tk.Model(compilation.bundle)(*arrays), expected, 1e-5, 1e-6)


def longest_chain(block):
    """The most iterations that one thread makes."""
    loops = [each for each in statements_in(block) if isinstance(each, For) and each.kind != LoopKind.THREAD]
    return math.prod(highest(loop.extent) for loop in loops)


@pytest.mark.parametrize(
    "text",
    [
        "(float[50000] x) => (float[] y) { y = CumSum(x, axis) }",
        "(float[50000] x) => (float[] y, int64[] z) { y, z = TopK(x, few) }",
        "(float[50000] x) => (float[] y, int64[] z) { y, z = TopK(x, all) }",
        '(float[9,8] x, int64[5000,1] i, float[5000,8] u) => (float[] y) { y = ScatterND<reduction="add">(x, i, u) }',
    ],
    ids=["scan", "top", "sort", "scatter"],
)
def test_no_thread_walks_a_long_row(text):
    source = parse(text, axis=i64(0), few=i64([5]), all=i64([50000]))
    groups = optimize(source, Options(target="opencl"), Progress()).groups
    (group,) = (each for each in groups if each.anchor and isinstance(each.anchor.op, Stepwise))
    (scheduled,) = backend_for(find_target("opencl")).schedule(group, frozenset(), None, {})
    assert 1 < max(longest_chain(function.body) for function in scheduled.kernel.functions) <= 256


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_decision_trees(target):
    draws = ml_nodes.tree_classifier, ml_nodes.tree_regressor
    problems = (draw(np.random.default_rng(seed)) for seed in range(20) for draw in draws)
    model, feed = ml_nodes.side_by_side([problem for problem in problems if problem.x.dtype == np.float32][:3])
    with tk.compile(model, target=target) as compiled:
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("target", TARGETS)
def test_transforms_regions_and_patches(target):
    model = parse(
        """(float[b, 48, 1] x, float[1, 9, 6, 7] image, float[b, 4] regions, int64[b] numbers, float[b, 6, 12] patches)
        => (spectrum, back, pooled, folded, shares) {
            spectrum = DFT<onesided=1>(x)
            back = DFT<onesided=1, inverse=1>(spectrum)
            pooled = RoiAlign<sampling_ratio=2, output_height=2, output_width=3>(image, regions, numbers)
            folded = Col2Im<strides=[1, 2], dilations=[2, 1], pads=[1, 0, 0, 1]>(patches, size, block)
            shares = LogSoftmax(patches)
        }""",
        opset=20,
        size=i64([4, 8]),
        block=i64([2, 3]),
    )
    regions = np.float32([[0, 0, 6, 5], [-3, 1, 4, 9], [2, 2, 3, 3]])
    feed = {"x": normal(3, 48, 1), "image": normal(1, 9, 6, 7), "regions": regions, "numbers": i64([0] * 3)}
    feed["patches"] = normal(3, 6, 12)
    spectrum = np.fft.rfft(feed["x"], axis=1).astype(np.complex64).view(np.float32)
    expected = [spectrum, feed["x"], *onnxruntime_outputs(model, feed)[2:]]  # Its own transform errs by 1e-4.
    with tk.compile(model, target=target) as compiled:
        assert_same(compiled.run(feed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_transform_of_any_length(target):
    with tk.compile(parse("(float[2, n, 2] x) => (y) { y = DFT(x) }", 20), target=target) as compiled:
        for x in normal(2, 5, 2), normal(2, 300, 2):
            np.testing.assert_allclose(
                compiled(x).view(np.complex64), np.fft.fft(x.view(np.complex64), axis=1), atol=1e-4
            )
