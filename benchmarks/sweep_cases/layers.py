"""Convolutions, pools, products, attention and recurrent layers."""

import numpy as np

from sweep_cases.notation import (
    BATCH,
    MAP,
    STEP,
    Free,
    byte_weights,
    floats,
    integers,
    node,
    octets,
    size_of,
    steady,
    uniform,
    weights,
)

X, SMALL = floats(*MAP), (BATCH, 64, Free(20), steady(20))
IMAGE, FILTERS, SAME = floats(*SMALL), weights(64, 64, 3, 3), {"pads": [1] * 4}
TOKENS, TIME = Free(32), Free(20)
WORDS, ROWS, MATRIX = floats(BATCH, TOKENS, 384), floats(TOKENS, 384), weights(384, 384)
BYTE_ROWS, BYTE_MATRIX, WEIGHT_STEP = octets(TOKENS, 384), byte_weights(384, 384), (0.0005, np.int8(0))
HEADS, FEATURES = floats(BATCH, 6, TOKENS, 64), weights(384)
IDS, ANGLES = integers(BATCH, TOKENS, below=512), (weights(512, 32), weights(512, 32))
HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}

CONVOLUTIONS = [
    node("Conv", IMAGE, FILTERS, **SAME),
    node("Conv pointwise", IMAGE, weights(128, 64, 1, 1)),
    node("Conv of a picture", floats(BATCH, 3, Free(64), steady(64)), weights(32, 3, 7, 7), strides=[2, 2]),
    node("Conv depthwise", X, weights(64, 1, 3, 3), group=64, **SAME),
    node("Conv in groups", IMAGE, weights(64, 8, 3, 3), group=8, **SAME),
    node("Conv dilated", IMAGE, FILTERS, dilations=[12, 12], pads=[12] * 4),
    node("Conv causal", floats(BATCH, 64, Free(200)), weights(64, 64, 7), dilations=[9], pads=[54, 0]),
    node("Conv of a volume", floats(BATCH, 16, Free(8), 12, 12), weights(16, 16, 3, 3, 3), pads=[1] * 6),
    node("ConvTranspose", IMAGE, weights(64, 32, 4, 4), strides=[2, 2], **SAME),
    node("ConvTranspose as overlap-add", floats(BATCH, 129, Free(50)), weights(129, 1, 256), strides=[64]),
    node("ConvInteger", octets(*SMALL), octets(64, 64, 3, 3).constant, **SAME),
    node("QLinearConv", octets(*SMALL), *STEP, byte_weights(64, 64, 3, 3), *WEIGHT_STEP, *STEP, **SAME),
    node("com.microsoft.FusedConv", IMAGE, FILTERS, activation="Relu", **SAME),
    node("CausalConvWithState", floats(BATCH, 384, TOKENS), weights(384, 1, 4), outputs=2, opset=27),
    node("com.microsoft.CausalConvWithState", floats(BATCH, 384, TOKENS), weights(384, 1, 4), outputs=2),
]

