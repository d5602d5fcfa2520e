"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from models import assert_agrees, assert_same, i64, load, normal, one_node, onnxruntime_outputs, with_graph
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.onnx.contrib import CONTRIB_OPERATORS

BATCH, LENGTH, PAST, HEADS, SIZE = 2, 5, 3, 2, 16
WIDTH = HEADS * SIZE


def i32(values):
    return np.array(values, np.int32)


def case(name, *inputs, outputs=1, version=17, **attributes):
    """None is an input that is left out. `outputs` is a count, or has a false entry for each that is left out."""
    feed = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
    declared = [
        helper.make_tensor_value_info(port, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for port, x in feed.items()
    ]
    wanted = [f"y{n}" * used for n, used in enumerate([1] * outputs if isinstance(outputs, int) else outputs)]
    domain = next(domain for domain, known in CONTRIB_OPERATORS if known == name)
    ports = [f"x{n}" * (x is not None) for n, x in enumerate(inputs)]
    node = helper.make_node(name, ports, wanted, domain=domain, **attributes)
    results = [onnx.ValueInfoProto(name=port) for port in wanted if port]
    model = with_graph(helper.make_graph([node], "main", declared, results), version, {})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return pytest.param(model, feed, id=name)


def tokens(length=LENGTH, width=WIDTH, seed=0):
    return normal(BATCH, length, width, seed=seed)


def cache(length=PAST, heads=HEADS, seed=3):
    return normal(BATCH, heads, length, SIZE, seed=seed)


def attention(*inputs, width=3 * WIDTH, **attributes):
    return case("Attention", X, normal(WIDTH, width) / 6, normal(width), *inputs, num_heads=HEADS, **attributes)


def grouped(length, past, lengths, *more, packed=False, **attributes):
    parts = [tokens(length, 2 * WIDTH), tokens(length, seed=1), tokens(length, seed=2)]
    caches = [cache(past), cache(past, seed=4)] if past else [None, None]
    inputs = [np.concatenate(parts, 2), None, None] if packed else parts
    sizes = i32(lengths) - 1, i32(max(lengths))
    attributes |= {"num_heads": 2 * HEADS, "kv_num_heads": HEADS}
    return case("GroupQueryAttention", *inputs, *caches, *sizes, *more, outputs=3, **attributes)


X, Y, Z = (tokens(seed=seed) for seed in range(3))
A, B, C = (normal(WIDTH, seed=seed) for seed in range(3, 6))
MASK = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
IDS = i32([[3, 1, 4, 1, 5], [2, 6, 5, 3, 0]])
SCORES = normal(1, HEADS, LENGTH, LENGTH)
COS, SIN = np.cos(normal(12, SIZE // 2)), np.sin(normal(12, SIZE // 2))
IMAGE, FILTERS = normal(1, 3, 6, 6), normal(4, 3, 3, 3)
TABLES = normal(7, WIDTH), normal(8, WIDTH, seed=1)

CASES = [
    case("Gelu", X),
    case("BiasGelu", X, A),
    case("FastGelu", X),
    case("FastGelu", X, A),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=0.5),
    case("FusedMatMul", X, Y, transB=1, alpha=0.25),
    case("FusedMatMul", X, Y, transA=1),
    case("FusedMatMul", normal(4, 2, 3, 5), normal(6, 2, 3, 5), transBatchA=1, transBatchB=1, transB=1),
    case("FusedGemm", X[0], Y[0], normal(LENGTH), transB=1, beta=0.5, activation="Relu"),
    case("FusedGemm", X[0], Y[0], transA=1, activation="Selu", activation_alpha=1.5, activation_gamma=2.0),
    case("FusedConv", IMAGE, FILTERS, normal(4), normal(1, 4, 4, 4), activation="Relu"),
    case("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[-1.0, 2.0], pads=[1] * 4, strides=[2, 1]),
    case("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case("FusedConv", IMAGE, FILTERS, activation="LeakyRelu", activation_params=[0.3]),
    case("LayerNormalization", X, A, B, version=12),
    case("SimplifiedLayerNormalization", X, A, epsilon=0.1, outputs=2),
    case("SkipLayerNormalization", X, Y, A, B, C, outputs=(1, 0, 0, 1), epsilon=0.1),
    case("SkipLayerNormalization", X, Y[0], A),
    case("SkipLayerNormalization", *(x.astype(np.float16) for x in (X, Y, A, B)), outputs=(1, 0, 0, 1)),
    case("SkipSimplifiedLayerNormalization", X, Y, A, B, outputs=(1, 0, 0, 1)),
    case("EmbedLayerNormalization", IDS, MASK, *TABLES, normal(2, WIDTH), A, B, MASK, outputs=3),
    case("EmbedLayerNormalization", IDS, None, *TABLES, None, A, B, None, IDS[:1] + 1, outputs=2),
    attention(),
    attention(None, None, None, i32(0), rotary_embedding_dim=32),
    attention(MASK, scale=0.1, mask_filter_value=-2.0),
    attention(i32([5, 2]), None, SCORES),
    attention(i32([5, 4, 1, 2])),
    attention(i32(normal(BATCH, LENGTH, LENGTH) > -1)),
    attention(qkv_hidden_sizes=[WIDTH, WIDTH, 8], width=2 * WIDTH + 8),
    attention(None, np.stack([cache(), cache(seed=4)]), unidirectional=1, outputs=2),
    attention(MASK[:, ::-1].copy(), unidirectional=1),
    case("MultiHeadAttention", X, Y, Z, normal(3 * WIDTH), MASK, SCORES, num_heads=HEADS),
    case("MultiHeadAttention", X, tokens(7), tokens(7, 8), None, i32([7, 3]), num_heads=HEADS),
    case("MultiHeadAttention", X, cache(), cache(seed=4), normal(3 * WIDTH), num_heads=HEADS),
    case("MultiHeadAttention", X, Y, Z, *[None] * 3, cache(), cache(seed=4), num_heads=2, unidirectional=1, outputs=3),
    case("RotaryEmbedding", X, i64([4]), COS, SIN),
    case("RotaryEmbedding", cache(LENGTH), i64(IDS), COS, SIN, interleaved=1),
    case("RotaryEmbedding", X, i64(IDS), COS[:, :4].copy(), SIN[:, :4].copy(), num_heads=2, rotary_embedding_dim=8),
    case("RotaryEmbedding", X, i64(IDS), COS, SIN, is_packed_batching=1),
    case("MRotaryEmbedding", cache(LENGTH), i64([IDS, IDS + 1, IDS * 2]) % 12, COS, SIN, mrope_section=[4, 3, 1]),
    case(
        "MRotaryEmbedding",
        X,
        i64([IDS, IDS + 1, IDS * 2]) % 12,
        COS,
        SIN,
        mrope_section=[4, 2, 2],
        mrope_layout=1,
        num_heads=2,
    ),
    case("LinearAttentionGate", X, A, B, Y, outputs=2),
    case("GatedRMSNorm", X, A, Y, activation="sigmoid", epsilon=0.1),
    case("GatedRMSNorm", X, normal(SIZE), Y),
    case("GatedAdd", X, Y, tokens(width=1)),
    grouped(5, 0, [5, 5]),
    grouped(5, 0, [5, 5], COS, SIN, packed=True, do_rotary=1, local_window_size=2, softcap=1.5),
    grouped(5, 0, [5, 5], COS, SIN, i64(IDS), do_rotary=1),
    grouped(1, 4, [5, 5], COS, SIN, do_rotary=1, rotary_interleaved=1),
    grouped(1, 9, [6, 3], COS, SIN, do_rotary=1, scale=0.5),
    grouped(1, 4, [5, 5], COS, SIN, i64([[7], [2]]), normal(BATCH, 1, 1, 5), do_rotary=1),
]


def u8(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def steps(scale, zero):
    """The scales have no common measure, so that no result lies near a tie."""
    return np.array(scale, np.float32), np.array(zero, np.uint8)


def quantized_lstm(*scales, **attributes):
    encoding = np.abs(normal(*scales)) / 200, np.full(scales, 128, np.uint8)
    inputs = normal(5, 2, 3), u8(2, 3, 16), u8(2, 4, 16), normal(2, 32), *[None] * 4, *encoding, *encoding
    return case("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, direction="bidirectional", **attributes)


A, B, OUT = (u8(2, 3, 4, 5), *steps(0.0313, 120)), (u8(2, 3, 4, 5, seed=1), *steps(0.0171, 7)), steps(0.0437, 99)
MATRIX, WEIGHTS = (u8(3, 8), *A[1:]), (u8(8, 5, seed=1), *B[1:])
CASES += [
    case("QuantizeLinear", normal(2, 9), *OUT),
    case("DequantizeLinear", *A),
    case("QLinearAdd", *A, *B, *OUT),
    case("QLinearMul", *A, *B, *OUT),
    case("QLinearSigmoid", *A, *steps(0.00397, 0)),
    case("QLinearLeakyRelu", *A, *OUT, alpha=0.3),
    case("QLinearSoftmax", *A, *steps(1 / 256, 0), axis=2, opset=11),
    case("QLinearSoftmax", *A, *steps(1 / 256, 0), axis=-1, opset=13),
    case("QLinearGlobalAveragePool", *A, *OUT),
    case("QLinearAveragePool", *A, *OUT, kernel_shape=[2, 3], channels_last=1),
    case("QLinearAveragePool", *A, *OUT, kernel_shape=[2, 3], pads=[0, 1, 0, 1]),
    case("QLinearConcat", *OUT, *A, *B, axis=1),
    case("QGemm", *MATRIX, *WEIGHTS, i32([5, -900, 3, 70, 0]), *steps(0.237, 99), alpha=0.5),
    case("MatMulIntegerToFloat", MATRIX[0], WEIGHTS[0], A[1], B[1], A[2], B[2], normal(5)),
    case("DynamicQuantizeMatMul", normal(3, 8), *WEIGHTS, normal(5)),
    case("QLinearWhere", normal(4, 5) > 0, *A, *B, *OUT),
    case("QAttention", u8(BATCH, LENGTH, 8), u8(8, 24), normal(24), *[B[1]] * 2, MASK, A[2], A[2], num_heads=2),
    case(
        "QEmbedLayerNormalization",
        IDS,
        MASK,
        *map(u8, (7, 8, 2), [8] * 3),
        u8(8),
        u8(8),
        MASK,
        *[A[1]] * 5,
        *[A[2]] * 5,
        outputs=2,
    ),
    quantized_lstm(2),
    quantized_lstm(
        2, activations=["HardSigmoid", "Tanh", "Relu"] * 2, activation_alpha=[0.3] * 2, activation_beta=[0.4] * 2
    ),
    quantized_lstm(2, 16),
]


@pytest.mark.parametrize(("model", "feed"), CASES)
def test_agrees(model, feed):
    assert_agrees(model, feed)


def with_weights(name, x, place, *weights, **attributes):
    """`x` is the input at `place`, among constants."""
    model, feed = one_node(name, [x], weights, 21, domain="com.microsoft", **attributes)
    model.graph.node[0].input.insert(place, model.graph.node[0].input.pop(0))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feed


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_in_the_formats_of_bitsandbytes(kind):
    weights = u8(7 * 21 // 2 + 1), normal(10)
    assert_agrees(*with_weights("MatMulBnb4", normal(2, 21), 0, *weights, K=21, N=7, block_size=16, quant_type=kind))


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((u8(6, 24), normal(6, 3)), {}),
        ((u8(6, 24), normal(6, 3), u8(6, 2)), {}),
        ((u8(6, 32), normal(6, 2).astype(np.float16), u8(6, 2)), {"bits": 8}),
        ((u8(6, 40).astype(ml_dtypes.int4), normal(6, 3)), {}),
        ((u8(6, 40).astype(ml_dtypes.uint4), normal(6, 3), u8(6, 3).astype(ml_dtypes.uint4)), {"gather_axis": 1}),
        ((normal(6, 32).astype(ml_dtypes.float8_e4m3fn), normal(1, 2)), {}),
        ((normal(6, 32).astype(ml_dtypes.float4_e2m1fn), normal(6, 1)), {"block_size": 0}),
    ],
)
def test_a_table_in_blocks(weights, attributes):
    indices = i64([[5, 0, -2, 40, -41]])
    assert_agrees(*with_weights("GatherBlockQuantized", indices, 1, *weights, **{"block_size": 16} | attributes))


@pytest.mark.parametrize(
    "weights",
    [
        (u8(5, 2, 8), normal(5, 2), normal(5, 2), i32(np.arange(32) % 3 == 0)),
        (u8(0, 2, 8), normal(0), None, None, normal(5)),
    ],
    ids=["blocks by index", "left out"],
)
def test_unusual_weights_of_a_few_bits(weights):
    assert_agrees(
        *with_weights("MatMulNBits", normal(2, 32), 0, *weights, K=32, N=5, block_size=16, weight_prepacked=0)
    )


def test_every_extension_has_a_case():
    needs_constants = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}  # The first is in tests/compiler/integer.
    decoder_layers = {"CausalConvWithState", "LinearAttention", "MoE", "QMoE"}
    assert {case.id for case in CASES} | needs_constants | decoder_layers == {name for _, name in CONTRIB_OPERATORS}


@pytest.mark.parametrize(("model", "feed"), {case.id: case for case in CASES}.values())
def test_compiled(model, feed):
    assert_same(tk.compile(model, threads=1).run(feed), onnxruntime_outputs(model, feed))


def test_packed_heads_mean_the_same_as_separate_ones():
    """ONNX Runtime has these layouts only on a GPU."""
    expected = onnxruntime_outputs(*case("MultiHeadAttention", X, Y, Z, num_heads=HEADS).values)
    packed = np.stack([x.reshape(BATCH, LENGTH, HEADS, SIZE) for x in (X, Y, Z)], 3)
    for inputs in ([packed], [X, packed[:, :, :, 1:]]):
        model, feed = case("MultiHeadAttention", *inputs, num_heads=HEADS).values
        assert_same(load(model)(feed), expected)


def test_a_sequence_that_overruns_its_cache_fails_the_run():
    model, feed = grouped(1, 2, [5, 5]).values
    with pytest.raises(tk.RunError, match="does not fit its cache"):
        tk.compile(model).run(feed)


@pytest.mark.parametrize(
    ("model", "feed"), [case for case in CASES if case.id.endswith("Attention") or "Norm" in case.id]
)
def test_the_passes_find_the_attention_or_the_norm(model, feed):
    found = {value.op.name for value in optimize(model, Options(), Progress()).graph.order()}
    node = model.graph.node[0]
    if "Attention" in node.op_type:
        assert "attention" in found
    else:
        assert "normalize" in found
