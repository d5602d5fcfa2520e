"""Quantised networks as the tools write them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

import tensorkiln as tk
from models import normal, onnxruntime_outputs, parse, with_graph
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, optimize
from tensorkiln.core.progress import Progress

FEED = {"x": normal(2, 3, 20, 20)}
NETWORK = parse(
    """(float[n, 3, 20, 20] x) => (float[n, 10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, stem, bias)
        b = Relu(a)
        c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
        d = Conv <pads = [1, 1, 1, 1], group = 24> (c, depthwise)
        e = Conv(d, pointwise, bias)
        f = Add(e, c)
        g = Sigmoid(f)
        h = Mul(g, f)
        i = Concat <axis = 1> (h, c)
        j = GlobalAveragePool(i)
        k = Flatten(j)
        y = Gemm <transB = 1> (k, classes)
    }""",
    stem=normal(24, 3, 3, 3),
    bias=normal(24),
    depthwise=normal(24, 1, 3, 3) / 3,
    pointwise=normal(24, 24, 1, 1) / 5,
    classes=normal(10, 48),
)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([FEED])

    def get_next(self):
        return next(self._feeds, None)


def groups_of(model, **options):
    return optimize(model, Options(**options), Progress()).groups


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8")])
def test_a_static_quantisation_runs_in_integers_with_bytes_between_its_layers(tmp_path, form, activations):
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    onnx.save(NETWORK, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", Samples(), per_channel=True, **options
    )
    model = onnx.load(tmp_path / "int8.onnx")
    groups = groups_of(model)
    anchors = [group.anchor.op.name for group in groups if group.anchor]
    assert [name for name in anchors if name != "reduce"] == [
        "integerconv",
        "pool",
        "depthwise",
        *["integermatmul"] * 2,
    ]
    assert {group.output.dtype.value for group in groups if group.output.rank == 4 and group.output.shape[2] != 1} == {
        "uint8"
    }
    (expected,) = onnxruntime_outputs(model, FEED)
    step = (expected.max() - expected.min()) / 255
    results = [tk.compile(model, target=target)(FEED["x"]) for target in ("host", "x86_64-linux:sse2")]
    np.testing.assert_allclose(results[0], expected, 0, 1.1 * step)
    assert np.abs(results[0] - results[1]).max() <= 1.1 * step  # The sigmoid's last bit depends on FMA.
    # With no rewrites, the weights are decoded in each run and the layers stay in float32.
    unrewritten = tk.Model(build(model, Options(rewrite_budget=0)))
    np.testing.assert_allclose(unrewritten(FEED["x"]), expected, 0, 1.1 * step)


def test_a_dynamic_quantisation_runs_in_integers(tmp_path):
    model, feed = (
        parse("(float[n, 70] x) => (float[n, 30] y) { y = MatMul(x, w) }", w=normal(70, 30)),
        {"x": normal(9, 70)},
    )
    onnx.save(model, tmp_path / "float.onnx")
    for weights in (quantization.QuantType.QInt8, quantization.QuantType.QUInt8):
        quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", weight_type=weights)
        model = onnx.load(tmp_path / "int8.onnx")
        assert "integermatmul" in [group.anchor.op.name for group in groups_of(model) if group.anchor]
        np.testing.assert_allclose(tk.compile(model)(feed["x"]), *onnxruntime_outputs(model, feed), 1e-6, 1e-6)


def test_quantising_rounds_ties_to_even_before_the_zero_point_and_saturates():
    x = np.array([-1e30, -np.inf, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 70, np.inf] * 2, np.float32)
    for zero in (np.uint8(3), np.int8(-5)):
        model = parse("(float[20] x) => (y) { y = QuantizeLinear(x, s, z) }", s=np.float32(0.5), z=zero)
        expected = (np.rint(x / 0.5) + zero).clip(np.iinfo(zero).min, np.iinfo(zero).max).astype(zero.dtype)
        np.testing.assert_array_equal(tk.compile(model)(x), expected, strict=True)


@pytest.mark.parametrize(("scale", "is_truncated"), [(0.0123, True), (2**-4, False), (1e7, False)])
def test_a_layer_truncates_unless_it_has_exact_ties_or_could_overflow(scale, is_truncated):
    text = """(uint8[256, 1] x) => (y) {
        a = DequantizeLinear(x, s)
        b = DequantizeLinear(w, one)
        c = MatMul(a, b)
        y = QuantizeLinear(c, one, z)
    }"""
    x, w = np.arange(256, dtype=np.uint8)[:, None], np.arange(-127, 127, 7, dtype=np.int8)[None]
    model = parse(text, s=np.float32(scale), one=np.float32(1), z=np.uint8(101), w=w)
    assert ("quantize" not in [x.op.name for group in groups_of(model) for x in group.members]) == is_truncated
    exact = x.astype(int) * w * float(np.float32(scale))
    is_clear = (np.abs(exact % 1 - 0.5) > 1e-4) | (not is_truncated)
    np.testing.assert_array_equal(tk.compile(model)(x)[is_clear], (np.rint(exact) + 101).clip(0, 255)[is_clear])


def test_a_layer_whose_sums_could_overflow_stays_float():
    depth = 2**31 // (255 * 127) + 1
    text = f"""(uint8[1, {depth}] x) => (y) {{
        a = DequantizeLinear(x, s)
        b = DequantizeLinear(w, s)
        y = MatMul(a, b)
    }}"""
    model = parse(text, s=np.float32(1), w=np.full((depth, 1), 127, np.int8))
    np.testing.assert_allclose(tk.compile(model)(np.full((1, depth), 255, np.uint8)), [[255 * 127 * depth]], 1e-3)


def n_bits_model(depth, columns, zeros):
    random, blocks = np.random.default_rng(0), -(-depth // 32)
    constants = {
        "b": random.integers(0, 256, (columns, blocks, 16), np.uint8),
        "scales": normal(columns * blocks),
        **({"zeros": random.integers(0, 256, columns * -(-blocks // 2), np.uint8)} if zeros else {}),
    }
    node = helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", K=depth, N=columns, bits=4, block_size=32
    )
    ports = [[helper.make_tensor_value_info(name, 1, ["n", size])] for name, size in (("x", depth), ("y", columns))]
    model = with_graph(helper.make_graph([node], "main", *ports), 17, constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize(("depth", "columns", "zeros"), [(100, 37, True), (768, 400, False)])
def test_four_bit_weights_stay_packed(depth, columns, zeros):
    model = n_bits_model(depth, columns, zeros)
    compiled = tk.compile(model)
    assert compiled._resources().bundle.weights.size < max(0.7 * depth * columns, 6000)
    for rows in (1, 5, 40):
        feed = {"x": normal(rows, depth)}
        np.testing.assert_allclose(compiled(feed["x"]), *onnxruntime_outputs(model, feed), 1e-4, 1e-3)
