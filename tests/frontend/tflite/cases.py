"""Each operator with its options and types, as models of one node."""

import itertools
import struct
from dataclasses import dataclass, field

import numpy as np
from flatbuffers import flexbuffers

from frontend.tflite.builder import Spec, f32, fixed, flags, given, i32, i64


@dataclass
class Result:
    """An input that another operator computes."""

    kind: str
    inputs: tuple
    out: Spec | None = None


def operands(builder, inputs):
    return [builder.op(x.kind, *operands(builder, x.inputs), out=x.out) if isinstance(x, Result) else x for x in inputs]


@dataclass
class Case:
    kind: str
    inputs: tuple
    options: dict = field(default_factory=dict)
    steps: int = 0
    """By which an integer result may differ."""
    kernels: str = "BUILTIN_REF"

    def add_to(self, builder):
        results = builder.op(self.kind, *operands(builder, self.inputs), **self.options)
        return builder.give(*results if isinstance(results, list) else [results])


CASES = []


def case(kind, *inputs, steps=0, kernels="BUILTIN_REF", **options):
    CASES.append(Case(kind, inputs, options, steps, kernels))


def levels(dtype, scale, *shape, zero=-7):
    """`scale` and `zero` are those of int8. The other types cover the same numbers, and int16 symmetrically."""
    return Spec(dtype, shape, *{"int8": (scale, zero), "uint8": (scale, zero + 128), "int16": (scale / 256, 0)}[dtype])


def weights(dtype, *shape, axis=None):
    """With an axis, it has a scale for each position there."""
    if dtype == "uint8":
        return Spec(dtype, shape, 0.004, 101).constant
    scale = 0.004 if axis is None else np.linspace(0.001, 0.007, shape[axis])
    if dtype == "int4":
        return Spec(dtype, shape, 16 * scale, 0, axis or 0, (-7, 7)).constant
    return Spec("int8", shape, scale, 0, axis or 0, (-127, 127)).constant


def bias_for(x, filters, count):
    wide = x.dtype == "int16"
    return Spec("int64" if wide else "int32", (count,), x.scale * filters.scale, span=(-9000, 9000)).constant


BYTES, LEVELS, SIGNED = ("int8", "uint8"), ("int8", "uint8", "int16"), ("int8", "int16")
FUSED = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
BOOL = flags()

# Functions of one element. Quantised ones see every byte.
for kind in [
    "ABS",
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LOGISTIC",
    "NEG",
    "RELU",
    "RELU6",
    "RELU_0_TO_1",
    "RELU_N1_TO_1",
    "SIGN",
    "SIN",
    "SQUARE",
    "TANH",
]:
    case(kind, f32(5, 7).within(-8, 8))
for kind in ("LOG", "RSQRT", "SQRT"):
    case(kind, f32(5, 7).within(0.01, 9))
case("ROUND", given([-2.5, -0.5, 0.4, 0.5, 1.5, 2.5, 2.6], "float32"))
for kind in ("ABS", "NEG", "SIGN"):
    case(kind, i32(9))
case("LOGICAL_NOT", flags(9))


def every(dtype, scale, zero=-7, positive=False):
    spec, (low, high) = levels(dtype, scale, zero=zero), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.arange(spec.zero if positive else low, high + 1, 37 if dtype == "int16" else 1)
    return Spec(dtype, values.shape, spec.scale, spec.zero, values=values)


for dtype in LEVELS:
    for kind in ("RELU", "RELU_N1_TO_1", "RELU_0_TO_1") if dtype != "int16" else ("RELU",):
        case(kind, every(dtype, 0.031), out=levels(dtype, 0.017, zero=-20))
    case("RELU6", every(dtype, 0.07))
    case(
        "LOGISTIC",
        every(dtype, 0.053),
        out=Spec(dtype, (), 2.0**-15 if dtype == "int16" else 1 / 256, -128 * (dtype == "int8")),
    )
    case("TANH", every(dtype, 0.031), out=levels(dtype, 1 / 128, zero=0))
    for alpha in (0.2, -1.5):
        case("LEAKY_RELU", every(dtype, 0.031), out=levels(dtype, 0.023, zero=9), alpha=alpha)
    for approximate in (False, True):
        case("GELU", every(dtype, 0.031), out=levels(dtype, 0.023, zero=-90), approximate=approximate)
    case(
        "PRELU",
        levels(dtype, 0.03, 2, 9, 8),
        levels("int8" if dtype == "int16" else dtype, 0.01, 8).constant,
        out=levels(dtype, 0.04),
    )
