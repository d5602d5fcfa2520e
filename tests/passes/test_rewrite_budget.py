"""Stopping after some rewrites, and the blame for a pass that breaks the graph."""

from bisect import bisect_left

import numpy as np
import pytest

import tensorkiln as tk
from compiler.differential import assert_close
from compiler.random_graphs import random_graph
from models import normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.passes import affine


class Rewrites(Progress):
    def artifact(self, name, text):
        if name == "rewrites.txt":
            self.lines = text().splitlines()


def rewrites_of(model, **options):
    optimize(model, Options(**options), progress := Rewrites())
    return progress.lines


def run(model, feed, **options):
    with tk.Model(build(model, Options(**options))) as compiled:
        return compiled.run(feed)


def layers():
    text = """(float[3,4] x) => (float[] y) {
        a = Mul(x, one) b = MatMul(a, u) c = Mul(b, scale) d = Abs(c) e = Neg(d)
        f = MatMul(e, v) g = Mul(f, scale) y = Div(g, one)
    }"""
    model = parse(text, one=np.float32(1), scale=normal(4), u=normal(4, 4), v=normal(4, 4, seed=1))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def test_a_search_over_the_budget_names_the_wrong_rule_and_its_node(monkeypatch):
    def drop_negation(value):
        return value.operands[0] if value.op is ew.negate else None

    monkeypatch.setattr(affine, "merge_biases", drop_negation)
    model, feed = layers(), {"x": normal(3, 4)}
    (expected,), rewrites = onnxruntime_outputs(model, feed), rewrites_of(model)

    def is_wrong(budget):
        return not np.allclose(run(model, feed, rewrite_budget=budget)["y"], expected, atol=1e-4)

    culprit = bisect_left(range(len(rewrites) + 1), True, key=is_wrong)
    assert 2 < culprit < len(rewrites)
    assert rewrites[culprit - 1] == f"rewrite {culprit}: drop_negation replaces negate: f32[3, 4]  # 'e'"


def test_a_budget_gives_the_start_of_the_unlimited_rewrites():
    everything = rewrites_of(layers())
    assert len(everything) == 4
    for budget in range(6):
        assert rewrites_of(layers(), rewrite_budget=budget) == everything[:budget]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_random_graph_is_right_at_any_budget(seed, share):
    model, (feed, *_), _, shapes = random_graph(seed)
    budget = int(share * len(rewrites_of(model, shapes=shapes)))
    assert_close(run(model, feed, shapes=shapes, rewrite_budget=budget), onnxruntime_outputs(model, feed), budget)


def test_the_pass_that_breaks_the_graph_is_blamed(monkeypatch):
    def forget_a_size(value):
        value.type = TensorType(value.dtype, (1, 4)) if value.op is ew.negate else value.type

    monkeypatch.setattr(affine, "pointwise_conv_to_matmul", forget_a_size)
    with pytest.raises(AssertionError, match=r"the pass pointwise: .*stale type"):
        optimize(layers(), Options(), Progress())
