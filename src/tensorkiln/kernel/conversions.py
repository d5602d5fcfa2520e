"""Conversions between the narrow types and their wide ones, built from integer and float32 operations."""

import math
from typing import Literal, TypeAlias

from tensorkiln.core.dtypes import BF16, F32, FLOAT_FORMATS, I32, DType, FloatFormat, Specials
from tensorkiln.kernel.expr import Expr, Opcode, apply, equal, select

Rounding: TypeAlias = Literal["up", "down", "nearest"]
"""Towards a power of two. With "nearest", a tie goes up."""

_FRACTION_BITS, _BIAS = 23, 127
_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_NAN = 0x7FC0_0000
_SMALLEST_POWER = 0x0040_0000
"""The bits of 2 ** -127, which is subnormal in float32."""


def _code_of(x: Expr) -> Expr:
    return x.bitcast(x.dtype.storage).cast(I32)


def _from_code(code: Expr, dtype: DType) -> Expr:
    return code.cast(dtype.storage).bitcast(dtype)


def widen(x: Expr) -> Expr:
    """Exact. The bits above those of a type that is smaller than a byte are ignored."""
    code, unused = _code_of(x), 32 - x.dtype.bits
    if x.dtype.is_integer:
        return (code << unused >> unused if x.dtype.is_signed else code & x.dtype.limits[1]).cast(x.dtype.wide)
    if x.dtype == BF16:
        return (code << unused).bitcast(F32)
    if x.dtype == DType.F8E8M0:
        power = select(equal(code, 0), _SMALLEST_POWER, code << _FRACTION_BITS)
        return select(equal(code, 255), _NAN, power).bitcast(F32)
    layout = FLOAT_FORMATS[x.dtype]
    sign = code >> layout.magnitude_bits << 31
    value = (_decode_magnitude(code & (1 << layout.magnitude_bits) - 1, layout) | sign).bitcast(F32)
    if layout.specials == Specials.NEGATIVE_ZERO:
        return select(equal(code, 1 << layout.magnitude_bits), math.nan, value)
    return value


def _decode_magnitude(code: Expr, layout: FloatFormat) -> Expr:
    """The bits of the float32."""
    aligned = code << _FRACTION_BITS - layout.fraction_bits
    normal = aligned + (_BIAS - layout.bias << _FRACTION_BITS)
    subnormal = (code.cast(F32) * _subnormal_ulp(layout)).bitcast(I32)
    finite = select(code < 1 << layout.fraction_bits, subnormal, normal)
    if layout.specials in (Specials.IEEE, Specials.ALL_ONES):
        return select(code > layout.largest_code, aligned | _INFINITY, finite)
    return finite


def _subnormal_ulp(layout: FloatFormat) -> float:
    return 2.0 ** (1 - layout.bias - layout.fraction_bits)


def narrow_integer(x: Expr, dtype: DType) -> Expr:
    """Keeps the low bits."""
    return _from_code(x.cast(I32) & (1 << dtype.bits) - 1, dtype)


def narrow_float(x: Expr, dtype: DType, saturate: bool) -> Expr:
    """To the nearest number, and to the even one at a tie.

    What is too large gives the largest number if `saturate`, and else infinity, or NaN where there is no infinity.
    A type without NaN always saturates, and makes a zero of NaN.
    """
    layout, bits = FLOAT_FORMATS[dtype], x.bitcast(I32)
    size, sign_bit = bits & _MAGNITUDE, 1 << layout.magnitude_bits
    sign = bits >> 31 & sign_bit
    # In each format, the code after the largest number is the one that stands for an overflow.
    overflows = not saturate and layout.specials != Specials.NONE
    code = apply(Opcode.MIN, _encode_magnitude(size, layout), layout.largest_code + overflows)
    match layout.specials:
        case Specials.IEEE:
            code = select(size > _INFINITY, layout.largest_code + 1 | 1 << layout.fraction_bits - 1, code) | sign
        case Specials.ALL_ONES:
            code = select(size > _INFINITY, sign_bit - 1, code) | sign
        case Specials.NEGATIVE_ZERO:
            code = select(size > _INFINITY, sign_bit, select(equal(code, 0), code, code | sign))
        case Specials.NONE:
            code = select(size > _INFINITY, sign ^ sign_bit, code | sign)  # The zero that `ml_dtypes` chooses.
    return _from_code(code, dtype)


def _encode_magnitude(size: Expr, layout: FloatFormat) -> Expr:
    """The code for the bits of a positive float32, as if the exponent had no upper limit."""
    size, dropped = apply(Opcode.MIN, size, _INFINITY), _FRACTION_BITS - layout.fraction_bits
    rounded = size + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    if layout.bias == _BIAS:
        return rounded
    # Adding a number whose last place is one subnormal ulp rounds to such units, and counts them in its low bits.
    shifter = _subnormal_ulp(layout) * 2**_FRACTION_BITS
    subnormal = (size.bitcast(F32) + shifter).bitcast(I32) & (1 << _FRACTION_BITS) - 1
    rebias = _BIAS - layout.bias
    return select(size < rebias + 1 << _FRACTION_BITS, subnormal, rounded - (rebias << layout.fraction_bits))


def narrow_to_power_of_two(x: Expr, rounding: Rounding, saturate: bool) -> Expr:
    """The magnitude as F8E8M0. What is out of range gives the nearer end of the range if `saturate`, and else NaN."""
    size, unit = x.bitcast(I32) & _MAGNITUDE, 1 << _FRACTION_BITS
    carry = {"up": unit - 1, "down": 0, "nearest": unit // 2}[rounding]
    # Between the two lowest powers the input is subnormal, and its bits count half as much as the carry assumes.
    spread = select(size < unit, apply(Opcode.MAX, size - _SMALLEST_POWER, 0) << 1, size)
    code = apply(Opcode.MIN, spread, _INFINITY) + carry >> _FRACTION_BITS
    if saturate:
        return _from_code(select(size > _INFINITY, 255, apply(Opcode.MIN, code, 254)), DType.F8E8M0)
    return _from_code(select((size < _SMALLEST_POWER) | (size > 254 * unit), 255, code), DType.F8E8M0)