# A ratio of scales that was rounded to float32 would change about one int16 result in ten thousand.
many, out = levels("int16", 0.0317, 60_000), levels("int16", 0.0419)
for kind in ("ABS", "RELU"):
    case(kind, many, out=out)
case("LEAKY_RELU", many, out=out, alpha=0.7)
case("PRELU", many, levels("int8", 0.007, 60_000), out=out)
case("MUL", many, many, out=levels("int16", 0.0719))
case("LOGISTIC", every("int16", 1 / 16), out=Spec("int16", (), 2.0**-15))
case("TANH", every("int16", 1 / 8), out=Spec("int16", (), 2.0**-15))
for dtype, scale in itertools.product(BYTES, (0.004, 0.05, 0.4)):
    case("HARD_SWISH", every(dtype, scale), out=levels(dtype, scale * 0.6, zero=-100))
for dtype in SIGNED:
    case("ABS", every(dtype, 0.03), out=levels(dtype, 0.017, zero=-128))
    case("EXP", every(dtype, 0.02), out=levels(dtype, 0.06, zero=-128))
    case("LOG", every(dtype, 0.02, positive=True), out=levels(dtype, 0.03))
    case("SQRT", every(dtype, 0.02, -128, positive=True), out=levels(dtype, 0.011, zero=-128))
    case("RSQRT", every(dtype, 0.02, -128, positive=True), out=levels(dtype, 0.021, zero=-128))
case("ELU", every("int8", 0.03), out=levels("int8", 0.02, zero=-70))
case("LEAKY_RELU", f32(5, 7), alpha=0.3)
case("GELU", f32(5, 7), approximate=False)
case("GELU", f32(5, 7), approximate=True)
case("PRELU", f32(1, 4, 5, 3), f32(1, 1, 3).constant)

# Softmax.
case("SOFTMAX", f32(2, 3, 9), beta=1.0)
case("SOFTMAX", f32(3, 9), beta=0.4)
case("LOG_SOFTMAX", f32(3, 9))
case("LOG_SOFTMAX", levels("int8", 0.03, 9, 20), out=Spec("int8", (), 1 / 16, 127), steps=1)
for scale, beta in ((0.02, 1.0), (0.3, 1.0), (0.11, 0.5)):
    case("SOFTMAX", levels("int8", scale, 40, 10), out=Spec("int8", (), 1 / 256, -128), beta=beta)
    case("SOFTMAX", levels("int16", scale, 40, 10), out=Spec("int16", (), 2.0**-15), beta=beta)
case("SOFTMAX", levels("uint8", 0.06, 9, 301), out=Spec("uint8", (), 1 / 256), beta=1.0)
case("SOFTMAX", levels("int8", 0.06, 30, 2), out=Spec("int16", (), 2.0**-16, -32768), beta=1.0)

# Arithmetic.
for kind, function in itertools.product(("ADD", "SUB", "MUL", "DIV"), FUSED):
    case(kind, f32(2, 1, 5), f32(3, 1).within(0.3, 2), fused_activation_function=function)
for kind in [
    "ADD",
    "SUB",
    "MUL",
    "DIV",
    "FLOOR_DIV",
    "FLOOR_MOD",
    "MAXIMUM",
    "MINIMUM",
    "SQUARED_DIFFERENCE",
    "BITWISE_XOR",
]:
    case(kind, i32(5, 4), given([3, -4, 7, -1]))
for kind in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
    case(kind, f32(5, 4), given([0.7, -1.3, 2, -0.4], "float32"))
case("ADD", i64(4), i64(4), fused_activation_function="RELU")
case("ATAN2", f32(9), f32(9))
case("POW", f32(9).within(0.1, 3), f32(9))
case("POW", i32(9).within(-4, 4), given([3]))
case("RIGHT_SHIFT", i32(6), given([-1, 0, 1, 3, 31, 40]))
case("ADD_N", f32(3, 4), f32(3, 4), f32(3, 4))
case("LOGICAL_AND", flags(4, 3), flags(3))
case("LOGICAL_OR", flags(4, 3), flags(3))
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, i32(9, 4).within(0, 3), i32(4).within(0, 3), out=BOOL)
    case(kind, levels("int8", 0.02, 40, 1).within(-9, 9), levels("int8", 0.04, 20, zero=3).within(-9, 9), out=BOOL)
