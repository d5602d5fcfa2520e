"""Elementwise operators, reductions and norms."""

import numpy as np
from onnx import TensorProto

from sweep_cases.notation import (
    BATCH,
    HEIGHT,
    MAP,
    STEP,
    TEXT,
    TOKENS,
    WIDTH,
    Free,
    booleans,
    floats,
    graph,
    integers,
    node,
    octets,
    steady,
    uniform,
    weights,
)

X, WORDS, BYTES = floats(*MAP), floats(*TEXT), octets(*MAP)
FRACTIONS, POSITIVE = uniform(*MAP, low=0.01, high=0.99), uniform(*MAP, low=1, high=9)
INTEGERS = integers(*MAP, below=1000, dtype=np.int32).then(lambda x: x + 1)
CHANNELS, FEATURES = weights(64), weights(768)
PIXELS = floats(BATCH, Free(200), steady(200), 3)
CLASSES = floats(BATCH, 21, Free(64), steady(64))
LOGITS, LABELS = floats(TOKENS, 1000), integers(TOKENS, below=1000)

_OF_ANY_FLOAT = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh ThresholdedRelu
    com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
_OF_TWO_FLOATS = "Add Sub Mul Div Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

MAPS = [
    *(node(name, X) for name in _OF_ANY_FLOAT.split()),
    *(node(name, FRACTIONS) for name in ("Acos", "Asin", "Atanh")),
    *(node(name, POSITIVE) for name in ("Acosh", "Log", "Reciprocal", "Sqrt")),
    *(node(name, FRACTIONS, opset=29) for name in ("Expm1", "Log1p")),
    *(node(name, X, POSITIVE) for name in _OF_TWO_FLOATS.split()),
    *(node(name, booleans(*MAP), booleans(*MAP)) for name in ("And", "Or", "Xor")),
    *(node(name, INTEGERS, INTEGERS) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod", "Div of integers")),
    node("Add to each channel", X, weights(64, 1, 1)),
    node("Mul of three colours", PIXELS, weights(3)),
    node("Mul of a column and a row", floats(Free(300), 1), floats(1, steady(300))),
    node("Mod of floats", X, POSITIVE, fmod=1),
    node("Pow", POSITIVE, X),
    node("Pow by a constant", X, 3.0),
    node("Not", booleans(*MAP)),
    node("BitwiseNot", INTEGERS),
    node("BitShift", BYTES, integers(*MAP, below=8, dtype=np.uint8), direction="RIGHT"),
    node("BitCast", X, to=TensorProto.INT32, opset=26),
    node("Cast to float16", X, to=TensorProto.FLOAT16),
    node("Cast from float16", X.then(np.float16), to=TensorProto.FLOAT),
    node("Cast to int64", X, to=TensorProto.INT64),
    node("Cast from bytes", BYTES, to=TensorProto.FLOAT),
    node("CastLike", INTEGERS, 0.0),
    node("Clip", X, 0.0, 1.0),
    node("PRelu", X, weights(64, 1, 1)),
    node("Where", booleans(*MAP), X, POSITIVE),
    node("Swish", X, opset=24),
    node("SwiGLU", WORDS, WORDS, opset=28),
    node("GeGLU", WORDS, WORDS, opset=29),
    node("com.microsoft.BiasGelu", WORDS, FEATURES),
    node("com.microsoft.GatedAdd", WORDS, WORDS, floats(BATCH, TOKENS, 1)),
    node("com.microsoft.LinearAttentionGate", WORDS, FEATURES, FEATURES, WORDS, outputs=2),
    graph("Constant", "c = Constant<value_float=2.0>() y = Mul(x, c)", x=X),
]

QUANTISED = [
    *(node(f"{domain}QuantizeLinear", X, *STEP) for domain in ("", "com.microsoft.")),
    *(node(f"{domain}DequantizeLinear", BYTES, *STEP) for domain in ("", "com.microsoft.")),
    node("DynamicQuantizeLinear", WORDS, outputs=3),
    *(node(f"com.microsoft.QLinear{name}", BYTES, *STEP, BYTES, *STEP, *STEP) for name in ("Add", "Mul")),
    *(node(f"com.microsoft.QLinear{name}", BYTES, *STEP, *STEP) for name in ("LeakyRelu", "Sigmoid")),
    node("com.microsoft.QLinearWhere", booleans(*MAP), BYTES, *STEP, BYTES, *STEP, 0.07, np.uint8(100)),
    node("com.microsoft.QLinearConcat", 0.07, np.uint8(100), BYTES, *STEP, BYTES, *STEP, axis=1),
    graph(
        "ms.QLinearSoftmax",
        "y = com.microsoft.QLinearSoftmax<opset=13, axis=-1>(x, scale, zero, step, least)",
        x=octets(BATCH, 12, TOKENS, 64),
        scale=0.05,
        zero=np.uint8(128),
        step=1 / 256,
        least=np.uint8(0),
    ),
]

REDUCTIONS = [
    *(node(f"Reduce{name}", uniform(*TEXT, low=0.9, high=1.1), [-1]) for name in _REDUCTIONS.split()),
    node("ReduceMean over an image", X, [2, 3]),
    node("ReduceMean over tokens", WORDS, [1]),
    node("ReduceMax over channels", X, [1]),
    node("ReduceSum of three colours", PIXELS, [3]),
    node("ReduceSum of everything", POSITIVE),
    node("ReduceSum of all but the channels", uniform(steady(4), 64, Free(20), steady(20)), [0, 2, 3]),
    node("ArgMax", LOGITS, axis=-1),
    node("ArgMax over channels", CLASSES, axis=1),
    node("ArgMin", LOGITS, axis=-1),
    node("Hardmax", LOGITS),
    node("CumSum", WORDS, 2),
    node("CumSum over tokens", WORDS, 1),
    node("CumSum of a mask", integers(BATCH, Free(50_000), below=2), 1),
    node("CumProd", uniform(*TEXT, low=0.9, high=1.1), 2, opset=26),
    node("LogCumSumExp", floats(BATCH, TOKENS, 64), axis=1, opset=29),
    node("NegativeLogLikelihoodLoss", LOGITS, LABELS),
    node("SoftmaxCrossEntropyLoss", LOGITS, LABELS),
]

NORMS = [
    node("Softmax", floats(BATCH, 12, TOKENS, steady(128))),
    node("Softmax over channels", CLASSES, axis=1),
    node("Softmax of two classes", floats(BATCH, Free(20_000), 2)),
    node("LogSoftmax", LOGITS),
    node("LayerNormalization", WORDS, FEATURES, FEATURES),
    node("LayerNormalization of short rows", floats(BATCH, HEIGHT, WIDTH, 24), weights(24), weights(24)),
    node("RMSNormalization", WORDS, FEATURES, opset=23),
    node("SimplifiedLayerNormalization", WORDS, FEATURES),
    node("com.microsoft.SkipLayerNormalization", WORDS, WORDS, FEATURES, FEATURES),
    node("com.microsoft.SkipSimplifiedLayerNormalization", WORDS, WORDS, FEATURES),
    node("com.microsoft.GatedRMSNorm", WORDS, weights(128), WORDS),
    node("BatchNormalization", X, CHANNELS, CHANNELS, CHANNELS, np.ones(64)),
    node("InstanceNormalization", X, CHANNELS, CHANNELS),
    node("GroupNormalization", X, CHANNELS, CHANNELS, num_groups=8),
    node("MeanVarianceNormalization", X),
    node("LpNormalization", WORDS),
    node("LRN", X, size=5),
]

CASES = [*MAPS, *QUANTISED, *REDUCTIONS, *NORMS]
