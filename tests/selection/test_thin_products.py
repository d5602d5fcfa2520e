"""Reductions whose axes are merged, and products that are computed as reductions."""

import pytest

import tensorkiln as tk
from models import assert_same, i64, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model


def check(model, *feeds):
    with tk.compile(model, threads=2) as compiled:
        for feed in feeds:
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


def families(model):
    return {each.kernel.label.split()[0] for each in compile_model(model, Options()).planned.step_groups}


def test_axes_are_merged_only_where_every_operand_allows():
    model = parse(
        """(float[n, 5, h, w] x, float[h, 1] column) => (whole, scaled, shifted, turned, position) {
            whole = ReduceMax(x, space)
            product = Mul(x, column)
            scaled = ReduceSum(product, space)
            least = ReduceMin(x, channels)
            shifted = Add(least, column)
            total = ReduceSum(x, channels)
            turned = Transpose<perm=[0, 1, 3, 2]>(total)
            position = ArgMax<axis=1>(x)
        }""",
        opset=18,
        space=i64([2, 3]),
        channels=i64([1]),
    )
    check(model, *({"x": normal(2, 5, h, w), "column": normal(h, 1, seed=1)} for h, w in [(1, 1), (7, 7), (5, 37)]))


@pytest.mark.parametrize(
    ("left", "right", "text", "family"),
    [
        ((3, 1, 9), (3, 9, 37), "y = MatMul(a, b)", "reduce"),
        ((2, 70), (19, 70), "y = Gemm<transB=1>(a, b)", "reduce"),
        ((2, 5, 70), (70,), "y = MatMul(a, b)", "reduce"),
        ((7, 37), (35, 37), "y = Gemm<transB=1>(a, b)", "contraction"),
    ],
)
def test_thin_products(left, right, text, family):
    model = parse(f"(float{list(left)} a, float{list(right)} b) => (y) {{ {text} }}")
    assert families(model) == {family}
    check(model, {"a": normal(*left), "b": normal(*right, seed=1)})


def test_a_few_outputs_of_a_channels_first_image():
    model = parse("(float[n, 5, h, w] x) => (y) { y = Conv(x, f, b) }", f=normal(3, 5, 1, 1), b=normal(3))
    assert families(model) == {"reduce"}
    check(model, *({"x": normal(2, 5, h, w)} for h, w in [(1, 1), (7, 29)]))


def test_an_open_batch_of_queries_has_code_for_one_and_for_many():
    model = parse("(float[m, 40] a, float[n, 40] b) => (y) { y = Gemm<transB=1>(a, b) }")
    check(model, *({"a": normal(m, 40), "b": normal(n, 40, seed=1)} for m, n in [(1, 1), (1, 70), (2, 3), (13, 70)]))