case("LESS", f32(9), f32(9), out=BOOL)
for dtype in LEVELS:
    a, b = levels(dtype, 0.031, 40, 33), levels(dtype, 0.0073, 33, zero=40)
    for kind, function in itertools.product(("ADD", "SUB", "MUL"), ("NONE", "RELU6")):
        case(kind, a, b, out=levels(dtype, 0.04, zero=-30), fused_activation_function=function)
    case("MAXIMUM", a, a)
    case("MINIMUM", a, a)
    # For a dividend of 0 or -1, the reference shifts by more than a word, which C leaves undefined.
    dividend = a.within(a.zero + 2, a.zero + 120)
    for low in (-80, 9):
        divisor = b.within(b.zero + low, b.zero + low + 70)
        case("DIV", dividend, divisor, out=levels(dtype, 0.2), fused_activation_function="NONE")
case("ADD", levels("int8", 0.02, 9, 33), levels("int8", 0.3, 1, 33).constant, out=levels("int8", 0.3))
case(
    "ADD",
    Spec("int16", (99,), 2.0**-14),
    Spec("int16", (99,), 2.0**-12),
    out=Spec("int16", (), 2.0**-12),
    pot_scale_int16=True,
)
case(
    "SQUARED_DIFFERENCE",
    levels("int8", 0.03, 30, 9),
    levels("int8", 0.02, 9, zero=20),
    out=levels("int8", 0.1, zero=-128),
)

# Conversions.
for source, result in ((f32(9), i32()), (i64(9), f32()), (flags(9), f32()), (i32(9), BOOL), (f32(9), Spec("float16"))):
    case("CAST", source, out=result)
case("CAST", Spec("float16", (9,)), out=f32())
case("BITCAST", f32(3), out=i32())
case("BITCAST", i32(2, 3), out=Spec("uint8"))
case("BITCAST", Spec("int16", (3, 2)), out=Spec("uint32"))
case("DEQUANTIZE", Spec("float16", (9,)), out=f32())
case("DEQUANTIZE", weights("int8", 3, 4, axis=1), out=f32())
case("DEQUANTIZE", weights("int4", 3, 4), out=f32())
for dtype in LEVELS:
    case("DEQUANTIZE", every(dtype, 0.03), out=f32())
    case("QUANTIZE", given(np.arange(-700, 700) / 16, "float32"), out=levels(dtype, 0.25))
    case("QUANTIZE", f32(99), out=levels(dtype, 0.017))
for old, new in (*itertools.product(BYTES, LEVELS), ("int16", "int8"), ("int16", "int16")):
    case("QUANTIZE", every(old, 0.03), out=levels(new, 0.021, zero=5))
case("QUANTIZE", every("int8", 0.03), out=levels("uint8", 0.03))
case("QUANTIZE", f32(9, 3), out=Spec("int8", (9, 3), [0.01, 0.02, 0.04], [0, 1, -2], 1))
case("FAKE_QUANT", f32(99), min=-1.3, max=2.1, num_bits=8, narrow_range=False)
case("FAKE_QUANT", f32(99), min=0.4, max=2.1, num_bits=5, narrow_range=False)


# Layers.
def sliding(padding, down=1, across=1, function="NONE", **more):
    return {"padding": padding, "stride_h": down, "stride_w": across, "fused_activation_function": function, **more}


WINDOWS = (
    sliding("SAME"),
    sliding("SAME", 2, 3, "RELU6"),
    sliding("VALID", 1, 2, "RELU"),
    sliding("SAME", function="RELU_N1_TO_1", dilation_h_factor=2, dilation_w_factor=3),
)
for options in WINDOWS:
    case("CONV_2D", f32(2, 8, 9, 3), f32(5, 3, 2, 3).constant, f32(5).constant, **options)
    case("DEPTHWISE_CONV_2D", f32(2, 8, 9, 3), f32(1, 3, 2, 6).constant, f32(6).constant, depth_multiplier=2, **options)
case("CONV_2D", f32(1, 5, 5, 6), f32(4, 3, 3, 3), f32(4), **sliding("SAME"))
case(
    "DEPTHWISE_CONV_2D",
    f32(1, 5, 5, 1),
    f32(1, 3, 3, 4).constant,
    f32(4).constant,
    depth_multiplier=4,
    **sliding("SAME"),
)
for dtype, options in (*itertools.product(LEVELS, WINDOWS[:2]), *itertools.product(["int8"], WINDOWS[2:])):
    x, out = levels(dtype, 0.02, 2, 8, 9, 5), levels(dtype, 0.05, zero=-20)
    filters = weights(dtype, 19, 3, 2, 5, axis=0)
    case("CONV_2D", x, filters, bias_for(x, filters, 19), out=out, **options)
    filters = weights(dtype, 1, 3, 2, 10, axis=3)
    case("DEPTHWISE_CONV_2D", x, filters, bias_for(x, filters, 10), out=out, depth_multiplier=2, **options)
