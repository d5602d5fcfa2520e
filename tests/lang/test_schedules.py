import ctypes
import random
import re

import numpy as np
import pytest

import tensorkiln as tk
from lang.definitions import CASES, SIZES, blur, matmul, moments, tensors
from lang.nests import loop_nests
from property_tests import seeds
from tensorkiln import lang


def bands(s):
    s["across"].compute_at(s["down"], "band").vectorize("x")
    s["down"].split("y", "band", "row", 8).parallel("band").vectorize("x")


def separate(s):
    s["image"].compute_root().reorder_storage("i1", "i0")
    s["across"].compute_root().fuse("y", "x", "pixel").parallel("pixel")


def register_tile(s):
    c = s["c"].split("i", "rows", "row", 4).split("j", "panel", "column", 2 * s.lanes).vectorize("column")
    c.reorder("rows", "panel", "row", "column").parallel("rows").unroll("row", "column")
    s["b"].compute_at(c, "panel").vectorize("i1")


def terms_outside(s):
    s["c"].split("i", "rows", "row", 8)
    s["c.sum"].compute_at(s["c"], "rows").reorder("k", "i", "j").vectorize("j")


def sliding(s):
    down = s["down"].split("y", "band", "row", 8).parallel("band").vectorize("x")
    s["across"].store_at(down, "band").compute_at(down, "row").vectorize("x")
    s["image"].store_root().compute_at(down, "row").vectorize("i1")


def interior_tiles(s):
    s["down"].split("x", "tile", "x", 2 * s.lanes).vectorize("x").unroll("x").specialize("tile")


def only_a_prefetch(s):
    s["down"].prefetch(s["image"], at="x", after="y", stride=4)


def packed_panels(s):
    c = s["c"].split("i", "rows", "row", 4).split("j", "panel", "column", 2 * s.lanes).vectorize("column")
    c.reorder("panel", "rows", "row", "column").parallel("panel").unroll("row", "column")
    s["b"].compute_root().reorder_storage("i1", "i0", panels=("i1", 2 * s.lanes)).vectorize("i1")
    s["c.sum"].prefetch(s["b"], at="k", after="panel", stride=8 * s.lanes)


def partial_totals(s):
    s["c.sum"].split("k", "pair", "k", 2).rfactor("k")


