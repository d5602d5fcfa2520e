"""The `onnx.backend` interface."""

import numpy as np
import pytest
from onnx import helper

import tensorkiln as tk
from models import f32, i64, parse
from tensorkiln import onnx_backend as backend

MODEL = parse("(float[n] a, float[n] b) => (total, difference) { total = Add(a, b) difference = Sub(a, b) }")
A, B = f32([3, 5]), f32([1, 2])


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = backend.prepare(MODEL, "CPU", threads=1, rtol=1e-3)
    for results in (prepared.run([A, B]), prepared.run({"b": B, "a": A}), backend.run_model(MODEL, (A, B))):
        assert [y.tolist() for y in results] == [[4, 7], [2, 3]]
        assert results["difference"] is results[1]
    with pytest.raises(tk.InputError, match="got 1 inputs"):
        prepared.run([A])


def test_options_reach_the_compiler():
    (total,) = backend.prepare(MODEL, constants={"b": B}, outputs=["total"]).run(A)
    assert total.tolist() == [4, 7]


def test_run_node():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    (clipped,) = backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, f32(2)])
    (total,) = backend.run_node(helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0), [x, i64([1])])
    (old,) = backend.run_node(helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0]), [x], opset_version=11)
    assert (clipped.tolist(), total.tolist(), old.shape) == ([[0, 1, 2], [2, 2, 2]], [3, 12], (1, 2, 3))


def test_what_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    assert backend.is_compatible(MODEL) and not backend.is_compatible(MODEL, "CUDA")
    assert not backend.is_compatible(parse("(float[2] x) => (y) { y = Unheard(x) }"))
    with pytest.raises(tk.UnsupportedError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")