x = levels("int8", 0.02, 1, 9, 9, 16)
for filters in (
    weights("int8", 8, 1, 1, 16),
    weights("int8", 8, 3, 3, 4, axis=0),
    weights("int4", 8, 3, 3, 16, axis=0),
):
    case("CONV_2D", x, filters, bias_for(x, filters, 8), out=levels("int8", 0.05), **sliding("SAME"))
# Channels that are dead, that saturate, and whose scale is over one.
scales = np.array([1e-9, 3e-9, 1e-12, 0.004, 4, 2.5])
filters = Spec("int8", (6, 1, 1, 16), scales, span=(-1, 1)).constant
bias = Spec("int32", (6,), 0.02 * scales, values=[2**30, -(2**30), 2**31 - 9999, 2**28, 9, -9], role="constant")
case("CONV_2D", x, filters, bias, out=levels("int8", 0.05), **sliding("VALID"))
x, filters = levels("int16", 0.02, 1, 5, 5, 4), weights("int8", 8, 3, 3, 4, axis=0)
bias = Spec("int32", (8,), x.scale * filters.scale, span=(-9000, 9000)).constant
case("CONV_2D", x, filters, bias, out=levels("int16", 0.05), quantized_bias_type=2, **sliding("SAME"))
for images, axis in itertools.product((1, 2), (None, 0)):
    case(
        "CONV_2D",
        f32(images, 6, 7, 4).within(-1, 3),
        weights("int8", 8, 3, 3, 4, axis=axis),
        f32(8).constant,
        **WINDOWS[1],
    )
    filters = weights("int8", 1, 3, 3, 4, axis=3)
    case(
        "DEPTHWISE_CONV_2D",
        f32(images, 6, 7, 4).within(-1, 3),
        filters,
        f32(4).constant,
        depth_multiplier=1,
        **WINDOWS[axis or 1],
    )

for shape, options in (
    ((1, 8, 15, 5), sliding("SAME", 2, 3, "RELU")),
    ((1, 7, 13, 5), sliding("SAME", 2, 3)),
    ((1, 10, 6, 5), sliding("VALID", 2, 1)),
):
    case(
        "TRANSPOSE_CONV", fixed(shape), f32(5, 3, 2, 3).constant, f32(1, 4, 5, 3), f32(5).constant, out=f32(), **options
    )
case(
    "TRANSPOSE_CONV",
    fixed([1, 8, 10, 5]),
    weights("int8", 5, 3, 3, 3, axis=0),
    f32(1, 4, 5, 3),
    out=f32(),
    **sliding("SAME", 2, 2),
)
for dtype in LEVELS:
    x, filters = levels(dtype, 0.02, 1, 4, 5, 3), weights(dtype, 5, 3, 3, 3, axis=0)
    case(
        "TRANSPOSE_CONV",
        fixed([1, 8, 10, 5]),
        filters,
        x,
        bias_for(x, filters, 5),
        out=levels(dtype, 0.03),
        **sliding("SAME", 2, 2),
    )
for padding, depth in (("SAME", 8), ("VALID", 9)):
    options = sliding(padding, 1, 1, "RELU", stride_d=2)
    case("CONV_3D", f32(1, 5, 4, 6, 2), f32(3, 2, 2, 2, 3).constant, f32(3).constant, dilation_w_factor=2, **options)
    case(
        "CONV_3D_TRANSPOSE",
        fixed([1, depth, 3, 3, 3]),
        f32(3, 1, 1, 3, 2).constant,
        f32(1, 4, 3, 3, 2),
        f32(3).constant,
        out=f32(),
        **options,
    )

for keep, function in ((False, "RELU"), (True, "NONE")):
    options = {"keep_num_dims": keep, "fused_activation_function": function}
    case("FULLY_CONNECTED", f32(2, 3, 8), f32(5, 8).constant, f32(5).constant, **options)
    for dtype in LEVELS:
        x, matrix = levels(dtype, 0.02, 9, 7, 20), weights(dtype, 17, 20, axis=0 if keep else None)
        case("FULLY_CONNECTED", x, matrix, bias_for(x, matrix, 17), out=levels(dtype, 0.05), **options)
case("FULLY_CONNECTED", f32(2, 2, 4), f32(5, 8), None, keep_num_dims=False)
case(
    "FULLY_CONNECTED",
    levels("int8", 0.25, 99, 4),
    Spec("int8", (9, 4), 0.5, span=(-3, 3)).constant,
    None,
    out=levels("int8", 0.75),
)
case("FULLY_CONNECTED", levels("int8", 0.02, 5, 20), weights("int4", 6, 20, axis=0), None, out=levels("int8", 0.05))
for rows, asymmetric in itertools.product((1, 3), (False, True)):
    matrix = weights("int8", 9, 32, axis=0 if asymmetric else None)
    case("FULLY_CONNECTED", f32(rows, 32).within(-1, 3), matrix, f32(9).constant, asymmetric_quantize_inputs=asymmetric)
