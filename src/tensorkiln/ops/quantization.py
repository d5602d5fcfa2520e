"""Linear quantisation as plain arithmetic. Scales and zero points broadcast with the tensor."""

from tensorkiln.core.dtypes import I32, U8, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import ceil_div
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.activations import clip
from tensorkiln.ops.conversions import convert
from tensorkiln.ops.elementwise import add, cast, divide, equal, maximum, minimum, multiply, round_even, subtract, where
from tensorkiln.ops.reduce import reduce
from tensorkiln.ops.reindex import reindex, reshape


def saturate(steps: Value, zero: Value | None, dtype: DType, clips_floats: bool = True) -> Value:
    """Rounds ties to even. An integer type rounds before the zero point is added, and a float type after."""
    if dtype.is_float and dtype.bits <= 8:
        # Taking off a zero keeps a negative zero, where adding one would not.
        return convert(
            steps if zero is None else subtract(steps, subtract(0, cast(zero, steps.dtype))), dtype, clips_floats
        )
    if not dtype.is_integer or dtype.bytes > 2:
        raise UnsupportedError(f"quantising to {dtype.value} is not implemented")
    rounded = round_even(steps)
    return convert(clip(rounded if zero is None else add(rounded, cast(zero, steps.dtype)), *dtype.limits), dtype)


def without_zero_point(x: Value, zero: Value | None) -> Value:
    """In 32 bits, in which products accumulate."""
    if x.dtype.is_float:
        raise UnsupportedError("products of quantised floats are not implemented")
    return cast(x, I32) if zero is None else subtract(cast(x, I32), cast(zero, I32))


def dequantize(x: Value, scale: Value, zero: Value | None) -> Value:
    if not x.dtype.is_float:
        x = without_zero_point(x, zero)
    elif zero is not None:
        x = subtract(x, zero)
    return multiply(cast(x, scale.dtype), scale)


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """To uint8, over the range of the elements and zero. Returns the result, its scale and its zero point."""
    low = minimum(reshape(reduce(Reducer.MIN, x, range(x.rank)), ()), 0)
    high = maximum(reshape(reduce(Reducer.MAX, x, range(x.rank)), ()), 0)
    scale = where(equal(high, low), 1, divide(subtract(high, low), U8.limits[1]))
    zero = saturate(subtract(0, divide(low, scale)), None, U8)
    return saturate(divide(x, scale), zero, U8), scale, zero


def spread_over_blocks(parameter: Value, x: Value, axis: int, block: int) -> Value:
    """From one element for each block along an axis of `x`, to one for each of its elements."""
    message = f"{parameter.type} does not have an element for each block of {block} along axis {axis} of {x.type}"
    if parameter.rank != x.rank or block < 1:
        raise ModelError(message)
    for other, (own, size) in enumerate(zip(parameter.shape, x.shape, strict=True)):
        x.graph.require_equal(own, ceil_div(size, block) if other == axis else size, message)
    return reindex(parameter, x.shape, lambda *i: (*i[:axis], i[axis] // block, *i[axis + 1 :]))
