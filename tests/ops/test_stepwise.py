"""Scans, scatters, sorts and what is built on them: compiled, interpreted and by an oracle, all must agree."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, f32, i64, normal, one_node, onnxruntime_outputs, parse
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret


def interpreted(model):
    graph = import_model(model)
    return lambda feed: interpret(graph, feed)


def check(model, *feeds, oracle=onnxruntime_outputs, compiled=True):
    for run in [interpreted(model), *([tk.compile(model, threads=2).run] if compiled else [])]:
        for feed in feeds:
            assert_same(run(feed), oracle(model, feed))


def integers(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape)


def test_running_sums():
    model = parse(
        """(float[m, n, 11] x) => (a, b, c) {
            a = CumSum(x, zero)
            b = CumSum<exclusive=1, reverse=1>(x, one)
            squares = Mul(x, x)
            sums = CumSum<reverse=1>(squares, last)
            c = Sqrt(sums)
        }""",
        zero=0,
        one=1,
        last=-1,
    )
    check(model, *({"x": normal(m, n, 11)} for m, n in [(1, 1), (3, 17), (40, 2), (2, 0)]))


def test_a_scatter_into_weights_starts_afresh_in_every_run():
    model = parse(
        """(float[3] x) => (y) {
            sums = ScatterElements<reduction="add">(w, at, x)
            y = Neg(sums)
        }""",
        w=normal(9),
        at=i64([1, 7, 1]),
    )
    check(model, {"x": normal(3)}, {"x": normal(3)})


def test_a_scatter_does_not_overwrite_the_updates_that_it_has_still_to_read():
    model = parse(
        """(float[9] x, int64[9] at) => (y) {
            shares = Softmax(x)
            moved = ScatterElements(shares, at, shares)
            y = Softmax(moved)
        }"""
    )
    check(model, {"x": normal(9), "at": i64(range(9))[::-1].copy()})


def stable_top(k, largest):
    def oracle(_, feed):
        x = feed["x0"]
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if largest else ranks, kind="stable")[..., :k]
        return np.take_along_axis(x, order, -1), order

    return oracle


@pytest.mark.parametrize(("k", "largest"), [(1, 1), (5, 0), (33, 1)])
def test_top_k_is_stable_at_every_length(k, largest):
    model, _ = one_node("TopK", [normal(3, 40)], [i64([k])], outputs=2, symbolic=(0, 1), largest=largest)
    values = f32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *range(-9, 9)])
    feeds = [{"x0": values[integers(0, len(values), 3, n)]} for n in (k, k + 1, 63, 64, 65, 1000)]
    rising = np.arange(200, dtype=np.float32)
    check(model, *feeds, {"x0": np.stack([rising, -rising])}, oracle=stable_top(k, largest))


@pytest.mark.parametrize("k", [3, 40])
def test_top_k_of_long_rows_with_few_or_many_ties(k):
    model, _ = one_node("TopK", [normal(2, 40)], [i64([k])], outputs=2, symbolic=(1,))
    run = tk.compile(model).run
    for n, values in itertools.product((40, 159, 160, 441, 5003), ([-np.inf], [-np.inf, 0, 1], range(3000))):
        x = f32(values)[integers(0, len(values), 2, n)]
        x[1].sort()
        assert_same(run({"x0": x}), stable_top(k, True)(model, {"x0": x}))


def test_top_k_of_many_short_rows():
    model = parse(
        """(float[n, 21, 19] x) => (a, b, c, d) {
            a, b = TopK<axis=1>(x, k)
            c, d = TopK<axis=2, largest=0>(x, k)
        }""",
        k=i64([3]),
    )
    check(model, {"x": f32(integers(-3, 3, 2, 21, 19))})


@pytest.mark.parametrize(("dtype", "k"), [(np.uint64, 40), (np.int8, 3), (np.int64, 40), (np.float64, 3)])
def test_top_k_orders_the_extremes_of_a_type(dtype, k):
    info = np.finfo(dtype) if dtype == np.float64 else np.iinfo(dtype)
    x = np.array([info.min, info.max, 0, 1, info.max - 1, info.min + 1] * 7, dtype)
    check(*one_node("TopK", [x], [i64([k])], outputs=2), oracle=stable_top(k, True))


def test_top_k_with_k_from_data():
    model = parse("(float[n, 3] x, int64[1] k) => (y, at) { y, at = TopK<axis=0>(x, k) }")
    check(model, *({"x": normal(n, 3), "k": i64([k])} for n, k in [(1, 1), (2, 2), (3, 0), (9, 4), (700, 699)]))
    with pytest.raises(tk.RunError):
        tk.compile(model).run({"x": normal(4, 3), "k": i64([5])})


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatters(reduction):
    model = parse(
        f"""(float[m, 5, 11] x, int64[k, 4, 9] at, float[k, 4, 9] u, int64[j, 2] rows, float[j, 11] v) => (y, z) {{
            y = ScatterElements<axis=1, reduction="{reduction}">(x, at, u)
            doubled = Add(y, y)
            z = ScatterND<reduction="{reduction}">(doubled, rows, v)
        }}""",
        opset=18,
    )
    feeds = [
        {
            "x": normal(m, 5, 11),
            "at": integers(-5, 5, k, 4, 9),
            "u": normal(k, 4, 9, seed=1),
            "rows": np.stack([integers(-m, m, j), integers(-5, 5, j, seed=1)], 1),
            "v": normal(j, 11, seed=2),
        }
        for m, k, j in [(1, 1, 1), (3, 2, 30), (2, 0, 0)]
    ]
    check(model, *feeds, compiled=reduction in ("none", "add", "min"))


@pytest.mark.parametrize(
    ("operator", "inputs", "wrong"),
    [
        ("ScatterElements", lambda at: [normal(4), i64([0, at]), normal(2)], [4, -5, 2**62, -(2**63)]),
        ("ScatterND", lambda at: [normal(4, 3), i64([[0, at]]), normal(1)], [3, -4, 2**63 - 1]),
        ("TensorScatter", lambda at: [normal(1, 4, 3), normal(1, 2, 3), i64([at])], [3, -1, 2**63 - 1]),
    ],
)
def test_an_index_out_of_range_fails_the_run(operator, inputs, wrong):
    model, feed = one_node(operator, inputs(0), opset=24)
    for run in interpreted(model), tk.compile(model).run:
        for at in wrong:
            with pytest.raises(tk.RunError, match="axis of size"):
                run(dict(zip(feed, inputs(at), strict=True)))


def test_nonzero_and_compress():
    model = parse(
        """(float[m, 3, n] x, bool[k] keep) => (at, kept) {
            at = NonZero(x)
            kept = Compress<axis=2>(x, keep)
        }"""
    )
    feeds = [
        {"x": np.maximum(normal(m, 3, n) - shift, 0), "keep": normal(k) > shift}
        for m, n, k, shift in [(1, 1, 1, -9), (2, 7, 5, 0), (2, 7, 7, 9), (9, 400, 400, 0), (0, 2, 2, 0)]
    ]
    check(model, *feeds)
    with pytest.raises(tk.RunError, match="past the end"):
        tk.compile(model).run({"x": normal(1, 3, 2), "keep": np.ones(3, bool)})


@pytest.mark.parametrize("attributes", [{"sorted": 0}, {"sorted": 1}, {"axis": 0, "sorted": 0}, {"axis": 0}])
def test_unique(attributes):
    model, _ = one_node("Unique", [integers(0, 2, 5, 3)], outputs=4, symbolic=(0,), **attributes)
    feeds = ({"x0": integers(-1, most, n, 3)} for n, most in [(1, 0), (2, 9), (50, 2), (70, 500)])
    check(model, *feeds, compiled=attributes == {"sorted": 0})


@pytest.mark.parametrize(("centered", "floor"), [(0, ", floor"), (1, "")])
def test_non_max_suppression(centered, floor):
    model = parse(
        f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] overlap, float[1] floor) => (y) {{
            y = NonMaxSuppression<center_point_box={centered}>(boxes, scores, most, overlap{floor})
        }}"""
    )
    trials = [(1, 1, 1, 5, 0.5, -9), (2, 3, 70, 100, 0.3, 0), (2, 3, 70, 4, 0, 1), (1, 2, 9, 0, 0.5, 0)]
    in_blocks = [(1, 2, 1100, most, overlap, -1) for most, overlap in [(3, 0.5), (256, 1), (300, 0.7), (999, 0.1)]]
    feeds = [
        {
            "boxes": abs(normal(b, n, 4)),
            "scores": np.round(normal(b, c, n, seed=1) * 4) / 4,
            "most": i64([most]),
            "overlap": f32([overlap]),
            "floor": f32([lowest]),
        }
        for b, c, n, most, overlap, lowest in [*trials, (1, 2, 9, 2**62, 1, 9), (1, 1, 300, 2**62, 0.6, -9), *in_blocks]
    ]
    check(model, *feeds)