for first, second in itertools.product((False, True), repeat=2):
    case("BATCH_MATMUL", f32(2, 1, 4, 4), f32(3, 4, 4), adj_x=first, adj_y=second)
for dtype in SIGNED:
    case(
        "BATCH_MATMUL", levels(dtype, 0.02, 2, 9, 6), levels(dtype, 0.01, 2, 7, 6), out=levels(dtype, 0.05), adj_y=True
    )
case("BATCH_MATMUL", levels("int8", 0.02, 2, 9, 16), weights("int8", 16, 7), out=levels("int8", 0.05), adj_y=False)
case("BATCH_MATMUL", f32(2, 3, 16), weights("int8", 16, 7), asymmetric_quantize_inputs=True)

# Pools and resizing.
for options in WINDOWS[:3]:
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        case(kind, f32(2, 7, 8, 3), filter_height=3, filter_width=2, **options)
for dtype, options, kind in itertools.product(LEVELS, WINDOWS[1:3], ("AVERAGE_POOL_2D", "MAX_POOL_2D")):
    case(
        kind,
        levels(dtype, 0.06, 1, 7, 8, 9),
        filter_height=3,
        filter_width=2,
        **options | {"fused_activation_function": "NONE"},
    )
case("MAX_POOL_2D", levels("int8", 0.06, 1, 7, 8, 9), filter_height=2, filter_width=2, **WINDOWS[1])
for options in ({"align_corners": False}, {"align_corners": True}, {"half_pixel_centers": True}):
    for size in ([10, 12], [13, 4]):
        case("RESIZE_BILINEAR", f32(1, 5, 6, 2), fixed(size), **options)
        case("RESIZE_NEAREST_NEIGHBOR", levels("int8", 0.1, 1, 5, 6, 2), fixed(size), **options)
    for dtype in LEVELS:
        case("RESIZE_BILINEAR", levels(dtype, 0.1, 1, 5, 6, 3), fixed([13, 4]), steps=dtype == "uint8", **options)
case("RESIZE_NEAREST_NEIGHBOR", f32(1, 14, 3, 1), given([42, 1]), align_corners=False)

# Reductions.
for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    case(kind, f32(2, 3, 4), fixed([0, -1, 2]), keep_dims=False)
    case(kind, i32(2, 3, 4), fixed(1), keep_dims=True)
case("REDUCE_ALL", flags(9, 2), fixed([1]), keep_dims=False)
case("REDUCE_ANY", flags(9, 2), fixed([1]), keep_dims=True)
for dtype in LEVELS:
    x = levels(dtype, 0.03, 2, 7, 5, 40)
    case("MEAN", x, fixed([1, 2]), out=levels(dtype, 0.007, zero=11), keep_dims=True)
    case("MEAN", x, fixed([2]), keep_dims=False)
    case("SUM", x, fixed([1]), out=levels(dtype, 0.11), keep_dims=False)
    case("REDUCE_MAX", x, fixed([1]), keep_dims=False)
case("REDUCE_PROD", levels("int8", 0.02, 9, 2), fixed([1]), out=levels("int8", 0.05), keep_dims=False, steps=1)
case("ARG_MAX", f32(3, 9), fixed(-1), out=i64(), output_type=4)
case("ARG_MAX", levels("int8", 0.1, 30, 9).within(0, 3), fixed(1), out=i32(), output_type=2)
case("ARG_MIN", f32(3, 9), fixed([0]), out=i32(), output_type=2)
for exclusive, reverse in itertools.product((False, True), repeat=2):
    case("CUMSUM", f32(3, 5), fixed(-1), exclusive=exclusive, reverse=reverse)
case("TOPK_V2", f32(3, 9), fixed(4), out=[f32(), i32()])
case("TOPK_V2", levels("uint8", 0.1, 20).within(0, 5), given(6), out=[levels("uint8", 0.1), i32()])
case("UNIQUE", i32(20).within(0, 6), out=[i32(), i32()], idx_out_type=2)
case("BUCKETIZE", given([-5, 0, 0.5, 1, 7], "float32"), out=i32(), boundaries=[0.0, 1.0, 2.5])
case("L2_NORMALIZATION", given([[0, 0], [3, 4], [1e-8, 0]], "float32"), fused_activation_function="NONE")
for dtype in BYTES:
    case(
        "L2_NORMALIZATION",
        levels(dtype, 0.03, 30, 9),
        out=levels(dtype, 1 / 128, zero=0),
        fused_activation_function="NONE",
    )
