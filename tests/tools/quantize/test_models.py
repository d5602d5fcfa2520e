"""What the command makes of a model. ONNX Runtime judges the results."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tensorkiln as tk
from models import f32, i64, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.ops.primitives.integer import IntegerLayer, pair_sums
from tensorkiln.tools.quantize import saving


def errors(model, original, feed):
    pairs = zip(onnxruntime_outputs(model, feed), onnxruntime_outputs(original, feed), strict=True)
    return [np.linalg.norm(got - expected) / np.linalg.norm(expected) for got, expected in pairs]


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def fused_operators(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = "fused.onnx", 1
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return operators(onnx.load("fused.onnx"))


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def dense(**options):
    return parse("(float[n,16] x) => (float[n,64] y) { y = Gemm(x, w, b) }", w=normal(16, 64), b=normal(64), **options)


def test_a_convolutional_network_stays_in_8_bits_from_its_input_to_its_last_layer(quantize):
    original = parse(
        """(float[n,3,8,8] x) => (float[n,5] y) {
            a = Conv <pads = [1,1,1,1]> (x, w1)
            normal = BatchNormalization(a, gain, shift, mean, variance)
            b = Relu(normal)
            pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (b)
            c = Conv <group = 8, pads = [1,1,1,1]> (pooled, w2, shift)
            same = Identity(c)
            d = Clip(same, zero, six)
            sum = Add(d, pooled)
            e = Relu(sum)
            both = Concat <axis = 1> (e, d)
            average = GlobalAveragePool(both)
            flat = Flatten(average)
            y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (flat, w3, b3)
        }""",
        w1=normal(8, 3, 3, 3) / 4,
        w2=normal(8, 1, 3, 3) / 2,
        w3=normal(5, 16),
        b3=normal(1, 5),
        gain=normal(8, seed=1),
        shift=normal(8, seed=2),
        mean=normal(8),
        variance=1 + normal(8) ** 2,
        zero=f32(0),
        six=f32(6),
    )
    feed = {"x": normal(16, 3, 8, 8)}
    outcome = quantize(original, feed)
    model, report = outcome.model, outcome.report

    assert operators(model).keys().isdisjoint({"BatchNormalization", "Relu", "Clip", "Identity"})
    fused = fused_operators(model)
    assert [fused[f"QLinear{name}"] for name in ("Conv", "Add", "Concat", "GlobalAveragePool")] == [2, 1, 1, 1]
    assert (fused["QGemm"], fused["Conv"]) == (1, 0), fused
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    (error,) = errors(model, original, feed)
    assert error < 0.02
    assert report["outputs"] == [{"name": "y", "error": pytest.approx(error, rel=0.1)}]
    assert [(each["value"], each["quantized"]) for each in report["layers"]] == [("b", True), ("d", True), ("y", True)]

    stored, producers = tensors(model), {node.output[0]: node for node in model.graph.node}
    for node in (node for node in model.graph.node if node.op_type in ("Conv", "Gemm")):
        x, weights, bias = ([stored.get(name) for name in producers[operand].input] for operand in node.input)
        assert (x[1].shape, x[2].dtype, weights[0].dtype, bias[0].dtype) == ((), np.uint8, np.int8, np.int32)
        steps = np.moveaxis(weights[0].astype(int), (1, 0), (-2, -1))
        largest = np.concatenate([np.abs(steps), pair_sums(steps)], -2).reshape(-1, len(weights[1])).max(axis=0)
        assert (np.abs(largest - 127) <= 1).all()
        np.testing.assert_array_equal(bias[1], x[1] * weights[1])


def test_products_are_integer_and_the_rest_of_a_transformer_block_is_not_rounded(quantize):
    original = parse(
        """(float[n,6,16] x) => (float[n,6,16] y) {
            w1 = Transpose(stored)
            product = MatMul(x, w1)
            shifted = Add(b1, product)
            hidden = Relu(shifted)
            back = MatMul(hidden, w2)
            sum = Add(back, x)
            y = LayerNormalization(sum, gain)
        }""",
        stored=normal(32, 16) / 4,
        b1=normal(32),
        w2=normal(32, 16, seed=1) / 6,
        gain=normal(16),
    )
    feed = {"x": normal(8, 6, 16)}
    model = quantize(original, feed).model
    assert errors(model, original, feed)[0] < 0.02
    assert (operators(model)["QuantizeLinear"], operators(model)["Transpose"]) == (2, 0)
    assert next(node for node in model.graph.node if node.output == ["sum"]).input == ["back", "x"]
    assert fused_operators(model).keys().isdisjoint({"MatMul", "Gemm", "FusedGemm"})


def test_only_arithmetic_along_the_channels_is_folded(quantize):
    original = parse(
        """(float[2,4,4,4] x) => (float[2,4,4,4] y, float[2,4,4,4] z, float[2,4,4,4] seen) {
            a = Conv(x, w)
            b = Mul(channels, a)
            c = Sub(channels, b)
            d = Div(c, two)
            y = Add(d, columns)
            seen = Conv(x, w)
            z = Relu(seen)
        }""",
        w=normal(4, 4, 1, 1),
        channels=normal(4, 1, 1),
        columns=normal(4, seed=3),
        two=f32(2),
    )
    feed = {"x": normal(2, 4, 4, 4)}
    model = quantize(original, feed).model
    assert [operators(model)[name] for name in ("Mul", "Sub", "Div", "Add", "Relu")] == [0, 0, 0, 1, 1]
    assert max(errors(model, original, feed)) < 0.03


def test_a_clamp_that_excludes_zero_is_kept(quantize):
    text = "(float[1,4,5] x) => (float[1,4,5] y) { a = Conv(x, w)\n y = Clip(a, low, high) }"
    model = quantize(parse(text, w=normal(4, 4, 1), low=f32(1), high=f32(2)), {"x": normal(9, 4, 5)}).model
    (y,) = onnxruntime_outputs(model, {"x": 9 * normal(1, 4, 5)})
    assert (y.min(), y.max()) == pytest.approx((1, 2), abs=1 / 255)


def test_shared_weights_are_stored_once_and_branches_still_find_their_values(quantize):
    original = parse(
        """(float[1,8] x, bool flag) => (float[1,8] y) {
            x_scale = MatMul(x, w)
            b = MatMul(x_scale, w)
            y = If(flag) <
                then_branch = yes () => (float[1,8] x_quantized) { x_quantized = Add(b, x_scale) },
                else_branch = no () => (float[1,8] other) { other = Neg(b) }
            >
        }""",
        w=normal(8, 8),
    )
    x = normal(20, 8)
    model = quantize(original, {"x": x, "flag": np.True_}).model
    assert [array.dtype for array in tensors(model).values() if array.shape == (8, 8)] == [np.int8]
    assert errors(model, original, {"x": x[:1], "flag": np.array(True)})[0] < 0.03


@pytest.mark.parametrize(
    ("opset", "resize"), [(7, "Upsample <scales = [1.0,1.0,1.5,2.0], mode = 'linear'> (b)"), (10, "Resize(b, scales)")]
)
def test_an_old_opset_is_upgraded_with_its_meaning(quantize, opset, resize):
    text = f"""(float[1,3,4,4] x) => (float[1,4,6,8] y) {{
        a = Conv(x, w)
        b = Clip <min = 0.0, max = 6.0> (a)
        c = {resize.replace("'", '"')}
        y = Softmax <axis = 1> (c)
    }}"""
    original = parse(text, opset, scales=f32([1, 1, 1.5, 2]))
    original.graph.node.insert(
        0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(normal(4, 3, 1, 1)))
    )
    original.graph.input.append(helper.make_tensor_value_info("scales", onnx.TensorProto.FLOAT, [4]))
    original.ir_version = 3
    feed = {"x": normal(1, 3, 4, 4)}
    model = quantize(original, feed).model
    assert (model.opset_import[0].version, operators(model)["Clip"], len(model.graph.input)) == (13, 0, 1)
    assert errors(model, original, feed)[0] < 0.03


def test_an_upgrade_leaves_a_softmax_over_the_last_axis_as_one_node(quantize):
    text = """(float[n,16] x) => (float[n,16] y) {
        a = MatMul(x, w)
        sizes = Shape(a)
        more = Concat <axis = 0> (one, sizes)
        b = Reshape(a, more)
        c = Softmax <axis = 2> (b)
        y = Squeeze <axes = [0]> (c)
    }"""
    original, feed = parse(text, 11, w=normal(16, 16) / 4, one=i64([1])), {"x": normal(9, 16)}
    model = quantize(original, feed).model
    assert (operators(model)["Flatten"], operators(model)["Reshape"]) == (0, 1)
    assert errors(model, original, feed)[0] < 0.02


def test_layers_inside_functions_are_found(quantize):
    original = parse("(float[n,16] x) => (float[n,64] y) { y = own.Dense(x, w) }", w=normal(16, 64))
    body = '<domain: "own", opset_import: ["" : 17]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    original.functions.append(onnx.parser.parse_function(body))
    original.opset_import.append(helper.make_opsetid("own", 1))
    feed = {"x": normal(9, 16)}
    assert 0 < errors(quantize(original, feed).model, original, feed)[0] < 0.02


def test_shapes_that_the_model_leaves_out_are_filled_in(quantize):
    original = dense()
    original.graph.input[0].type.tensor_type.ClearField("shape")
    original.graph.output[0].ClearField("type")
    quantize(original, {"x": normal(9, 16)}).fails_with("does not give the shape of input 'x'")
    assert (
        len(quantize(original, {"x": normal(9, 16)}, "--shape x=n,16").model.graph.output[0].type.tensor_type.shape.dim)
        == 2
    )


def test_a_dead_layer_and_constant_channels_give_ordinary_scales(quantize):
    w = normal(4, 4)
    w[:, 0], w[:, 1] = 0, 1e-42
    text = "(float[n,4] x) => (float[n,4] y) { a = Gemm(x, zeros)\n b = Relu(a)\n y = Gemm(b, w, bias) }"
    original = parse(text, zeros=0 * w, w=w, bias=f32([3e6, -5, 0, 1]))
    model = quantize(original, {"x": np.full((3, 4), 7, np.float32)}).model
    scales = np.concatenate([array.ravel() for name, array in tensors(model).items() if "scale" in name])
    assert (np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)).all()
    np.testing.assert_allclose(onnxruntime_outputs(model, {"x": normal(1, 4)})[0], [[3e6, -5, 0, 1]], rtol=1e-4)


def one_fragile_layer():
    """One channel between the second layer and the third is so large that 8 bits lose the others."""
    sizes = np.where(np.arange(16) == 0, f32(300), f32(1))
    w = [normal(16, 16, seed=seed) / 4 for seed in range(4)]
    text = """(float[n,16] x) => (float[n,16] y, int64[n,1] best) {
        a = MatMul(x, w0)
        b = MatMul(a, w1)
        c = MatMul(b, w2)
        y = MatMul(c, w3)
        best = ArgMax <axis = 1> (y)
    }"""
    return parse(text, w0=w[0], w1=w[1] * sizes, w2=w[2] / sizes[:, None], w3=w[3]), {"x": normal(64, 16, seed=9)}


def test_max_error_keeps_the_most_sensitive_layers_in_float(quantize):
    original, feed = one_fragile_layer()
    assert all(output["error"] > 0.2 for output in quantize(original, feed).report["outputs"])
    outcome = quantize(original, feed, "--max-error 0.05 --json")
    layers = outcome.report["layers"]
    assert [layer["quantized"] for layer in layers] == [True, True, False, True]
    assert [layer["sensitivity"] > 0.2 for layer in layers] == [False, False, True, False]
    (y, _), (expected, _) = onnxruntime_outputs(outcome.model, feed), onnxruntime_outputs(original, feed)
    assert np.linalg.norm(y - expected) / np.linalg.norm(expected) <= 0.05
    assert max(output["error"] for output in outcome.report["outputs"]) <= 0.05
    with tk.compile("out.onnx") as compiled:
        assert np.linalg.norm(compiled.run(feed)["y"] - y) / np.linalg.norm(y) < 0.002


def test_a_limit_that_no_layer_meets_is_said_so(quantize):
    outcome = quantize(dense(), {"x": normal(9, 16)}, "--max-error 0")
    assert operators(outcome.model) == {"Gemm": 1}
    assert "still all float" in " ".join(outcome.out.split())
    assert outcome.out.splitlines()[1].split()[:4] == ["y", "Gemm", "float32", "0.0000"]


def test_external_data_is_read_and_never_overwritten(quantize, monkeypatch):
    feed = {"x": normal(9, 16)}
    onnx.save(dense(), "apart.onnx", save_as_external_data=True, location="weights.data")
    Path("link.onnx").symlink_to("apart.onnx")
    for output in ("apart.onnx", "link.onnx", "weights.data", "weights", "data.npz"):
        quantize("apart.onnx", feed, output=output).fails_with("is an input of this command", status=2)
    whole = quantize("apart.onnx", feed).model
    assert errors(whole, dense(), feed)[0] < 0.02

    monkeypatch.setattr(saving, "_LARGEST_FILE", 100)
    assert errors(quantize("apart.onnx", feed).model, whole, feed) == [0]
    assert Path("out.onnx.data").stat().st_size == 16 * 64


def test_a_failed_write_leaves_the_old_file(quantize, monkeypatch):
    def fill_the_disk(model, file, format):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    onnx.save(dense(), "model.onnx")
    Path("out.onnx").write_bytes(b"old")
    monkeypatch.setattr(onnx, "save", fill_the_disk)
    outcome = quantize("model.onnx", {"x": normal(9, 16)})
    assert (outcome.status, Path("out.onnx").read_bytes()) == (1, b"old")
    assert "No space left" in outcome.err
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.onnx", "out.onnx"]


def test_a_quantised_model_is_refused(quantize):
    assert quantize(dense(), {"x": normal(9, 16)}, output="once.onnx").status == 0
    quantize("once.onnx", "data.npz").fails_with("the model is already quantised: it has QuantizeLinear")


@pytest.mark.parametrize(
    ("body", "w", "message"),
    [
        ("y = Tile(x, w)", i64([1, 1]), "nothing to quantise"),
        ("y = MatMul(x, w)", np.full((4, 4), np.nan, np.float32), "the weights of MatMul 'y' hold NaN"),
        ("y = MatMul(x, w)", normal(5, 4), "MatMul 'y'"),
        ("a = Log(x)\n y = MatMul(a, w)", normal(4, 4), "value 'a' holds NaN or infinity in calibration run 1"),
    ],
)
def test_a_model_that_cannot_be_quantised_says_why(quantize, body, w, message):
    quantize(parse(f"(float[n,4] x) => (float[n,4] y) {{ {body} }}", w=w), {"x": -normal(3, 4)}).fails_with(message)


def test_transposed_convolutions_run_in_integers(quantize):
    original = parse(
        """(float[n,8,5,5] x) => (float[n,2,h,w] y) {
            a = ConvTranspose <strides = [2,2], pads = [1,1,1,1], output_padding = [1,1]> (x, uneven, shift)
            normal = BatchNormalization(a, gain, shift, shift, variance)
            b = Relu(normal)
            c = ConvTranspose <group = 2, dilations = [2,1]> (b, grouped)
            d = Mul(c, factors)
            e = ConvTranspose <group = 6, strides = [1,2]> (d, depthwise)
            y = ConvTranspose <strides = [2,2]> (e, even)
        }""",
        uneven=normal(8, 4, 3, 3) / 4,
        grouped=normal(4, 3, 2, 3, seed=1),
        depthwise=normal(6, 1, 2, 3, seed=2),
        even=normal(6, 2, 2, 2, seed=3),
        gain=normal(4, seed=4),
        shift=normal(4, seed=5),
        variance=1 + normal(4) ** 2,
        factors=f32([1, 0.5, 2, -1, 1.5, 1]).reshape(6, 1, 1),
    )
    feed = {"x": normal(8, 8, 5, 5) + 1}
    outcome = quantize(original, feed)
    model, report = outcome.model, outcome.report
    (error,) = errors(model, original, feed)
    assert error < 0.04 and report["outputs"][0]["error"] == pytest.approx(error, rel=0.1)
    assert [each["quantized"] for each in report["layers"]] == [True] * 4
    for strict_math in (False, True):
        values = optimize(model, Options(strict_math=strict_math), Progress()).graph.order()
        assert sum(isinstance(value.op, IntegerLayer) for value in values) == 3  # Depthwise sums use float32's FMA.


def test_the_report_counts_the_layers_that_stay_in_float(quantize):
    original = parse(
        """(int64[5,n] ids) => (float[5,1,n,3] y) {
            x = Gather(table, ids)
            stacked = Unsqueeze(w, first)
            states = LSTM <hidden_size = 4> (x, stacked, r)
            projected = MatMul(states, projection)
            total = ReduceSum <keepdims = 0> (projected)
            is_positive = Less(zero, total)
            y = If(is_positive) <
                then_branch = yes () => (float[] t) { t = MatMul(projected, square) },
                else_branch = no () => (float[] e) { e = Neg(projected) }>
        }""",
        table=normal(10, 6),
        w=normal(16, 6),
        r=normal(1, 16, 4),
        projection=normal(4, 3),
        square=normal(3, 3),
        first=i64([0]),
        zero=f32(0),
    )
    data = {"ids": np.arange(40).reshape(4, 5, 2) % 10}
    layers = quantize(original, data).report["layers"]
    assert [(each["operator"], each["quantized"]) for each in layers] == [
        ("Gather", False),
        ("LSTM", False),
        ("MatMul", True),
        ("MatMul", False),
    ]
    assert (layers[1]["error"], layers[3]["error"]) == (0, None)
    text = quantize(original, data, options="--max-error 0.5").out
    assert "Layers in int8: 1 of 4." in text and "because LSTM is not quantised: 1." in text