@pytest.mark.parametrize(("mode", "samples", "shift"), [("avg", 0, ""), ("avg", 2, "output_"), ("max", 0, "output_")])
def test_roi_align(mode, samples, shift):
    model = parse(
        f"""(float[2, 9, h, w] x, float[r, 4] regions, int64[r] images) => (y) {{
            y = RoiAlign<mode="{mode}", sampling_ratio={samples}, output_height=2, output_width=3, spatial_scale=0.5,
                         coordinate_transformation_mode="{shift}half_pixel">(x, regions, images)
        }}"""
    )
    starts = normal(20, 2) * 6 + 4
    regions = np.concatenate([starts, starts + abs(normal(20, 2, seed=1)) * 12], 1)
    regions[0, 2:] = regions[0, :2]
    feeds = [
        {"x": normal(2, 9, h, w), "regions": regions[:r], "images": integers(0, 2, r)}
        for h, w, r in [(7, 10, 20), (1, 1, 3), (4, 4, 0)]
    ]
    check(model, *feeds, compiled=not shift)


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3], "pads": [1, 2]},
        {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 2, 3], "dilations": [2, 1, 1], "storage_order": 1},
    ],
)
def test_the_indices_of_max_pool_name_the_first_maximum(attributes):
    rank = len(attributes["kernel_shape"])
    x = f32(integers(-2, 2, 2, 3, *(5, 6, 4)[:rank]))
    check(*one_node("MaxPool", [x], outputs=2, symbolic=(0, 2), **attributes), compiled=rank == 2)


