"""The quantised operators that ONNX Runtime adds to the standard's."""

from collections.abc import Callable, Sequence

from tensorkiln.core.dtypes import F32
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import product
from tensorkiln.frontend.onnx.contrib.fused import embed_layer_norm, plus
from tensorkiln.frontend.onnx.operators import quantized
from tensorkiln.frontend.onnx.operators.layers import AutoPad, average_pool
from tensorkiln.frontend.onnx.registry import Ints, contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import activations
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import quantization
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reduce import mean, softmax
from tensorkiln.ops.primitives.reindex import move_axis, reshape, transpose

Zero = Value | None

contrib("QuantizeLinear")(quantized.quantize)
contrib("DequantizeLinear")(quantized.dequantize)


def _around(apply: Callable[[Value], Value], x: Value, scale: Value, zero: Zero, y_scale: Value, y_zero: Zero) -> Value:
    return _encoded(apply(quantized.dequantize(x, scale, zero)), y_scale, y_zero, x)


def _encoded(y: Value, scale: Value, zero: Zero, like: Value) -> Value:
    return quantized.quantize(y, scale, zero or y.graph.constant(0, like.dtype))


def _binary(apply: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def translate(
        a: Value, a_scale: Value, a_zero: Zero, b: Value, b_scale: Value, b_zero: Zero, scale: Value, zero: Zero = None
    ) -> Value:
        return _around(lambda x: apply(x, quantized.dequantize(b, b_scale, b_zero)), a, a_scale, a_zero, scale, zero)

    return translate


contrib("QLinearAdd")(_binary(ew.add))
contrib("QLinearMul")(_binary(ew.multiply))


@contrib("QLinearSigmoid")
def sigmoid(x: Value, scale: Value, zero: Zero, y_scale: Value, y_zero: Zero = None) -> Value:
    return _around(ew.sigmoid, x, scale, zero, y_scale, y_zero)


@contrib("QLinearLeakyRelu")
def leaky_relu(
    x: Value, scale: Value, zero: Zero, y_scale: Value, y_zero: Zero = None, *, alpha: float = 0.01
) -> Value:
    return _around(lambda y: activations.leaky_relu(y, alpha), x, scale, zero, y_scale, y_zero)


@contrib("QLinearSoftmax")
def quantized_softmax(
    x: Value, scale: Value, zero: Zero, y_scale: Value, y_zero: Zero, *, axis: int = -1, opset: int = 13
) -> Value:
    along = normalize_axis(axis, x.rank)
    shape = x.shape if opset >= 13 else (*x.shape[:along], product(x.shape[along:]))
    return _around(lambda y: reshape(softmax(reshape(y, shape), along), x.shape), x, scale, zero, y_scale, y_zero)


@contrib("QLinearGlobalAveragePool")
def global_average(
    x: Value, scale: Value, zero: Zero, y_scale: Value, y_zero: Zero, *, channels_last: bool = False
) -> Value:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    level = mean(ew.cast(x, F32), space)  # Decoded once, and not for each pixel.
    level = ew.subtract(level, reshape(ew.cast(zero, F32), ())) if zero else level
    return _encoded(ew.multiply(level, reshape(scale, ())), y_scale, y_zero, x)


@contrib("QLinearAveragePool")
def quantized_average_pool(
    x: Value,
    scale: Value,
    zero: Zero,
    y_scale: Value,
    y_zero: Zero = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    channels = -1 if channels_last else 1
    pooled = average_pool(
        move_axis(quantized.dequantize(x, scale, zero), channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _encoded(move_axis(pooled, 1, channels), y_scale, y_zero, x)


@contrib("QLinearConcat")
def quantized_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each part needs a tensor, a scale and a zero point")
    parts = [quantized.dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantized.quantize(concat(parts, normalize_axis(axis, parts[0].rank)), scale, zero)


@contrib("QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Zero,
    b: Value,
    b_scale: Value,
    b_zero: Zero,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    a, b = (transpose(x, (1, 0)) if flipped else x for x, flipped in ((a, transA), (b, transB)))
    total = ew.cast(plus(quantized.integer_matmul(a, b, a_zero, b_zero), bias), F32)
    y = ew.multiply(total, ew.multiply(ew.multiply(a_scale, b_scale), alpha))
    return y if scale is None else _encoded(y, scale, zero, a)


@contrib("MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Value | None = None,
) -> Value:
    total = ew.cast(quantized.integer_matmul(a, b, a_zero, b_zero), a_scale.dtype)
    return plus(ew.multiply(total, ew.multiply(a_scale, b_scale)), bias)


@contrib("DynamicQuantizeMatMul")
def dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Zero = None, bias: Value | None = None) -> Value:
    integers, scale, zero = quantization.quantize_dynamically(a)
    return integer_matmul_to_float(integers, b, scale, b_scale, zero, b_zero, bias)


@contrib("QLinearWhere")
def quantized_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Zero,
    b: Value,
    b_scale: Value,
    b_zero: Zero,
    scale: Value,
    zero: Zero,
) -> Value:
    other = quantized.dequantize(b, b_scale, b_zero)
    return _around(lambda x: ew.where(condition, x, other), a, a_scale, a_zero, scale, zero)


@contrib("QEmbedLayerNormalization")
def quantized_embedding(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    word_scale: Value,
    place_scale: Value,
    segment_scale: Value | None,
    scale_scale: Value,
    shift_scale: Value,
    word_zero: Zero = None,
    place_zero: Zero = None,
    segment_zero: Zero = None,
    scale_zero: Zero = None,
    shift_zero: Zero = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    decode = quantized.dequantize
    words, places = decode(words, word_scale, word_zero), decode(places, place_scale, place_zero)
    segments = segments and segment_scale and decode(segments, segment_scale, segment_zero)
    scale, shift = decode(scale, scale_scale, scale_zero), decode(shift, shift_scale, shift_zero)
    return embed_layer_norm(ids, segment_ids, words, places, segments, scale, shift, mask, epsilon=epsilon)[:2]
