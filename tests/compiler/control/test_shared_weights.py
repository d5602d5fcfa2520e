"""Weights that a model has twice, as its branches and its tied layers do, are stored once."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.mapped import have_same_bits

TABLE = normal(4200, 64)
SIDES = """y = If(flag) <
    then_branch = one () => (a) {{ {0} a = MatMul(e, w) }},
    else_branch = other () => (b) {{ {1} m = MatMul(f, v) b = Neg(m) }}>"""
BODIES = {
    "transposed in each branch": SIDES.format(
        "e = Gather(table, ids) w = Transpose(table)", "f = Gather(table, ids) v = Transpose(table)"
    ),
    "gathered before the branches": "x = Gather(table, ids)"
    + SIDES.format("e = Relu(x) w = Identity(copy)", "f = Abs(x) v = Identity(copy)"),
    "written out as a copy": "x = Gather(table, ids) y = MatMul(x, copy)",
}


@pytest.mark.parametrize("name", BODIES)
def test_tied_weights_are_stored_once(name):
    source = parse(f"(int64[3] ids, bool flag) => (float[3,4200] y) {{{BODIES[name]}}}", table=TABLE, copy=TABLE.T)
    compilation = compile_model(source, Options())
    assert compilation.planned.plan.weights.size < 1.05 * TABLE.nbytes
    for flag in (True, False):
        feed = {"ids": np.array([7, 0, 4199]), "flag": np.array(flag)}
        assert_same(tk.Model(compilation.bundle).run(feed), onnxruntime_outputs(source, feed))


def test_arrays_that_differ_only_at_their_end_are_not_the_same():
    other = np.asfortranarray(TABLE)
    assert have_same_bits(TABLE, other)
    other[-1, -1] += 1
    assert not have_same_bits(TABLE, other)
    assert not have_same_bits(np.zeros(1), -np.zeros(1))