case("LOCAL_RESPONSE_NORMALIZATION", f32(1, 2, 3, 9), radius=2, bias=1.5, alpha=0.3, beta=0.6, kernels="AUTO")

# Shapes and movement.
case("SHAPE", f32(2, 3), out=i64(), out_type=4)
case("RANK", f32(2, 3), out=i32())
case("BROADCAST_ARGS", fixed([2, 1, 3]), fixed([4, 1]))
case("BROADCAST_TO", f32(3, 1), fixed([2, 3, 4]))
case("FILL", given([2, 3]), f32(), out=f32())
case("ZEROS_LIKE", i32(2, 3))
case("RANGE", fixed(9), fixed(1), fixed(-3))
case("RANGE", given(0.5, "float32"), given(3, "float32"), given(0.75, "float32"))
case("RESHAPE", f32(2, 3, 4), fixed([4, -1]))
case("RESHAPE", levels("int8", 0.1, 2, 3, 4), given([-1, 2, 2]))
case("RESHAPE", f32(2, 3, 4), new_shape=[6, 4])
case("SQUEEZE", f32(1, 3, 1, 1), squeeze_dims=[-1, 0])
case("SQUEEZE", f32(1, 3, 1, 2), squeeze_dims=[])
case("EXPAND_DIMS", f32(2, 3), fixed(-1))
case("TRANSPOSE", f32(2, 3, 4), fixed([2, 0, -2]))
case("TILE", f32(2, 3), fixed([2, 3]))
case("REVERSE_V2", f32(2, 3, 4), fixed([-1]))
case("CONCATENATION", f32(2, 3), f32(2, 1), f32(2, 4), axis=-1)
case("CONCATENATION", levels("int8", 0.1, 2, 3), levels("int8", 0.1, 1, 3).constant, axis=0)
case("CONCATENATION", every("uint8", 0.031), every("uint8", 0.07, 9), out=levels("uint8", 0.07, zero=9), axis=0)
case("PACK", f32(2, 3), f32(2, 3), values_count=2, axis=-2)
case("UNPACK", f32(2, 3), out=[f32()] * 3, num=3, axis=-1)
case("SPLIT", fixed(-1), f32(2, 6), out=[f32()] * 3, num_splits=3)
case("SPLIT_V", f32(7, 2), fixed([2, -1, 1]), fixed(0), out=[f32()] * 3, num_splits=3)
case("SLICE", f32(4, 5), fixed([1, 2]), fixed([-1, 2]))
case("SLICE", f32(4, 5), given([1, 2]), given([2, -1]))
for starts, stops, strides, masks in (
    ([1, -4, 0], [3, 99, 6], [1, 2, 3], {"offset": False}),
    ([3, 0, -1], [0, 0, -5], [-1, -2, -1], {"begin_mask": 2, "end_mask": 2}),
    ([-1, 1], [0, 3], [1, 1], {"shrink_axis_mask": 1}),
    ([0, 0, 2], [0, 0, 3], [1, 1, 1], {"ellipsis_mask": 1, "new_axis_mask": 2, "shrink_axis_mask": 4}),
    ([1, 2, 1], [2, 2, 3], [1, 1, 1], {"offset": True}),
):
    case("STRIDED_SLICE", f32(4, 5, 6), fixed(starts), fixed(stops), fixed(strides), **masks)
case("STRIDED_SLICE", f32(4, 5), given([1, -3]), given([2, 5]), fixed([1, 2]), shrink_axis_mask=1)
case("PAD", f32(2, 3), fixed([[1, 0], [2, 3]]))
case("PAD", levels("int8", 0.1, 1, 2, 3, 2), fixed([[0, 0], [1, 0], [2, 3], [0, 1]], "int64"))
case("PADV2", f32(2, 3), given([[1, 0], [2, 3]]), f32())
case("MIRROR_PAD", f32(3, 4), fixed([[2, 1], [0, 3]]), mode="REFLECT")
case("MIRROR_PAD", f32(3, 4), fixed([[3, 1], [0, 4]]), mode="SYMMETRIC")
case("DEPTH_TO_SPACE", f32(1, 2, 3, 8), block_size=2)
case("SPACE_TO_DEPTH", f32(1, 6, 3, 2), block_size=3)
case("SPACE_TO_BATCH_ND", levels("int8", 0.1, 2, 5, 4, 2), fixed([2, 3]), fixed([[1, 0], [0, 2]]))
case("SPACE_TO_BATCH_ND", f32(2, 5, 3), fixed([2]), fixed([[1, 2]]))
case("BATCH_TO_SPACE_ND", f32(12, 3, 2, 2), fixed([2, 3]), fixed([[1, 0], [0, 2]]))
case("DILATE", f32(2, 3), fixed([2, 3]), f32())

