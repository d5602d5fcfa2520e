"""Updates, and reductions of several values."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from lang.nests import loop_nests
from tensorkiln import lang

RNG = np.random.default_rng(0)


@lang.operator
def equalize(image):
    counts = lang.stage(lambda level: 0, shape=(256,), dtype="int32", name="counts")

    @lang.update
    def count(y, x):
        counts[image[y, x]] += 1

    below = lang.stage(lambda level: counts[level], name="below")

    @lang.update
    def add_up(level):
        below[level + 1] += below[level]

    return lang.stage(lambda y, x: below[image[y, x]], name="rank")


@lang.operator
def smooth(x):
    """A recursive filter down the columns, and then backwards along the rows."""
    y = lang.stage(lambda i, j: x[i, j], name="y")
    last = x.shape[1] - 1

    @lang.update
    def down(i, j):
        y[i + 1, j] = 0.5 * y[i, j] + y[i + 1, j]

    @lang.update
    def left(i, j):
        y[i, last - 1 - j] += 0.25 * y[i, last - j]

    return y


def smoothed(x):
    y = x.copy()
    for i in range(1, len(y)):
        y[i] += 0.5 * y[i - 1]
    for j in reversed(range(y.shape[1] - 1)):
        y[:, j] += 0.25 * y[:, j + 1]
    return y


def serial_counts(s):
    s["counts.update0"].split("x", "x", "pair", 2).unroll("pair")
    s["rank"].vectorize("x", 8)


def in_strips(s):
    s["y.update0"].split("j", "strip", "j", 32).reorder("strip", "i").parallel("strip").vectorize("j")
    s["y.update1"].parallel("i")


@pytest.mark.parametrize("operator", [equalize, equalize.with_schedule(serial_counts)])
def test_a_histogram_and_its_running_sum(operator):
    for shape in ((1, 1), (0, 3), (17, 70), (100, 131)):
        image = RNG.integers(0, 256, shape, np.uint8)
        np.testing.assert_array_equal(operator(image), np.bincount(image.ravel(), minlength=256).cumsum()[image])


def test_an_associative_update_runs_as_tasks():
    nests = loop_nests(equalize.bind(lang.Input((480, 640), "uint8")))
    assert re.search(r"\(in: .*-> counts.strips: i32\[4096\]:\n  parallel task < 16:", nests)


def test_a_scatter_clamps_its_index_and_keeps_the_largest():
    @lang.operator
    def peaks(values, bins):
        best = lang.stage(lambda n: -np.inf, shape=(5,))

        @lang.update
        def keep(i):
            best[bins[i]] = lang.maximum(best[bins[i]], values[i])

        return best

    values, bins, expected = RNG.random(1000, np.float32), RNG.integers(-3, 4, 1000), np.full(5, -np.inf, np.float32)
    np.maximum.at(expected, bins.clip(0, 4), values)
    np.testing.assert_array_equal(peaks(values, bins), expected)


@pytest.mark.parametrize("operator", [smooth, smooth.with_schedule(in_strips)])
def test_recursive_filters(operator):
    for shape in ((1, 1), (7, 3), (20, 600)):
        x = RNG.random(shape, np.float32)
        np.testing.assert_allclose(operator(x), smoothed(x), rtol=1e-6)


def test_positions_of_extremes_and_a_reduction_of_pairs():
    @lang.operator
    def summary(x):
        def merged(a, b):
            return lang.minimum(a[0], b[0]), a[1] + b[1]

        def spread(i):
            low, positive = lang.reduce(lambda j: (x[i, j], (x[i, j] > 0).astype("int32")), merged, (np.inf, 0))
            return low + positive

        def corner():
            i, j = lang.argmax(lambda i, j: x[i, j])
            return 1000 * i + j

        formulas = (lambda i: lang.argmax(lambda j: x[i, j]), lambda j: lang.argmin(lambda i: x[i, j]), spread, corner)
        return [lang.stage(formula) for formula in formulas]

    for shape in ((1, 1), (9, 70)):
        x = RNG.integers(-9, 9, shape).astype(np.float32)
        corner = np.dot(np.unravel_index(x.argmax(), shape), (1000, 1))
        for got, wanted in zip(summary(x), (x.argmax(1), x.argmin(0), x.min(1) + (x > 0).sum(1), corner), strict=True):
            np.testing.assert_array_equal(got, wanted)


def with_update(step, read_first=False):
    def definition(x):
        y = lang.stage(lambda i: x[i], name="y")
        z = lang.stage(lambda i: y[i]) if read_first else y
        lang.update(lambda i: step(x, y, i))
        return z

    return lang.operator(definition)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (with_update(lambda x, y, i: None), "must assign one element"),
        (with_update(lambda x, y, i: x.__setitem__(i, 0)), "x is not a stage, so it cannot be assigned"),
        (with_update(lambda x, y, i: y.__setitem__(i, 0.5)), "what y is given must be int32, not float32"),
        (with_update(lambda x, y, i: y.__setitem__(i, y[i - 1])), "y reads axis 0 of y from -1"),
        (with_update(lambda x, y, i: y.__setitem__(i, 0), read_first=True), "another stage or a reduction already"),
        (
            lang.operator(lambda x: lang.stage(lambda i: x[i]).__setitem__(0, 0)),
            "only be assigned inside a lang.update",
        ),
        (
            lang.operator(lambda x: lang.stage(lambda: lang.reduce(lambda i: (x[i],), lambda a, b: (x[0],), (0,))[0])),
            "may use only numbers and the two tuples",
        ),
    ],
)
def test_a_faulty_update_or_reduction_is_explained(operator, message):
    with pytest.raises(tk.ModelError, match=re.escape(message)):
        operator(np.ones(4, np.int32))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda s: s["y.update0"].parallel("i"), "i is ordered"),
        (lambda s: s["y.update1"].vectorize("j"), "cannot be vectorized unless they are independent"),
        (lambda s: s["y.update0"].split("i", "a", "b", 4).reorder("b", "a"), "a, b cannot be reordered"),
    ],
)
def test_a_schedule_cannot_change_the_order_of_an_update(schedule, message):
    with pytest.raises(lang.ScheduleError, match=message):
        smooth.with_schedule(schedule)(np.ones((4, 4), np.float32))


def test_an_update_has_no_derived_gradient():
    with pytest.raises(tk.UnsupportedError, match="y has updates, so no derivative"):
        smooth.gradient("x")(*np.ones((2, 4, 4), np.float32))
