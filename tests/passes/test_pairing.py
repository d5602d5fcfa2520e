"""Paired products, on any CPU: which layers get them, and that awkward data costs them no accuracy."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from passes.optimized import Optimized, set_spare_adders
from tensorkiln.compiler.pipeline import Options, compile_model
from tensorkiln.frontend.source import import_model
from tensorkiln.ops.primitives.paired import term_at
from tensorkiln.passes.pipeline import graph_passes

DEPTH, OUTPUTS = 250, 200
LAYER = f"(float[40,{DEPTH}] x) => (float[] y) {{ y = MatMul(x, w) }}"


@pytest.fixture(autouse=True)
def spare_adders(monkeypatch):
    set_spare_adders(monkeypatch, True)


def compiled(model, **options):
    """And how many of its kernels are paired."""
    compilation = compile_model(model, Options(**options))
    labels = {each.group: each.kernel.label for each in compilation.planned.step_groups}.values()
    return tk.Model(compilation.bundle), sum(label.startswith("paired") for label in labels)


def spread(count, decades, seed):
    return (10 ** np.random.default_rng(seed).uniform(-decades, decades, count)).astype(np.float32)


X, W = normal(40, DEPTH), normal(DEPTH, OUTPUTS, seed=1)
CHANNELS = spread(DEPTH, 8, 0)
AWKWARD = {
    "plain": (X, W),
    "all positive": (np.abs(X) + 3, np.abs(W) + 3),
    "rows of any size": (X * spread(40, 28, 1)[:, None], W),
    "columns of any size": (X, W * spread(OUTPUTS, 12, 2)),
    "large inputs on small weights": (X * CHANNELS, W / CHANNELS[:, None]),
    "tiny weights": (X * 1e25, W * 1e-30),
    "zero rows and columns": (X * (np.arange(40) % 3 > 0)[:, None], W * (np.arange(OUTPUTS) % 3 > 0)),
    "large inputs on zero weights": (np.where(CHANNELS > 1e3, 1e20, X), W * (CHANNELS <= 1e3)[:, None]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_each_result_is_within_the_bound_of_a_plain_sum(case):
    x, w = (array.astype(np.float32) for array in AWKWARD[case])
    model, count = compiled(parse(LAYER, w=w))
    assert count == 1
    bound = DEPTH * 2.0**-24 * (np.abs(x).astype(float) @ np.abs(w))
    assert (np.abs(model(x) - x.astype(float) @ w) <= bound).all()


def test_outliers_that_meet_in_a_pair_cost_a_share_of_their_row_only():
    x, rows = X.copy(), np.arange(0, 40, 2)
    x[rows, rows] = x[rows, rows + term_at(1, 0, DEPTH)] = 1e4
    exact = x.astype(float) @ W
    error = np.abs(compiled(parse(LAYER, w=W))[0](x) - exact)
    assert (error.max(1) <= DEPTH * 2.0**-24 * np.abs(exact).max(1)).all()


def test_small_integers_stay_exact():
    x, w = (np.rint(4 * array) for array in (X, W))
    model, count = compiled(parse(LAYER, w=w))
    assert count == 1
    np.testing.assert_array_equal(model(x), x @ w)


def test_a_row_that_is_not_finite_spoils_no_other():
    model, x = compiled(parse(LAYER, w=W))[0], X.copy()
    x[3, 7], x[20, DEPTH - 1] = np.nan, np.inf
    result, spoiled = model(x), np.isin(np.arange(40), (3, 20))
    assert not np.isfinite(result[spoiled]).any()
    np.testing.assert_array_equal(result[~spoiled], model(X)[~spoiled])


@pytest.mark.parametrize(
    "weights",
    [np.triu(W), W * np.exp(-np.abs(np.subtract.outer(range(DEPTH), range(OUTPUTS)))), W * 1e25, W * 0],
    ids=["triangular", "filter bank", "huge", "zero"],
)
def test_weights_that_cannot_be_balanced_are_declined(weights):
    (step,) = (step for step in graph_passes(Options().techniques) if step.name == "pairing")
    (miss,) = step.run(import_model(parse(LAYER, w=weights.astype(np.float32))))
    assert "too sparse or too extreme" in miss.reason


@pytest.mark.parametrize("options", [{"strict_math": True}, {"weights": "float16"}], ids=str)
def test_options_that_leave_it_out(options):
    assert compiled(parse(LAYER, w=W), **options)[1] == 0


def test_a_small_layer_stays_plain():
    assert Optimized(LAYER.replace("40", "4"), w=W).ops == {"matmul": 1}
    assert Optimized(LAYER, w=W[:, :32]).ops == {"matmul": 1}


def test_weights_that_another_operator_reads_are_not_copied():
    text = f"(float[40,{DEPTH}] x, float z) => (float[] y, float[] s) {{ y = MatMul(x, w) s = Mul(w, z) }}"
    assert Optimized(text, w=W).declined("shared with an operator")


def test_tied_and_shared_weights_are_stored_once_and_serve_one_row_too():
    body = "e = Gather(table, ids) t = Transpose(table) r = Relu(e) y = MatMul(r, t) z = MatMul(e, t)"
    table = normal(1201, DEPTH) * spread(DEPTH, 1, 3) / 40
    source = parse(f"(int64[n] ids) => (float[] e, float[] y, float[] z) {{ {body} }}", table=table)
    compilation = compile_model(source, Options({"ids": [tk.Dim("n", typical=64)]}))
    assert {each.kernel.label.split()[0] for each in compilation.planned.step_groups} >= {"paired"}
    assert compilation.bundle.weights.size < 1.1 * table.nbytes
    model, ids = tk.Model(compilation.bundle), np.array([0, 1200, -1201, 47, 48, 5, 6, 7, -1])
    many, one = model.run({"ids": ids}), model.run({"ids": ids[:1]})
    assert_same(many, onnxruntime_outputs(source, {"ids": ids}))
    np.testing.assert_array_equal(many["e"], table[ids])
    np.testing.assert_array_equal(one["z"], many["z"][:1])


@pytest.mark.parametrize(("strides", "count"), [(2, 1), (1, 0)])
def test_a_convolution_is_paired_unless_winograd_suits_it(strides, count):
    text = f"(float[1,32,13,15] x) => (float[] y) {{ y = Conv<pads=[1,1,1,1], strides=[{strides},{strides}]>(x, w) }}"
    source, feed = parse(text, w=normal(160, 32, 3, 3) / 40), {"x": normal(1, 32, 13, 15)}
    model, paired = compiled(source)
    assert paired == count
    assert_same(model.run(feed), onnxruntime_outputs(source, feed))
