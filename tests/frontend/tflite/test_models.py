"""What lies between the operators: ports, signatures, control flow, variables and stored weights."""

import math
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import tensorkiln as tk
from frontend.tflite import models
from frontend.tflite.builder import Builder, LiteRT, Spec, assert_agree, f32, fixed, flags, fresh_state, stepped
from frontend.tflite.cases import every, levels, weights
from property_tests import seeds
from tensorkiln import lang
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.dtypes import F64
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.refusals import listed_in
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret


def imported(builder, feed=None, **options):
    return list(interpret(import_model(bytes(builder), **options), feed or builder.feed).values())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_an_integer_network_is_exact_at_any_batch_size(dtype):
    builder = models.classifier(dtype)
    model, reference = tk.compile(bytes(builder), threads=1), LiteRT(builder)
    for batch in (1, 5):
        feed = {"image": levels(dtype, 1, batch, 12, 12, 3).drawn(builder.random)}
        assert_agree(list(model.run(feed).values()), reference(feed))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_integer_layers_use_the_integer_kernels_and_no_double_precision(dtype):
    optimized = optimize(bytes(models.classifier(dtype)), Options(), Progress())
    values = optimized.graph.order()
    assert {"integerconv", "integermatmul"} <= {value.op.name for value in values}
    assert not {"conv", "matmul"} & {value.op.name for value in values}
    assert F64 not in {value.dtype for value in values}


@pytest.mark.parametrize("target", ["host", pytest.param("x86_64-linux:sse2", marks=pytest.mark.slow)])
def test_pointwise_layers_share_the_kernel_of_the_window_after_them(target):
    builder = models.separable()
    groups = optimize(bytes(builder), Options(target=target), Progress()).groups
    assert [group.anchor.op.name for group in groups if group.anchor] == ["depthwise", "depthwise", "pool"]
    results = tk.compile(bytes(builder), target=target, threads=1).run(builder.feed)
    assert_agree(list(results.values()), LiteRT(builder)(builder.feed))