POOLS = [
    node("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], **SAME),
    node("MaxPool with positions", X, outputs=2, **HALVING),
    node("MaxPool of a wide window", IMAGE, kernel_shape=[13, 13], pads=[6] * 4),
    *(node(name, X, **HALVING) for name in ("AveragePool", "LpPool")),
    *(node(f"Global{name}Pool", X) for name in ("Average", "Lp", "Max")),
    node("com.microsoft.QLinearAveragePool", octets(*MAP), *STEP, *STEP, **HALVING),
    node("com.microsoft.QLinearGlobalAveragePool", octets(*MAP), *STEP, *STEP),
    *(node(f"Resize {mode}", IMAGE, None, [1.0, 1, 2, 2], mode=mode) for mode in ("nearest", "linear", "cubic")),
    node("Resize with antialiasing", X, None, [1, 1, 0.3, 0.3], mode="linear", antialias=1),
    node("Resize of a volume", floats(BATCH, 4, Free(8), 16, 16), None, [1.0, 1, 2, 2, 2], mode="linear"),
    node("Upsample", IMAGE, [1.0, 1, 2, 2], opset=9),
]

NIBBLES, BLOCKS = (octets(384, 12, 16).constant, weights(384, 12)), {"K": 384, "N": 384, "block_size": 32}
ROUTED = (ROWS, floats(TOKENS, 8))

PRODUCTS = [
    node("MatMul", WORDS, MATRIX),
    node("MatMul of one row", floats(Free(1), 1024), weights(1024, 1024)),
    node("MatMul of two inputs", HEADS, floats(BATCH, 6, 64, steady(128))),
    node("MatMul of tiny matrices", floats(Free(2000), 4, 4), floats(Free(2000), 4, 4)),
    node("Gemm", ROWS, MATRIX, FEATURES, transB=1),
    node("Einsum", HEADS, floats(BATCH, 6, steady(128), 64), equation="bhqd,bhkd->bhqk"),
    node("GroupedMatMul", ROWS, weights(8, 384, 128), integers(TOKENS, 2, below=8), opset=29),
    node("MatMulInteger", BYTE_ROWS, BYTE_MATRIX),
    node("QLinearMatMul", BYTE_ROWS, *STEP, BYTE_MATRIX, *WEIGHT_STEP, *STEP),
    node("com.microsoft.FusedGemm", ROWS, MATRIX, FEATURES, activation="Relu"),
    node("com.microsoft.FusedMatMul", WORDS, MATRIX, alpha=0.5),
    node("com.microsoft.DynamicQuantizeMatMul", WORDS, BYTE_MATRIX, *WEIGHT_STEP),
    node("com.microsoft.MatMulIntegerToFloat", BYTE_ROWS, BYTE_MATRIX, 0.05, 0.001),
    node("com.microsoft.QGemm", BYTE_ROWS, *STEP, BYTE_MATRIX, *WEIGHT_STEP, None, *STEP),
    node("com.microsoft.MatMulNBits", ROWS, *NIBBLES, **BLOCKS),
    node("com.microsoft.MatMulNBits in int8", ROWS, *NIBBLES, accuracy_level=4, **BLOCKS),
    node("com.microsoft.MatMulBnb4", ROWS, octets(384 * 192).constant, weights(384 * 12), quant_type=1, **BLOCKS),
    node(
        "com.microsoft.MoE",
        *ROUTED,
        weights(8, 256, 384),
        None,
        weights(8, 384, 128),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
    ),
    node(
        "com.microsoft.QMoE",
        *ROUTED,
        *(octets(8, 256, 192).constant, weights(8, 256), None),
        *(octets(8, 384, 64).constant, weights(8, 384)),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
    ),
]

SIX_HEADS, GATES = {"q_num_heads": 6, "kv_num_heads": 6}, uniform(BATCH, TOKENS, 6, high=0.1)
KEYS = uniform(BATCH, TOKENS, 384, low=-0.2, high=0.2)
DELTA_RULE = (WORDS, KEYS, WORDS, None, GATES.then(np.negative), GATES)
TOKEN_IDS = integers(BATCH, TOKENS, below=512, dtype=np.int32)
TABLE, BYTE_TABLE = weights(512, 384), octets(512, 384).constant

ATTENTION = [
    node("Attention", HEADS, HEADS, HEADS, is_causal=1, opset=23),
    node("com.microsoft.Attention", WORDS, weights(384, 1152), weights(1152), num_heads=6),
    node(
        "com.microsoft.QAttention",
        octets(BATCH, TOKENS, 384),
        byte_weights(384, 1152),
        weights(1152),
        0.005,
        0.001,
        num_heads=6,
    ),
    node("com.microsoft.MultiHeadAttention", WORDS, WORDS, WORDS, num_heads=6),
    node(
        "com.microsoft.GroupQueryAttention",
        *(WORDS, floats(BATCH, TOKENS, 128), floats(BATCH, TOKENS, 128), None, None),
        *(size_of(TOKENS, BATCH, dtype=np.int32).then(lambda x: x - 1), size_of(TOKENS, dtype=np.int32)),
        outputs=3,
        num_heads=6,
        kv_num_heads=2,
    ),
    node("LinearAttention", *DELTA_RULE, outputs=2, opset=27, **SIX_HEADS),
    node("com.microsoft.LinearAttention", *DELTA_RULE, outputs=2, **SIX_HEADS),
    node("RotaryEmbedding", HEADS, *ANGLES, IDS, opset=23),
    node("com.microsoft.RotaryEmbedding", WORDS, IDS, *ANGLES, interleaved=1),
    node(
        "com.microsoft.MRotaryEmbedding",
        HEADS,
        integers(3, BATCH, TOKENS, below=512),
        *ANGLES,
        mrope_section=[8, 12, 12],
    ),
    node("com.microsoft.EmbedLayerNormalization", TOKEN_IDS, None, TABLE, TABLE, None, FEATURES, FEATURES, outputs=2),
    node(
        "com.microsoft.QEmbedLayerNormalization",
        *(TOKEN_IDS, None, BYTE_TABLE, BYTE_TABLE, None, octets(384).constant, octets(384).constant, None),
        *(0.01, 0.01, None, 0.01, 0.01),
        *(np.uint8(128), np.uint8(128), None, np.uint8(128), np.uint8(128)),
        outputs=2,
    ),
]

STEPS = floats(TIME, BATCH, 128)

RECURRENT = [
    *(
        node(name, STEPS, weights(1, gates * 128, 128), weights(1, gates * 128, 128), hidden_size=128)
        for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items()
    ),
    node(
        "LSTM both ways in a batch",
        *(floats(Free(10), steady(16), 128), weights(2, 512, 128), weights(2, 512, 128)),
        hidden_size=128,
        direction="bidirectional",
    ),
    node(
        "com.microsoft.DynamicQuantizeLSTM",
        *(STEPS, byte_weights(1, 128, 512), byte_weights(1, 128, 512), *[None] * 5),
        *([0.001], np.int8([0])) * 2,
        hidden_size=128,
    ),
]

CASES = [*CONVOLUTIONS, *POOLS, *PRODUCTS, *ATTENTION, *RECURRENT]
