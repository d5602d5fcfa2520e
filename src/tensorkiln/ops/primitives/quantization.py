"""Linear quantisation. Scales and zero points broadcast with the tensor.

Conversions between float32 and bytes are primitives, so that a pass can find the layers between them. Bytes that are
computed are always uint8: an int8 is the uint8 that is 128 more, and so is its zero point.
"""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, I8, I32, U8, Array, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import ceil_div
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.expr import Expr, Opcode, Operation, apply, constant
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.elementwise import (
    Mixed,
    add,
    cast,
    divide,
    equal,
    maximum,
    minimum,
    multiply,
    round_even,
    subtract,
    where,
)
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reindex, reshape

_WHOLE_NUMBERS = 1.5 * 2**23
"""Added to a small float32, this rounds it to even and leaves it in the low bits."""


@dataclass(frozen=True, eq=False, repr=False)
class Decoding(Mixed):
    """Of bytes, their zero point and maybe a scale. Weights stay bytes until the passes have seen their layers."""

    folds = False


def _quantized(x: Array, zero: Array, scale: Array) -> Array:
    return np.asarray(np.nan_to_num(np.rint(x / scale) + zero).clip(0, 255).astype(np.uint8))


def _quantize(x: Expr, zero: Expr, scale: Expr) -> Expr:
    offset = zero.cast(F32)
    inside = apply(Opcode.MIN, apply(Opcode.MAX, x / scale, -offset), 255 - offset)
    return ((inside + _WHOLE_NUMBERS).bitcast(I32) + zero.cast(I32)).cast(U8)


def _dequantize(x: Expr, zero: Expr, scale: Expr) -> Expr:
    match x:
        case Operation(Opcode.CAST, _, (Operation(Opcode.ADD, _, (Operation(Opcode.BITCAST, _, (rounded,)), added)),)):
            is_ours = isinstance(rounded, Operation) and rounded.operands[-1] is constant(F32, _WHOLE_NUMBERS)
            if is_ours and added is zero.cast(I32):  # The same kernel has just quantised it, so it is still a float.
                return (rounded - _WHOLE_NUMBERS) * scale
    return CENTER.formula(x, zero).cast(F32) * scale


QUANTIZE = Mixed("quantize", _quantized, _quantize, result=U8)
CENTER = Decoding("center", lambda x, z: x.astype(np.int32) - z, lambda x, z: x.cast(I32) - z.cast(I32), result=I32)
DEQUANTIZE = Decoding(
    "dequantize", lambda x, zero, scale: CENTER.meaning(x, zero).astype(np.float32) * scale, _dequantize, result=F32
)
TO_UNSIGNED = Mixed("to_unsigned", lambda x: x.view(np.uint8) ^ 128, lambda x: x.bitcast(U8) ^ 128, result=U8)
TO_SIGNED = Mixed("to_signed", lambda x: np.asarray(x ^ 128).view(np.int8), lambda x: (x ^ 128).bitcast(I8), result=I8)


def unsigned(x: Value) -> Value:
    """Bytes as uint8. An int8 becomes 128 more."""
    return x if x.dtype == U8 else x.operands[0] if x.op is TO_SIGNED else TO_UNSIGNED(x)


def signed(x: Value) -> Value:
    """The int8 that is 128 less than a uint8."""
    return TO_SIGNED(x)


def quantize(x: Value, scale: Value, zero: Value | None, dtype: DType, clips_floats: bool = True) -> Value:
    if dtype not in (U8, I8) or x.dtype != F32:
        return saturate(divide(x, scale), zero, dtype, clips_floats)
    levels = QUANTIZE(x, unsigned(zero or x.graph.constant(0, dtype)), scale)
    return levels if dtype == U8 else signed(levels)


def _decoded(x: Value, zero: Value | None, *scale: Value) -> Value:
    """In 32 bits, in which products accumulate, and scaled if there is a scale."""
    zero = zero or x.graph.constant(0, x.dtype)
    is_bytes = x.dtype in (U8, I8) and zero.dtype == x.dtype and all(each.dtype == F32 for each in scale)
    if not is_bytes or (x.data is not None and x.rank < 2):
        return _spelled_out(x, zero, *scale)
    operands = (x, zero) if x.data is not None else (unsigned(x), unsigned(zero))
    return (DEQUANTIZE if scale else CENTER)(*operands, *scale)


def _spelled_out(x: Value, zero: Value, *scale: Value) -> Value:
    """A decoding as plain arithmetic, which folds."""
    centered = subtract(cast(x, I32), cast(zero, I32))
    return multiply(cast(centered, scale[0].dtype), scale[0]) if scale else centered


def saturate(levels: Value, zero: Value | None, dtype: DType, clips_floats: bool = True) -> Value:
    """Rounds ties to even. An integer type rounds before the zero point is added, and a float type after."""
    if dtype.is_float and dtype.bits <= 8:
        # Taking off a zero keeps a negative zero, where adding one would not.
        return convert(
            levels if zero is None else subtract(levels, subtract(0, cast(zero, levels.dtype))), dtype, clips_floats
        )
    if not dtype.is_integer or dtype.bytes > 2:
        raise UnsupportedError(f"quantising to {dtype.value} is not implemented")
    rounded = round_even(levels)
    return convert(clip(rounded if zero is None else add(rounded, cast(zero, levels.dtype)), *dtype.limits), dtype)


def without_zero_point(x: Value, zero: Value | None) -> Value:
    if x.dtype.is_float:
        raise UnsupportedError("products of quantised floats are not implemented")
    return _decoded(x, zero)


def dequantize(x: Value, scale: Value, zero: Value | None) -> Value:
    if not x.dtype.is_float:
        return _decoded(x, zero, scale)
    return multiply(cast(x if zero is None else subtract(x, zero), scale.dtype), scale)


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """To uint8, over the range of the elements and zero. Returns the result, its scale and its zero point."""
    low = minimum(reshape(reduce(Reducer.MIN, x, range(x.rank)), ()), 0)
    # A NaN reaches the scale through the minimum.
    high = maximum(reshape(reduce(Reducer.MAX_NUMBER, x, range(x.rank)), ()), 0)
    scale = where(equal(high, low), 1, divide(subtract(high, low), U8.limits[1]))
    zero = saturate(subtract(0, divide(low, scale)), None, U8)
    return quantize(x, scale, zero, U8), scale, zero


def spread_over_blocks(parameter: Value, x: Value, axis: int, block: int) -> Value:
    """From one element for each block along an axis of `x`, to one for each of its elements."""
    message = f"{parameter.type} does not have an element for each block of {block} along axis {axis} of {x.type}"
    if parameter.rank != x.rank or block < 1:
        raise ModelError(message)
    for other, (own, size) in enumerate(zip(parameter.shape, x.shape, strict=True)):
        x.graph.require_equal(own, ceil_div(size, block) if other == axis else size, message)
    return reindex(parameter, x.shape, lambda *i: (*i[:axis], i[axis] // block, *i[axis + 1 :]))
