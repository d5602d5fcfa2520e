"""Quantisation, and the products and convolutions of quantised tensors."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.core.dtypes import F64, U8, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.operators.layers import conv
from tensorkiln.frontend.onnx.registry import translates, with_attributes_of
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.shaping import along_axis
from tensorkiln.ops.primitives import quantization
from tensorkiln.ops.primitives.conversions import convert, held_as, widened
from tensorkiln.ops.primitives.elementwise import add, cast, divide, multiply
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.quantization import without_zero_point
from tensorkiln.ops.primitives.reindex import reshape


def _aligned(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each position on an axis, or for each block."""
    if parameter.type.elements == 1:
        return reshape(parameter, ())
    if block:
        return quantization.spread_over_blocks(parameter, x, normalize_axis(axis, x.rank), block)
    return along_axis(parameter, x, normalize_axis(axis, x.rank))


def _by_row(parameter: Value, a: Value) -> Value:
    """A vector that goes with the left factor of a product has an element for each row."""
    return _aligned(parameter, a, -2) if parameter.rank == 1 else parameter


def _requantized(total: Value, factor: Value, zero: Value) -> Value:
    scaled = multiply(cast(total, factor.dtype), factor)
    return quantization.quantize(scaled, total.graph.constant(1, factor.dtype), zero, zero.dtype)


@translates("QuantizeLinear", 10)
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Value:
    dtype = zero.dtype if zero else output_dtype or U8
    if output_dtype not in (None, dtype):
        raise ModelError(f"output_dtype is {output_dtype}, but the zero point is {dtype}")
    precision = precision or (scale.dtype if scale.dtype.is_float and scale.dtype.bits > 8 else x.dtype)
    scale = _aligned(widened(convert(scale, precision if precision.is_float else F64)), x, axis, block_size)
    zero = zero and _aligned(widened(zero), x, axis, block_size)
    return quantization.quantize(cast(widened(x), scale.dtype), scale, zero, dtype, saturate)


@translates("DequantizeLinear", 10)
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    dtype = output_dtype or scale.dtype
    scale = _aligned(cast(widened(scale), dtype.wide), x, axis, block_size)
    zero = zero and _aligned(widened(zero), x, axis, block_size)
    return held_as(quantization.dequantize(widened(x), scale, zero), dtype)


@translates("DynamicQuantizeLinear", 11)
def quantize_dynamically(x: Value) -> Sequence[Value]:
    return quantization.quantize_dynamically(x)


@translates("MatMulInteger", 10)
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(without_zero_point(a, a_zero and _by_row(a_zero, a)), without_zero_point(b, b_zero))


@translates("QLinearMatMul", 10, "Integers only.")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero)
    b_scale = _aligned(b_scale, b, -1) if b_scale.rank == 1 else b_scale
    factor = divide(multiply(_by_row(a_scale, a), b_scale), _by_row(y_scale, total))
    return _requantized(total, factor, _by_row(y_zero, total))


@translates("ConvInteger", 10)
@with_attributes_of(conv)
def integer_conv(
    x: Value, filters: Value, x_zero: Value | None = None, filter_zero: Value | None = None, **attributes: Any
) -> Value:
    return conv(
        without_zero_point(x, x_zero and reshape(x_zero, ())),
        without_zero_point(filters, filter_zero and _aligned(filter_zero, filters, 0)),
        **attributes,
    )


@translates("QLinearConv", 10)
@with_attributes_of(conv)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    filter_scale: Value,
    filter_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    total = integer_conv(x, filters, x_zero, filter_zero, **attributes)
    total = total if bias is None else add(total, along_axis(bias, total, 1))
    factor = divide(multiply(reshape(x_scale, ()), _aligned(filter_scale, total, 1)), reshape(y_scale, ()))
    return _requantized(total, factor, reshape(y_zero, ()))