# Indexing.
case("SELECT", flags(3), f32(3, 4), f32(3, 4), out=f32())
case("SELECT_V2", flags(4), f32(3, 1), f32(), out=f32())
case("WHERE", flags(3, 4), out=i64())
case("GATHER", f32(3, 5, 2), i32(2, 4).within(0, 4), axis=1)
case("GATHER", f32(3, 2, 5, 2), i64(3, 4).within(0, 4), axis=2, batch_dims=1)
case("GATHER", levels("int8", 0.1, 3, 5), i32(3, 4).within(0, 4), axis=-1, batch_dims=-1)
case("GATHER_ND", f32(3, 5, 2), i32(4, 2).within(0, 2))
case("EMBEDDING_LOOKUP", i32(4).within(0, 5), f32(6, 3).constant, out=f32())
case("EMBEDDING_LOOKUP", i32(4).within(0, 5), weights("int8", 6, 4), out=f32())
case("EMBEDDING_LOOKUP", i32(4).within(0, 5), weights("int4", 6, 4, axis=0), out=f32())
case("ONE_HOT", given([[0, -1], [3, 4]]), fixed(4), f32(), f32(), out=f32(), axis=1)
case("REVERSE_SEQUENCE", f32(5, 3, 2), given([5, 0, 2]), seq_dim=0, batch_dim=1)
case("SCATTER_ND", given([[1], [3], [1]]), f32(3, 2), fixed([4, 2]), out=f32())
case("SPARSE_TO_DENSE", given([[0, 1], [2, 2]]), fixed([3, 4]), f32(2), f32(), out=f32(), validate_indices=True)
case("SPARSE_TO_DENSE", given([1, 3]), fixed([5]), i32(), i32(), validate_indices=False)
case("DYNAMIC_UPDATE_SLICE", f32(4, 5, 3), f32(1, 3, 3), given([2, 4, -1]))
case("SEGMENT_SUM", f32(5, 2), given([0, 0, 1, 1, 2]), kernels="AUTO")
for name in ("MAX", "MIN", "PROD", "SUM"):
    case(f"UNSORTED_SEGMENT_{name}", f32(5, 2), given([2, 0, -1, 2, 0]), fixed(4))
case("UNSORTED_SEGMENT_PROD", fixed([2, 3, 4]), fixed([0, -1, 0]), fixed(2))
case("MATRIX_DIAG", f32(2, 3))
case("MATRIX_SET_DIAG", f32(2, 3, 4), f32(2, 3))


# Recurrent layers.
def matrix_of(kind, *shape):
    return f32(*shape).within(-0.5, 0.5).constant if kind == "float" else weights("int8", *shape)


def lstm_parameters(kind, coupled=False, peepholes=False, projected=False):
    """For 4 features and 8 cells."""
    width = 5 if projected else 8
    gates = [
        [None if coupled else each, each, each, each]
        for each in (matrix_of(kind, 8, 4), matrix_of(kind, 8, width), f32(8).constant)
    ]
    seen = [matrix_of(kind, 8) if peepholes and not (coupled and n == 0) else None for n in range(3)]
    projection = [matrix_of(kind, 5, 8), f32(5).constant] if projected else [None, None]
    return [*gates[0], *gates[1], *seen, *gates[2], *projection]


TANH = {"fused_activation_function": "TANH"}
for kind in ("float", "int8"):
    cell = [matrix_of(kind, 8, 4), matrix_of(kind, 8, 8), f32(8).constant, f32(2, 8).variable]
    case("RNN", f32(2, 4), *cell, fused_activation_function="RELU", asymmetric_quantize_inputs=True)
    case("UNIDIRECTIONAL_SEQUENCE_RNN", f32(2, 3, 4), *cell, time_major=False, **TANH)
    state = f32(2, 8).variable, f32(2, 8).variable
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", f32(2, 3, 4), *lstm_parameters(kind), *state, time_major=False, **TANH)
    filters = matrix_of(kind, 6, 4), matrix_of(kind, 6, 5), f32(3).constant, f32(2, 30).variable
    case("SVDF", f32(2, 4), *filters, rank=2, fused_activation_function="RELU")
