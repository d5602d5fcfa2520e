import itertools
import random
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, f32, i64, normal, parse
from tensorkiln.core.ranges import range_of
from tensorkiln.core.symbolic import Substitution, maximum, minimum, symbol
from tensorkiln.frontend.source import import_model

RANGE = "(int64 a, int64 b, int64 step) => (int64[?] y) { y = Range(a, b, step) }"


def test_a_range_grows_and_shrinks_from_call_to_call(agrees):
    bounds = [(0, 3, 1), (0, 5000, 1), (10, -7, -3), (4, 4, 1), (5, 0, 2), (-2, 9, 4)]
    agrees(parse(RANGE), *({"a": i64(a), "b": i64(b), "step": i64(step)} for a, b, step in bounds))


def test_shapes_that_arrive_as_data(agrees):
    model = parse(
        """(float[n,6] x, int64[3] shape, int64[1] start, int64[1] stop) => (float[?,?,?] y, float[?,?,?] part) {
            r = Reshape(x, shape)
            y = Softmax(r)
            part = Slice(y, start, stop, axes)
        }""",
        axes=i64([1]),
    )
    runs = [(4, [0, -1, 2], 1, 2**62), (2, [1, 12, 1], -5, -1), (3, [-1, 3, 3], 2, 1), (50, [2, 50, 3], -(2**62), 49)]
    agrees(model, *({"x": normal(n, 6), "shape": i64(s), "start": i64([a]), "stop": i64([b])} for n, s, a, b in runs))


@pytest.mark.parametrize(
    ("shape", "message"),
    [([5, 5], "cannot reshape"), ([-3, -4], "negative or too large"), ([2**40, 2], "negative or too large")],
)
def test_an_impossible_shape_fails_the_run_and_not_the_model(shape, message):
    model = tk.compile(parse("(float[12] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }"))
    with pytest.raises(tk.RunError, match=message):
        model(normal(12), i64(shape))
    np.testing.assert_array_equal(model(normal(12), i64([3, -1])), normal(12).reshape(3, 4))


def test_a_computed_size_too_large_for_memory_is_an_error():
    model = tk.compile(parse("(int64[3] shape) => (float[?,?,?] y) { y = Expand(one, shape) }", one=f32(1)))
    with pytest.raises(tk.RunError, match="not enough memory"):
        model(i64([2**30] * 3))
    assert model(i64([2, 1, 2])).shape == (2, 1, 2)


def test_out_takes_an_array_of_the_measured_shape():
    model, feed = tk.compile(parse(RANGE)), {"a": i64(0), "b": i64(20), "step": i64(1)}
    into = np.zeros(20, np.int64)
    assert model.run(feed, out={"y": into})["y"] is into
    assert into.tolist() == list(range(20))
    with pytest.raises(tk.InputError, match=r"must be int64\[20\]"):
        model.run(feed, out={"y": into[:5]})