def one_result(s):
    s["mean"].vectorize("j")
    s["spread.sum"].vectorize("j")


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("blur", bands),
        ("blur", separate),
        ("blur", sliding),
        ("blur", interior_tiles),
        ("blur", only_a_prefetch),
        ("matmul", packed_panels),
        ("matmul", partial_totals),
        ("matmul", register_tile),
        ("matmul", terms_outside),
        ("moments", one_result),
    ],
)
def test_a_schedule_leaves_the_result_alone(name, schedule):
    operator, meaning, shapes = CASES[name]
    scheduled = operator.with_schedule(schedule)
    for sizes in SIZES:
        inputs = tensors(shapes(*sizes))
        np.testing.assert_allclose(scheduled(*inputs)[-1], meaning(*inputs)[-1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", seeds(3))
def test_random_tilings_of_a_product(seed):
    def tiling(s):
        rng, c = random.Random(seed), s["c"]
        c.split("i", "io", "ii", rng.randint(1, 5)).split("j", "jo", "ji", rng.choice([3, 8, 20]))
        c.reorder(*rng.sample(["io", "jo"], 2), *rng.sample(["ii", "ji"], 2))
        if rng.random() < 0.7:
            c.vectorize(rng.choice(["ii", "ji"]), rng.choice([2, 4, 8]))
        c.unroll(*rng.sample(["ii", "ji"], rng.randint(0, 2)))

    a, b = (x.numpy() for x in tensors([(13, 5), (5, 43)]))
    np.testing.assert_allclose(matmul.with_schedule(tiling)(a, b), a @ b, rtol=1e-5, atol=1e-5)


def test_a_stage_that_an_empty_strided_reader_needs_is_empty():
    """Its two extents were once negative, so that their product counted tasks."""

    @lang.operator
    def sampled(x, count):
        wrapped = lang.extend(x, "wrap")
        return lang.stage(lambda i, j, k: wrapped[9 * i, 9 * j, k], shape=(*count.shape * 2, x.shape[2]))

    stored = sampled.with_schedule(lambda s: s["x.extended"].compute_root().parallel("i0", "i1"))
    kernel = stored.bind(lang.Input((2, 2, 1000)), lang.Input(("count",))).kernel()
    workspace = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(kernel.workspace_size_address)
    assert 0 <= workspace(0) < 4000 <= workspace(1)
    assert stored(np.ones((2, 2, 100_000), np.float32), np.ones(0)).shape == (0, 0, 100_000)


def test_the_last_schedule_that_fits_the_target_applies():
    used = []
    operator = blur.with_schedule(lambda s: used.append("all")).with_schedule(lambda s: used.append(s.lanes), "sse2")
    for target in ("x86_64-linux:sse2", "x86_64-linux:avx2"):
        tk.compile(operator.bind(lang.Input((4, 4))), target=target)
    assert used == [4, "all"]
    with pytest.raises(tk.UnsupportedError, match="'avx3' is no target"):
        blur.with_schedule(bands, "avx3")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda s: s["up"], "there is no stage 'up'; the stages are across, down, image, image.extended"),
        (lambda s: s["down"].split("y", "a", "b", 4).parallel("y"), "down has no loop 'y'; its loops are a, b, x"),
        (lambda s: s["down"].split("y", "x", "b", 4), "'x' cannot name a new loop of down"),
        (lambda s: s["down"].parallel("x"), "the parallel loops of down must be its outermost"),
        (lambda s: s["down"].unroll("x"), "cannot unroll x of down"),
        (lambda s: s["down"].vectorize("x", 6), "6 is not a power of two"),
        (lambda s: s["down"].vectorize("x").vectorize("y"), "down already has a vector loop"),
        (lambda s: s["across"].vectorize("x"), "across is inlined, so it has no loops"),
        (lambda s: s["image"].compute_at(s["across"], "y"), "across is inlined"),
        (
            lambda s: s["across"].store_at(s["down"], "y"),
            "across is given a place to be stored, so it needs compute_at",
        ),
        (lambda s: s["across"].store_at(s["down"], "x").compute_at(s["down"], "y"), "at a loop inside that"),
        (lambda s: s["across"].store_root().compute_at(s["down"].parallel("y"), "y"), "iterations run in parallel"),
        (lambda s: s["across"].compute_root().reorder_storage("y", "x", panels=("z", 4)), "panels takes one of y, x"),
        (lambda s: s["down"].prefetch(s["image"], "y", "x"), "y must be a scalar loop in x"),
        (lambda s: s["down"].rfactor("y"), "rfactor needs a reduction loop"),
        (lambda s: s["down"].reorder_storage("x", "y"), "the caller decides the layout of down"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(schedule, message):
    with pytest.raises(lang.ScheduleError, match=re.escape(message)):
        blur.with_schedule(schedule)(np.ones((4, 4), np.float32))


@lang.operator
def narrow_product(a, b):
    return lang.stage(lambda i, j: lang.sum(lambda k: a[i, k].astype("int32") * b[k, j].astype("int32")), name="c")


def dot_products_over_panels(s):
    c = s["c"].split("i", "rows", "row", 3).split("j", "panel", "column", 2 * s.lanes).vectorize("column")
    c.reorder("panel", "rows", "row", "column").parallel("panel").unroll("row", "column")
    s["c.sum"].dot_product().split("k", "pairs", "k", 2).unroll("k")
    s["c.sum.right"].compute_at(c, "panel").vectorize("j")


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int16", "int8")])
def test_a_schedule_can_ask_for_dot_products_and_place_their_words(dtypes):
    product, rng = narrow_product.with_schedule(dot_products_over_panels), np.random.default_rng(0)
    bound = product.bind(lang.Input(("m", "k"), dtypes[0]), lang.Input(("k", "n"), dtypes[1]))
    for target in ("x86_64-linux:avx2", "aarch64-linux", "cortex-m4"):
        assert "dot(" in loop_nests(bound, target)
    for m, k, n in ((1, 1, 1), (2, 0, 3), (13, 67, 70)):
        a, b = (rng.integers(0, 1 << 16, shape).astype(t) for shape, t in zip(((m, k), (k, n)), dtypes, strict=True))
        np.testing.assert_array_equal(product(a, b), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    ("schedule", "dtype", "message"),
    [
        (lambda s: s["c.sum"].dot_product(), "int32", "c.sum is no dot product"),
        (lambda s: s["c"].dot_product(), "int8", "c is no dot product"),
        (lambda s: (s["c"].vectorize("i"), s["c.sum"].dot_product()), "int8", "c must be vectorized along j by"),
    ],
)
def test_dot_products_that_cannot_be_made_are_refused(schedule, dtype, message):
    with pytest.raises(lang.ScheduleError, match=message):
        narrow_product.with_schedule(schedule)(*np.ones((2, 4, 4), dtype))


def test_a_reduction_cannot_be_parallel():
    with pytest.raises(lang.ScheduleError, match="i is a reduction"):
        moments.with_schedule(lambda s: s["mean.sum"].parallel("i"))(np.ones((4, 4), np.float32))