cell = [matrix_of("float", 8, 4), matrix_of("float", 8, 8), f32(8).constant, f32(2, 8).variable]
case(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    f32(3, 2, 4),
    *cell,
    *cell,
    None,
    None,
    None,
    out=[f32(), f32()],
    time_major=True,
    **TANH,
)
parameters = *lstm_parameters("float", True, True, True), f32(2, 5).variable, f32(2, 8).variable
case("UNIDIRECTIONAL_SEQUENCE_LSTM", f32(3, 2, 4), *parameters, time_major=True, cell_clip=0.7, proj_clip=0.9, **TANH)
case("LSTM", f32(2, 4), *lstm_parameters("float", peepholes=True), *state, *[f32(8).constant] * 4, **TANH)
parameters = *lstm_parameters("float"), *lstm_parameters("float", coupled=True), *state, *state, *[None] * 9
case("BIDIRECTIONAL_SEQUENCE_LSTM", f32(3, 2, 4), *parameters, time_major=True, merge_outputs=True, **TANH)
for coupled, power in ((False, -11), (True, -13)):
    hidden, bias = levels("int8", 0.007, 2, 8), Spec("int32", (8,), 0.02 * 0.004, span=(-9000, 9000)).constant
    gates = [
        [None if coupled else each, each, each, each] for each in (weights("int8", 8, 4), weights("int8", 8, 8), bias)
    ]
    parameters = (
        *gates[0],
        *gates[1],
        *[None] * 3,
        *gates[2],
        None,
        None,
        hidden.variable,
        Spec("int16", (2, 8), 2.0**power).variable,
    )
    case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        levels("int8", 0.02, 2, 20, 4),
        *parameters,
        out=levels("int8", 0.007),
        intermediates=[f32(0)] * 4 + [levels("int8", 0.007, 0)],
        time_major=False,
        cell_clip=1.5 * coupled,
        **TANH,
    )
filters = weights("int8", 6, 4), Spec("int16", (6, 5), 2e-5).constant, Spec("int32", (3,), 4e-9).constant
case(
    "SVDF",
    levels("int8", 0.02, 2, 4),
    *filters,
    Spec("int16", (2, 30), 2e-4).variable,
    rank=2,
    fused_activation_function="RELU",
)

# Detection.
boxes, scores = f32(40, 4).within(0, 1), f32(40).within(0, 1)
for most in (5, 50):
    limits = fixed(most), given(0.3, "float32"), given(0.2, "float32")
    case("NON_MAX_SUPPRESSION_V4", boxes, scores, *limits, out=[i32(), i32()])
    case("NON_MAX_SUPPRESSION_V5", boxes, scores, *limits, given(0.1, "float32"), out=[i32(), f32(), i32()])
SSD = {
    "num_classes": 3,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.2,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
for settings in (
    {"max_classes_per_detection": 1},
    {"max_classes_per_detection": 2},
    {"max_classes_per_detection": 1, "use_regular_nms": True, "detections_per_class": 3},
):
    options = {"out": [f32()] * 4, "custom_options": flexbuffers.Dumps(SSD | settings | {"max_detections": 7})}
    case(
        "TFLite_Detection_PostProcess",
        f32(1, 90, 6),
        f32(1, 90, 4).within(0, 1),
        f32(90, 4).within(0.1, 0.9).constant,
        **options,
    )
anchors = Spec("uint8", (90, 4), 1 / 256, span=(20, 200)).constant
case(
    "TFLite_Detection_PostProcess",
    levels("uint8", 0.02, 1, 90, 4),
    Spec("uint8", (1, 90, 3), 1 / 256),
    anchors,
    **options,
)

# Only XNNPACK has MediaPipe's layers.
for padding, size, shape in ((1, 2, (1, 8, 10, 5)), (2, 3, (1, 9, 11, 5))):
    case(
        "Convolution2DTransposeBias",
        f32(1, 4, 5, 3),
        f32(5, size, size, 3).constant,
        f32(5).constant,
        out=f32(*shape),
        custom_options=struct.pack("<3i", padding, 2, 2),
        kernels="AUTO",
    )

# A Fourier transform's result is complex, so it is followed by an operator that takes a part.
for kind in ("REAL", "IMAG", "COMPLEX_ABS"):
    case(kind, Result("RFFT2D", (f32(2, 3, 9), fixed([4, 8])), Spec("complex64")), out=f32())
case("COMPLEX_ABS", Result("SQUEEZE", (Result("RFFT2D", (f32(2, 1, 5), fixed([1, 8])), Spec("complex64")),)), out=f32())
case("CAST", Result("CAST", (f32(5),), Spec("complex64")), out=f32())
