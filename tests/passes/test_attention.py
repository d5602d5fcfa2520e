import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same
from passes.optimized import Optimized, random_feed

PRODUCT = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) "
MIX = " p = Softmax(l) y = MatMul(p, v)"


def optimized(body, queries="seq", batch="2", outputs="float[] y", **options):
    inputs = f"float[{batch},3,{queries},4] q, float[{batch},3,seq,4] k, float[2,3,seq,5] v"
    text = f"({inputs}, float[{batch},1,1,seq] mask, bool[{batch},1,{queries},1] keep) => ({outputs}) {{ {body} }}"
    return Optimized(text, c=0.5, zero=0.0, never=-np.inf, **options)


@pytest.mark.parametrize(
    ("body", "description"),
    [
        (PRODUCT + "l = Identity(s)" + MIX, "attention<>"),
        (PRODUCT + "d = Div(s, c) l = Add(d, mask)" + MIX, "attention<multiply, add>"),
        (PRODUCT + "l = Add(s, zero)" + MIX, "attention<>"),
        (PRODUCT + "d = Mul(s, c) h = Tanh(d) l = Div(h, c)" + MIX, "attention<multiply, tanh, divide>"),
        (PRODUCT + "l = Where(keep, s, never)" + MIX, "attention<where>"),
        (
            "a = Mul(q, c) t = Transpose<perm=[0,1,3,2]>(k) b = Mul(t, c) s = MatMul(a, b) l = Where(keep, s, never) "
            "p = Softmax(l) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)",
            "attention<multiply, where, zeroes_nan>",
        ),
    ],
)
def test_attention_is_one_kernel(body, description):
    result = optimized(body)
    assert str(result.only("attention").op) == description
    assert result.kernels == [["reindex", "attention"]]


def test_rows_that_are_zeroed_after_the_softmax_are_zeroed_after_the_attention():
    result = optimized(PRODUCT + "l = Add(s, mask) p = Softmax(l) w = Where(keep, zero, p) y = MatMul(w, v)")
    assert result.kernels == [["reindex", "attention", "where"]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"outputs": "float[] y, float[] p"}, "used elsewhere"),
        ({"outputs": "float[] y, float[] s"}, "used elsewhere"),
        ({"batch": "1"}, "broadcast over the values"),
    ],
)
def test_a_near_miss_says_why(options, reason):
    result = optimized(PRODUCT + "l = Mul(s, c)" + MIX, **options)
    assert "attention" not in result.ops
    assert result.declined(reason)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_decoders_few_queries_are_fused_too(queries):
    result = optimized(PRODUCT + "l = Add(s, mask)" + MIX, queries=queries)
    assert result.ops["attention"] == 1
    feed = random_feed(result.graph)
    assert_same(tk.compile(result.model).run(feed), list(result.before.values()))


def test_a_softmax_over_the_queries_is_not_attention():
    assert "attention" not in optimized(PRODUCT + "p = Softmax<axis=2>(s) y = MatMul(p, v)").ops