@pytest.mark.parametrize("seed", seeds(8))
def test_sums_of_bytes_are_exact_for_every_pair(seed):
    """The first seed has scales of few digits, and so exact ties."""
    random, builder = np.random.default_rng(seed), Builder()
    dtype, kind = ("int8", "uint8")[seed % 2], ("ADD", "SUB")[seed // 2 % 2]
    scales = (0.25, 0.5, 1) if seed == 0 else np.exp(random.uniform(-5, -2, 3))
    a, b, out = (levels(dtype, scale, zero=int(random.integers(-128, 128))) for scale in scales)
    every = np.arange(256) + np.iinfo(dtype).min
    operands = (Spec(dtype, at.shape, x.scale, x.zero, values=at) for x, at in ((a, every[:, None]), (b, every)))
    builder.give(builder.op(kind, *operands, out=out, fused_activation_function=("NONE", "RELU")[seed // 4 % 2]))
    assert_agree(imported(builder), LiteRT(builder)(builder.feed))


@pytest.mark.parametrize("is_own_gate", [True, False])
def test_a_gated_byte_is_one_table_if_it_is_its_own_gate(is_own_gate):
    builder = Builder()
    x, other = (builder.add(every("int8", 0.04), name) for name in "xy")
    gate = builder.op("LOGISTIC", x, out=levels("int8", 1 / 256, zero=-128))
    factor = x if is_own_gate else other
    builder.give(builder.op("MUL", factor, gate, out=levels("int8", 0.02, zero=-99), fused_activation_function="NONE"))
    names = [value.op.name for value in optimize(bytes(builder), Options(), Progress()).graph.order()]
    assert (names.count("gather"), "multiply" in names) == (1, not is_own_gate)
    assert_agree(list(tk.compile(bytes(builder)).run(builder.feed).values()), LiteRT(builder)(builder.feed))


def test_a_dynamic_range_layer_gives_litert_s_bits():
    """The last bit of a result may decide a level in the next layer, and a deep model magnifies that step."""
    builder, matrix = Builder(), weights("int8", 4, 64)
    builder.give(builder.op("FULLY_CONNECTED", f32(8000, 64), matrix, None, asymmetric_quantize_inputs=True))
    np.testing.assert_array_equal(imported(builder), LiteRT(builder)(builder.feed))


def test_a_residual_sum_takes_one_step():
    assert "weighted_sum" in {value.op.name for value in import_model(bytes(models.classifier())).order()}


def test_bytes_are_converted_only_at_the_ends_and_no_sum_is_stored():
    optimized = optimize(bytes(models.classifier()), Options(), Progress())
    names = [value.op.name for value in optimized.graph.order()]
    assert (names.count("to_unsigned"), names.count("to_signed")) == (1, 1)
    assert {group.output.dtype.bytes for group in optimized.groups} == {1}


def test_a_wake_word_model_matches_over_200_frames():
    builder = models.wake_word()
    model, reference = tk.compile(bytes(builder), threads=1), LiteRT(builder)
    assert [port.name for port in model.inputs] == ["audio", "past.first", "past.second"]
    state, heard = fresh_state(model.inputs), []
    for _ in range(200):
        heard.append(frame := builder.random.integers(-128, -60, (1, 1, 1, 8), np.int8))
        assert_agree(stepped(model.run, {"audio": frame}, state), reference({"audio": frame}))
    np.testing.assert_array_equal(state["past.first"] ^ np.int8(-128), np.concatenate(heard[-2:], 1))


def test_variables_are_state_pairs_unless_they_are_left_out_or_never_change():
    def pairs(builder, **options):
        return [(pair.input, pair.output) for pair in optimize(bytes(builder), Options(**options), Progress()).state]

    both = [("past.first", "present.first"), ("past.second", "present.second")]
    assert pairs(models.wake_word()) == pairs(models.wake_word(), state="auto") == both
    assert pairs(models.wake_word(), outputs=["present.first"]) == both[:1]
    frozen = models.with_variables(scale=fixed([2, 3], "float32"))
    frozen.give(frozen.op("MUL", f32(2), frozen.op("READ_VARIABLE", models.handle(frozen, "scale"), out=f32())))
    assert pairs(frozen) == []
    assert_agree(imported(frozen), LiteRT(frozen)(frozen.feed))


@pytest.mark.parametrize("make", [models.counting_loop, models.growing_loop, models.branching])
def test_control_flow(make):
    builder = make()
    model, reference = tk.compile(bytes(builder), threads=1), LiteRT(builder)
    state = fresh_state(model.inputs)
    for turn in range(4):
        feed = {
            name: np.array([turn != 1]) if name == "flag" else x * (turn % 3 + 1) for name, x in builder.feed.items()
        }
        feed = {name: np.asarray(x) for name, x in feed.items()}
        assert_agree(stepped(model.run, feed, state), reference(feed))


@pytest.mark.parametrize("prefix", ["", "Flex"])
def test_tensor_lists_need_no_measured_size(prefix):
    x, graph = np.arange(12, dtype=np.float32).reshape(4, 3), import_model(bytes(models.running_sums(prefix)))
    assert not graph.definitions
    assert_agree(list(interpret(graph, {"x": x}).values()), [x.cumsum(0)])


def test_a_composite_is_its_decomposition():
    main = Builder()
    inner = Builder(main)
    inner.give(inner.op("TANH", f32(3)))
    main.give(main.op("STABLEHLO_COMPOSITE", f32(3), name="odml.example", decomposition_subgraph_index=1))
    assert_agree(imported(main), [np.tanh(*main.feed.values())])


def test_ports_have_the_signatures_names_in_the_subgraphs_order():
    content = bytes(models.two_signatures())
    main, other = import_model(content), import_model(content, signature="negate")
    assert (list(main.inputs), list(main.outputs)) == (["z", "a"], ["y", "b"])
    assert interpret(other, {"x": np.ones(2, np.float32)})["negated"].tolist() == [-1, -1]
    assert list(import_model(content, outputs=["b", "t2"]).outputs) == ["b", "t2"]
    with pytest.raises(tk.ModelError, match="no signature 'x'; it has 'serving_default', 'negate'"):
        import_model(content, signature="x")
    with pytest.raises(tk.ModelError, match="only TFLite models and SavedModels have signatures"):
        import_model(b"", signature="x")


def test_names_that_are_missing_or_repeated_become_distinct():
    builder = Builder()
    y = builder.op("ADD", builder.add(f32(2), "x"), builder.add(f32(2), "x"))
    builder.subgraph.tensors[y].name = None
    graph = import_model(bytes(builder.give(y, y)))
    assert (list(graph.inputs), list(graph.outputs)) == (["x", "x_1"], ["tensor_2", "tensor_2_1"])


def test_same_padding_follows_a_dynamic_image():
    builder = Builder()
    x = builder.add(f32(1, 1, 1, 2), "x", [1, -1, -1, 2])
    options = {"padding": "SAME", "stride_h": 2, "stride_w": 3}
    y = builder.op("CONV_2D", x, f32(4, 3, 3, 2).constant, f32(4).constant, **options)
    builder.give(builder.op("AVERAGE_POOL_2D", y, filter_height=3, filter_width=2, **options))
    for size in ((9, 9), (10, 14)):
        feed = {"x": f32(1, *size, 2).drawn(builder.random)}
        assert_agree(imported(builder, feed), LiteRT(builder)(feed))


@pytest.mark.parametrize("blocks", [False, True])
def test_sparse_weights(blocks):
    builder = models.sparse(blocks)
    assert_agree(imported(builder), LiteRT(builder)(builder.feed))


def test_weights_with_a_scale_for_each_block():
    builder = Builder()
    scales, integers = np.array([[0.5, 0.25], [2, 4]], np.float16), np.arange(128).reshape(2, 64) % 15 - 7
    matrix = builder.add(Spec("int4", (2, 64), values=integers, role="constant"))
    details = schema.BlockwiseQuantizationT(builder.add(fixed(scales, "float16")), -1, 32)
    builder.subgraph.tensors[matrix].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    builder.give(builder.op("FULLY_CONNECTED", f32(3, 64), matrix, None))
    (x,) = builder.feed.values()
    assert_agree(imported(builder), [x @ (integers * scales.repeat(32, 1)).astype(np.float32).T])


def test_data_after_the_flat_buffer():
    builder = Builder()
    builder.give(builder.op("ADD", f32(2), fixed([0, 0], "float32")))
    builder.model.buffers[-1] = schema.BufferT(offset=1024, size=8)
    content = bytes(builder).ljust(1024, b"\0") + np.array([1, 2], np.float32).tobytes()
    assert_agree(imported(content, builder.feed), LiteRT(content)(builder.feed))
    with pytest.raises(tk.ModelError, match="truncated or damaged: it has data up to byte 1032, of 1031"):
        import_model(content[:-1])


def test_mediapipes_pool_and_unpool():
    builder, options = Builder(), struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    pooled = builder.op("MaxPoolingWithArgmax2D", f32(1, 4, 6, 3), out=[f32(1, 2, 3, 3)] * 2, custom_options=options)
    builder.give(pooled[0], builder.op("MaxUnpooling2D", *pooled, out=f32(1, 4, 6, 3), custom_options=options))
    assert_agree(imported(builder), LiteRT(builder, "AUTO")(builder.feed))


@pytest.mark.parametrize(
    "name",
    [
        "Acos",
        "Acosh",
        "Asin",
        "Asinh",
        "Atan",
        "Atanh",
        "Cosh",
        "Erf",
        "Erfc",
        "Expm1",
        "Log1p",
        "Sinh",
        "Softsign",
        "Tan",
    ],
)
def test_tensorflows_functions(name):
    builder = Builder()
    builder.give(builder.op(f"Flex{name}", f32(9).within(*(1, 3) if name == "Acosh" else (-0.9, 0.9))))
    function = getattr(math, name.lower(), lambda x: x / (1 + abs(x)))
    assert_agree(imported(builder), [np.vectorize(function, [np.float32])(*builder.feed.values())])


def test_random_numbers_have_their_distributions():
    builder = Builder()
    for kind in ("RANDOM_UNIFORM", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        builder.give(builder.op(kind, fixed([4000]), out=f32(), seed=0))
    builder.give(builder.op("MULTINOMIAL", fixed(np.log([[1, 3]]), "float32"), fixed(4000), out=Spec("int64"), seed=1))
    first, second, normal, classes = imported(builder)
    found = first.mean(), np.corrcoef(first, second)[0, 1], normal.mean(), normal.std(), classes.mean()
    np.testing.assert_allclose(found, [0.5, 0, 0, 1, 0.75], atol=0.05)


def test_a_tensorflow_operator_becomes_its_built_in_twin():
    """Keras's causal mask is one: LiteRT's own slice cannot add axes to booleans."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def sliced(options):
        builder, ends = Builder(), [fixed([0, 0, 1]), fixed([0, 0, 3]), fixed([1, 1, 1])]
        return builder.give(builder.op("FlexStridedSlice", flags(4, 5), *ends, custom_options=options))

    masks = {b"new_axis_mask": 1, b"end_mask": 2}
    node = b"".join(field(5, field(1, name) + field(2, bytes([3 << 3, mask]))) for name, mask in masks.items())
    builder = sliced(flexbuffers.Dumps(["StridedSlice", (field(2, b"StridedSlice") + node).decode()]))
    assert_agree(imported(builder), [next(iter(builder.feed.values()))[None, :, 1:3]])
    for damaged in (b"", flexbuffers.Dumps(["StridedSlice", node[:-3].decode()]), flexbuffers.Dumps({})):
        with pytest.raises(tk.ModelError, match="not a node of TensorFlow's"):
            imported(sliced(damaged))


def test_all_that_is_unsupported_is_listed_at_once():
    builder = models.branching("Mystery", "FlexUnique")
    builder.give(builder.op("SKIP_GRAM", builder.add(Spec("string", (1,)), "text")))
    options = {"weights_format": "SHUFFLED4x16INT8"}
    builder.give(builder.op("FULLY_CONNECTED", levels("uint8", 1, 1, 16), weights("uint8", 4, 16), None, **options))
    with pytest.raises(tk.UnsupportedError) as caught:
        import_model(bytes(builder))
    kinds = [line.split()[0] for line in listed_in(caught.value)]
    assert kinds == ["input", "output", "Mystery", "FlexUnique", "SKIP_GRAM", "FULLY_CONNECTED"]


def test_a_users_operator_takes_a_custom_ones_place():
    @lang.operator
    def scaled(x, *, factor):
        return lang.stage(lambda i: x[i] * factor)

    builder = Builder()
    builder.give(builder.op("Scaled", f32(3), custom_options=flexbuffers.Dumps({"factor": 2.0})))
    model = tk.compile(bytes(builder), operators={"Scaled": scaled}, threads=1)
    assert_agree(list(model.run(builder.feed).values()), [2 * x for x in builder.feed.values()])