def test_the_c_example_asks_for_capacity_until_it_has_enough(tmp_path):
    tk.compile(parse(RANGE), constants={"a": 0, "step": 2}).save(tmp_path)
    i64(200).tofile(tmp_path / "b.bin")
    subprocess.run(["gcc", "example.c", "libmodel.so", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["./a.out", "b.bin"], cwd=tmp_path, text=True) == "y [100]: 0 2 4 6 8 10 ...\n"


def test_reserved_ranges_cover_every_value():
    rng, (a, b), n = random.Random(0), (symbol(name, -9, 9) for name in "ab"), symbol("n", 0, 9)

    def expression(depth):
        if not depth:
            return rng.choice([a, b, n, rng.randint(-3, 3)])
        x, y = expression(depth - 1), expression(depth - 1)
        return rng.choice([x + y, x - y, x * y, x // maximum(y, 1), x % maximum(y, 1), minimum(x, y), maximum(x, y)])

    for _ in range(150):
        size = expression(rng.randint(1, 2))
        low, high = range_of(size, {a: (-n, n), b: (0, 3)})
        for at_n, at_a, at_b in itertools.product((0, 4), (-4, -1, 0, 4), (0, 1, 3)):
            if abs(at_a) <= at_n:
                value = Substitution({a: at_a, b: at_b, n: at_n})
                assert value(low) <= value(size) <= value(high), size


def test_cached_kernels_are_not_shared_between_different_bounds_on_an_unknown():
    model = parse("(float[n] x) => (int64[1,?] y) { found = NonZero(x) y = Neg(found) }")
    for most in (1024, 512):
        compiled = tk.compile(model, shapes={"x": (tk.Dim("n", max=most, typical=64),)})
        assert compiled(f32([0, 1, 0, 2])).tolist() == [[-1, -3]]


def test_known_sizes_stay_known_beside_one_that_is_measured():
    """PyTorch's `expand` passes the whole shape through a Where."""
    model = parse(
        """(float[n,1,1] x, int64[1] count) => (y) {
            sizes = Concat<axis=0>(keep, count, four)
            kept = Equal(sizes, keep)
            shape = Where(kept, one, sizes)
            y = Expand(x, shape)
        }""",
        keep=i64([-1]),
        one=i64([1]),
        four=i64([4]),
    )
    assert_agrees(model, *({"x": normal(2, 1, 1), "count": i64([count])} for count in (3, -1)))
    assert [str(size) for size in import_model(model).outputs["y"].shape[::2]] == ["n", "4"]


def test_a_sort_over_a_product_of_many_dimensions(agrees):
    model = parse(
        """(float[n,h,w] x) => (y) {
            flat = Reshape(x, all)
            count = Shape(flat)
            y, order = TopK(flat, count)
        }""",
        all=i64([-1]),
    )
    agrees(model, {"x": normal(2, 7, 9)})


def test_the_bounds_of_a_slice_may_be_slices_of_a_table():
    model = parse(
        """(float[n] x, int64[k] offsets, int64[1] i) => (y) {
            j = Add(i, one)
            stop = Slice(offsets, i, j)
            start = Sub(stop, one)
            y = Slice(x, start, stop)
        }""",
        one=i64([1]),
    )
    assert_agrees(model, {"x": normal(7), "offsets": i64([0, 2, 5]), "i": i64([1])})


def test_a_backward_slice_ends_in_one_place_whether_its_end_is_constant_or_data(agrees):
    text = "(float[n] x, int64[1] start{}) => (float[?] y) {{ y = Slice(x, start, stop, axes, back) }}"
    constants, feed = {"axes": i64([0]), "back": i64([-1])}, {"x": normal(5), "start": i64([3])}
    stops = [i64([stop]) for stop in (2**63 - 1, 2**31 - 1, 2**40, -(2**63), 1)]
    agrees(parse(text.format(", int64[1] stop"), **constants), *({**feed, "stop": stop} for stop in stops))
    for stop in stops:
        assert_agrees(parse(text.format(""), stop=stop, **constants), feed)


def test_only_the_padded_axis_is_measured():
    """PyTorch lists the amounts from the last axis, and exports their reordering."""
    model = parse(
        """(float[n,3,w] x, int64[2] amounts) => (y) {
            all = Concat<axis=0>(amounts, zeros)
            pairs = Reshape(all, rows)
            flipped = Slice(pairs, back, start, first, back)
            sides = Transpose(flipped)
            pads = Reshape(sides, back)
            y = Pad(x, pads)
        }""",
        zeros=i64([0] * 4),
        rows=i64([-1, 2]),
        back=i64([-1]),
        start=i64([-99]),
        first=i64([0]),
    )
    assert_agrees(model, {"x": normal(2, 3, 4), "amounts": i64([2, -1])})
    assert [str(size) for size in import_model(model).outputs["y"].shape[:2]] == ["n", "3"]


def test_a_same_padding_that_is_worked_out_in_floats_needs_no_measuring():
    model = parse(
        """(float[w] x) => (y) {
            size = Shape(x)
            real = Cast<to=1>(size)
            ratio = Div(real, three)
            steps = Ceil(ratio)
            covered = Mul(steps, three)
            spare = Sub(covered, real)
            less = Sub(spare, one)
            total = Max(less, zero)
            half = Div(total, two)
            before = Cast<to=7>(half)
            again = Cast<to=1>(before)
            rest = Sub(spare, again)
            both = Concat<axis=0>(again, rest)
            pads = Cast<to=7>(both)
            y = Pad(x, pads)
        }""",
        **{name: f32(number) for number, name in enumerate(["zero", "one", "two", "three"])},
    )
    assert_agrees(model, *({"x": normal(width)} for width in range(1, 8)))
    assert not import_model(model).unknowns


def test_a_squeeze_without_axes_may_meet_any_number_of_hits(agrees):
    model = parse(
        """(float[n] x) => (y) {
            positive = Greater(x, zero)
            found = NonZero(positive)
            places = Squeeze(found)
            hits = Gather(x, places)
            y = Reshape(hits, flat)
        }""",
        zero=f32(0),
        flat=i64([-1]),
    )
    agrees(model, *({"x": f32(x)} for x in ([1, -1, 2], [-1, 3], [-1])))


def test_a_number_of_classes_that_the_data_gives():
    model = parse("(int64[n] x, int64 classes) => (y) { y = OneHot(x, classes, values) }", values=f32([0, 1]))
    assert_agrees(model, {"x": i64([0, 3, 1]), "classes": i64(5)})


@pytest.mark.parametrize(("offset", "is_checked"), [(0, False), (1, True), (-1, True)])
def test_computed_indices_are_checked_unless_they_must_be_in_range(agrees, offset, is_checked):
    text = """(float[n,3] x) => (float[?] y) {
        found = NonZero(x) rows = Gather(found, zero) columns = Gather(found, one) starts = Mul(rows, three)
        places = Add(starts, columns) moved = Add(places, offset) flat = Reshape(x, shape) y = Gather(flat, moved)
    }"""
    model = parse(text, zero=i64(0), one=i64(1), three=i64(3), offset=i64(offset), shape=i64([-1]))
    assert bool(import_model(model).checks) == is_checked
    agrees(model, {"x": f32([[1, 0, 2], [0, 3, 0]])}, {"x": f32([[0, 0, 0]])})
    if offset > 0:
        with pytest.raises(tk.RunError, match="out of range"):
            tk.compile(model)(f32([[0, 0, 1]]))
