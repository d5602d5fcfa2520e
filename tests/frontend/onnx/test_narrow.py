"""Models of float16 and the other narrow types."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import defs, helper, numpy_helper

import tensorkiln as tk
from models import load, normal, parse, with_graph
from tensorkiln.core.dtypes import BF16, DType
from tensorkiln.frontend.onnx.narrow import SEE_THE_TYPES, TYPED_BY
from tensorkiln.frontend.onnx.operators import OPERATORS
from tensorkiln.frontend.onnx.tensors import TYPE_CODES
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.printer import format_graph

NARROW = [dtype for dtype in TYPE_CODES if dtype.is_narrow]


@pytest.mark.parametrize("raw", [True, False], ids=["bytes", "numbers"])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_initializers(dtype, raw):
    # An odd count leaves the last byte of a packed type part empty.
    data = np.array([1, 0.5, 1, 2, 1, 3, 4] if dtype.is_float else [1, 0, *dtype.limits, 1, 1, 0]).astype(dtype.numpy)
    stored = numpy_helper.from_array(data, "w") if raw else helper.make_tensor("w", TYPE_CODES[dtype], [7], data)
    assert stored.HasField("raw_data") == raw
    graph = helper.make_graph([], "main", [], [onnx.ValueInfoProto(name="w")], [stored])
    result = load(with_graph(graph, 25, {}))({})["w"]
    assert result.dtype == data.dtype
    np.testing.assert_array_equal(result.astype(float), numpy_helper.to_array(stored).astype(float))


def test_arithmetic_rounds_only_its_output_and_a_cast_always_rounds():
    model = parse("""(float16[2] x, float[2] z) => (float16[2] y, float[2] rounded) {
        square = Mul(x, x)
        moved = Transpose(square)
        y = Div(moved, x)
        half = Cast<to = 10>(z)
        rounded = Cast<to = 1>(half)
    }""")
    y, rounded = tk.compile(model)(np.array([300, 1e-5], np.float16), np.array([2049, 1e5], np.float32))
    np.testing.assert_array_equal(y, np.array([300, 1e-5], np.float16), strict=True)
    assert rounded.tolist() == [2048, np.inf]


@pytest.mark.parametrize("dtype", [BF16, DType.F8E5M2, DType.I4], ids=str)
def test_movement_converts_nothing(dtype):
    name = onnx.TensorProto.DataType.Name(TYPE_CODES[dtype]).lower()
    table = np.arange(-6, 6).reshape(4, 3).astype(dtype.numpy)
    text = f"""({name}[n, 3] x, int64[2] at) => (y) {{
        rows = Gather(table, at)
        joined = Concat<axis = 0>(x, rows)
        padded = Pad(joined, pads, fill)
        y = Transpose(padded)
    }}"""
    model = parse(text, 25, table=table, pads=[0, 1, 0, 0], fill=table[0, 1])
    assert "f32" not in format_graph(import_model(model))
    feed = {"x": table[1:], "at": np.array([3, 0])}
    expected = np.pad(table.astype(float)[[1, 2, 3, 3, 0]], ((0, 0), (1, 0)), constant_values=float(table[0, 1])).T
    for y in (tk.compile(model).run(feed)["y"], load(model)(feed)["y"]):
        assert y.dtype == dtype.numpy
        np.testing.assert_array_equal(y.astype(float), expected)


def test_a_saved_bfloat16_model(tmp_path):
    x, w = normal(5, 24).astype(BF16.numpy), normal(24, 19, seed=1).astype(BF16.numpy)
    tk.compile(parse("(bfloat16[n, 24] x) => (y) { p = MatMul(x, w) y = Relu(p) }", w=w)).save(tmp_path / "m")
    with tk.load(tmp_path / "m") as model:
        assert model.inputs[0].dtype == model.outputs[0].dtype == BF16.numpy
        np.testing.assert_allclose(model(x).astype(float), np.maximum(x.astype(float) @ w.astype(float), 0), 2**-8)


def test_float16_does_not_load_ml_dtypes(tmp_path):
    onnx.save(parse("(float16[3] x) => (y) { y = Sqrt(x) }"), tmp_path / "m.onnx")
    script = """
import sys, numpy, tensorkiln
assert tensorkiln.compile("m.onnx")(numpy.float16([1, 4, 9])).tolist() == [1, 2, 3]
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_tables_agree_with_the_standards_type_constraints():
    """Outside the tables, an output that can be a float must share its type with the first input that can be one."""
    exceptions = set()
    for name in OPERATORS.keys() - SEE_THE_TYPES:
        if OPERATORS[name][-1].translate is None or not defs.has(name):
            continue
        schema = defs.get_schema(name)
        inputs, outputs = (
            [port.type_str for port in ports if "tensor(float)" in port.types]
            for ports in (schema.inputs, schema.outputs)
        )
        if any("tensor(float16)" in port.types for port in schema.inputs) and set(outputs) - set(inputs[:1]):
            exceptions.add(name)
    assert exceptions == {name for name in TYPED_BY.keys() & OPERATORS.keys() if OPERATORS[name][-1].translate}


def test_a_loop_carries_and_collects_float16():
    model = parse("""(float16[n] x, int64 count) => (y, all) {
        y, all = Loop(count, "", x) <body = pass (int64 i, bool go, float16[n] before) => (go, after, seen) {
            after = Add(before, x)
            seen = Neg(before)
        }>
    }""")
    y, collected = tk.compile(model)(np.float16([1, 0.5]), np.int64(3))
    np.testing.assert_array_equal(y, np.float16([4, 2]), strict=True)
    np.testing.assert_array_equal(collected, -np.float16([[1, 0.5], [2, 1], [3, 1.5]]), strict=True)
