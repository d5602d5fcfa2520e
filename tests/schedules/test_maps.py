"""Data movement that does not run along one axis: tiles, gathered rows, boundaries and divided axes."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, i64, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.target import find_target

TIERS = ["host", "x86_64-linux:sse2"] + ["x86_64-linux:avx2"] * ("avx512" in find_target("host").lineage)


def check(model, *feeds, **options):
    with tk.compile(model, threads=2, **options) as compiled:
        for feed in feeds:
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("target", TIERS)
def test_transposes_of_every_width(target):
    model = parse(
        """(float[n, h, w] x, float[n, w, h] z, uint8[35, 19] u, int64[h, w] k, bool[32, 16] b) => (s, t, q, c) {
            turned = Transpose<perm=[0, 2, 1]>(x)
            s = Add(z, turned)
            t = Transpose(u)
            q = Transpose(k)
            c = Transpose(b)
        }"""
    )
    fixed = {"u": np.arange(35 * 19).reshape(35, 19).astype(np.uint8), "b": normal(32, 16) > 0}
    feeds = (
        fixed | {"x": normal(2, h, w), "z": normal(2, w, h, seed=1), "k": np.arange(h * w).reshape(h, w)}
        for h, w in [(1, 1), (16, 32), (37, 21), (0, 3)]
    )
    check(model, *feeds, target=target)


def test_rows_are_gathered_from_a_channels_first_image():
    model = parse("(float[n, 19, h, w] x, float[n, a, b, 2] grid) => (y) { y = GridSample(x, grid) }")
    check(model, *({"x": normal(2, 19, 5, 7), "grid": normal(2, a, b, 2)} for a, b in [(1, 1), (3, 35)]))


def test_boundaries_and_repeats_at_symbolic_sizes():
    model = parse(
        """(float[c, w] x) => (a, b, d, e, f) {
            a = Pad(x, pads)
            b = Pad<mode="reflect">(x, pads)
            d = Concat<axis=1>(x, x)
            e = Tile(x, repeats)
            f = Flatten<axis=0>(x)
        }""",
        pads=i64([1, 2, 0, 3]),
        repeats=i64([2, 3]),
    )
    check(model, *({"x": normal(3, w)} for w in (4, 16, 37, 70_001)))


@pytest.mark.parametrize("target", TIERS)
def test_the_last_vector_of_an_enlarged_row(target):
    model = parse(
        """(float[1, 2, 3, w] x, uint8[1, 1, 2, 13] u) => (a, b, c) {
            a = Resize(x, "", twice)
            b = Resize(x, "", fourfold)
            c = Resize(u, "", twice)
        }""",
        twice=np.float32([1, 1, 2, 2]),
        fourfold=np.float32([1, 1, 1, 4]),
    )
    u = np.arange(26, dtype=np.uint8).reshape(1, 1, 2, 13)
    check(model, *({"x": normal(1, 2, 3, w), "u": u} for w in (1, 8, 11, 23)), target=target)


def test_a_wide_result_with_its_channels_first_is_transposed_after_its_layer():
    model = parse("(float[n, 5, h, w] x) => (y) { y = Conv(x, filters) }", filters=normal(20, 5, 1, 1))
    labels = [each.kernel.label.split()[0] for each in compile_model(model, Options()).planned.step_groups]
    assert labels == ["contraction", "map"]
    check(model, *({"x": normal(2, 5, h, w)} for h, w in [(1, 1), (7, 9)]))


def test_narrow_rows_are_gathered_from_a_copy_where_finding_them_takes_divisions():
    model = parse("(float[n, 3, h, w] x, float[n, h, w, 2] grid) => (y) { y = GridSample(x, grid) }")
    groups = compile_model(model, Options()).optimized.groups
    (sampling,) = (group for group in groups if any(member.op.name == "gather" for member in group.members))
    assert not any(value.op.name == "input" for value in sampling.inputs)
    check(model, {"x": normal(2, 3, 5, 7), "grid": normal(2, 5, 7, 2)})


def test_integers_are_divided_exactly():
    model = parse("(int32[n] a, int32[n] b, uint32[n] c, uint32[n] d) => (y, z) { y = Div(a, b) z = Div(c, d) }")
    edges = np.array([0, 1, -1, 2, 3, -7, 2**24 + 1, 2**31 - 1, 2**31 - 2, -(2**31)], np.int32)
    a, b = (each.ravel() for each in np.meshgrid(edges, edges))
    c, d = a.view(np.uint32), b.view(np.uint32)
    for result, (top, bottom) in zip(tk.compile(model)(a, b, c, d), [(a, b), (c, d)], strict=True):
        top, bottom = top.astype(np.int64), bottom.astype(np.int64)
        expected = abs(top) // np.maximum(abs(bottom), 1) * np.sign(top) * np.sign(bottom)
        np.testing.assert_array_equal(result, expected.astype(result.dtype))


def test_every_part_of_a_concatenated_row():
    model = parse(
        """(float[2, a] x, float[2, b] z, float[2, 5] k, uint8[2, a] u, uint8[2, b] v) => (s, p, w) {
            first = Concat<axis=1>(x, k, z)
            second = Concat<axis=1>(z, x, k)
            s = Sub(first, second)
            p = Pad(first, pads)
            w = Concat<axis=1>(u, v)
        }""",
        pads=i64([1, 18, 0, 2]),
    )

    def feed(a, b):
        u, v = (np.arange(2 * n).reshape(2, n).astype(np.uint8) + n % 7 for n in (a, b))
        return {"x": normal(2, a), "z": normal(2, b, seed=1), "k": normal(2, 5, seed=2), "u": u, "v": v}

    check(model, *(feed(a, b) for a, b in [(0, 1), (16, 15), (65, 0), (3, 130), (70_001, 9000)]))