def test_unpooling_and_folding():
    model = parse(
        """(float[n, 12, 4, 4] x) => (restored, image) {
            peaks, at = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
            restored = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(peaks, at)
            patches = Reshape(x, flat)
            image = Col2Im<strides=[1, 2], dilations=[2, 1], pads=[1, 0, 0, 2]>(patches, size, block)
        }""",
        opset=18,
        flat=i64([0, 12, 16]),
        size=i64([5, 8]),
        block=i64([2, 3]),
    )
    check(model, {"x": normal(1, 12, 4, 4)}, {"x": normal(3, 12, 4, 4)})


def test_determinants_need_their_pivots():
    x = normal(6, 4, 4)
    x[0], x[1, :, 0], x[2, 0, 0], x[3, 2] = np.eye(4)[[1, 2, 3, 0]], 0, 1e-20, x[3, 1]
    check(*one_node("Det", [x]), oracle=lambda _, feed: [np.linalg.det(feed["x0"])])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_scattered_mean_of_the_largest_integers_is_exact(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, updates = (rng.integers(limits.min, limits.max, size, dtype) for size in (4, 20))
    x[0], updates[:5], places = limits.min, limits.min, np.r_[[0] * 5, rng.integers(1, 4, 15)]
    terms = [[int(first), *updates[places == place].tolist()] for place, first in enumerate(x)]
    model, feed = one_node("ScatterElements", [x, places, updates], reduction="mean")
    check(model, feed, oracle=lambda *_: [np.array([sum(each) // len(each) for each in terms], dtype)])
