"""Fixed-point arithmetic on int32, as gemmlowp defines it.

A Qn number has a sign, n integer bits, and fractional ones up to 32 bits in all, or up to 16 where that is said.
Everything is built from graph values, so the same function folds into a table or runs in a kernel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import F64, I16, I32, I64, Array, DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites import arithmetic
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.quantization import CENTER
from tensorkiln.ops.primitives.rescaling import CENTER_AND_RESCALE, RESCALE

ALMOST_ONE = (1 << 31) - 1
"""The largest Q0 number."""
_LONGEST_FUSED_SHIFT = 29
"""With a longer one, the addend of `RESCALE` could overflow."""


@dataclass(frozen=True)
class Multiplier:
    """`2^left * significand / 2^31 / 2^right`. Each is one number, or one for each position on the last axis."""

    significand: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, number: ArrayLike) -> Multiplier:
        real = np.asarray(number, np.float64)
        if not ((real >= 0) & (real < 2.0**30)).all():
            raise UnsupportedError("the ratio of its scales must be from 0 to 2^30")
        fraction, exponent = np.frexp(real)
        significand = np.floor(fraction * 2.0**31 + 0.5).astype(np.int64)
        carry = significand >> 31
        is_kept = exponent + carry >= -31
        return cls.normal((significand >> carry) * is_kept, (exponent + carry) * is_kept)

    @classmethod
    def between(cls, new: ArrayLike, *factors: ArrayLike) -> Multiplier:
        """From the scale that is the product of the factors to a new one. LiteRT divides them in float64."""
        return cls.of(math.prod(np.asarray(each, np.float64) for each in factors) / np.asarray(new, np.float64))

    @classmethod
    def normal(cls, significand: ArrayLike, exponent: ArrayLike) -> Multiplier:
        power = np.asarray(exponent, np.int64)
        return cls(np.asarray(significand, np.int64), np.maximum(power, 0), np.maximum(-power, 0))

    @property
    def exponent(self) -> Array:
        return np.asarray(self.left - self.right)


def parameter(graph: Graph, numbers: ArrayLike, dtype: DType = I32) -> Value:
    """A scalar where the numbers are all equal, which a kernel need not load."""
    array = np.asarray(numbers).astype(dtype.numpy)
    return graph.constant(array.flat[0] if array.size and (array == array.flat[0]).all() else array, dtype)


def shift_left(x: Value, count: Value | ArrayLike) -> Value:
    return arithmetic.shift_left(x, _like(x, count))


def shift_right(x: Value, count: Value | ArrayLike) -> Value:
    return arithmetic.shift_right(x, _like(x, count))


def _like(x: Value, number: Value | ArrayLike) -> Value:
    return ew.cast(number, x.dtype) if isinstance(number, Value) else parameter(x.graph, number, x.dtype)


def product(a: Value, b: Value | ArrayLike, bits: int = 32) -> Value:
    """Of a Qm and a Qn number, as Q(m + n), with ties upwards. They must not both be the lowest number."""
    wide = ew.cast(a, I64 if bits > 16 else I32)
    return ew.cast(shift_right(ew.add(ew.multiply(wide, _like(wide, b)), 1 << bits - 2), bits - 1), I32)


def rounding_shift(x: Value, count: Value | ArrayLike) -> Value:
    """`x / 2^count` with ties away from zero. With one bit left to shift out, the half cannot overflow."""
    count = _like(x, count)
    halves = shift_right(ew.add(x, shift_right(x, x.dtype.bits - 1)), ew.subtract(count, 1))
    return ew.where(ew.less(0, count), ew.subtract(halves, shift_right(halves, 1)), x)


def saturating_shift(x: Value, count: int, dtype: DType = I32) -> Value:
    """`x * 2^count`, or the nearer limit of the type."""
    wide = ew.cast(x, I64 if dtype.bits + count > 32 else I32)
    return ew.cast(clip(shift_left(wide, count), *dtype.limits), I32)


def round_away(x: Value) -> Value:
    """A float as an int32, with ties away from zero. A whole half would also carry the number just below one."""
    almost_half = float(np.nextafter(x.dtype.numpy.type(0.5), x.dtype.numpy.type(0)))
    return ew.cast(ew.add(x, ew.where(ew.less(x, 0), x.graph.constant(-almost_half, x.dtype), almost_half)), I32)


def rescale(
    x: Value, by: Multiplier, largest: ArrayLike = ALMOST_ONE, plus: ArrayLike = 0, clamps_negatives: bool = False
) -> Value:
    """`x * by + plus`. No magnitude in `x` exceeds `largest`.

    With `clamps_negatives` the caller raises every negative product to zero, so their rounding does not matter.
    """
    graph, shift = x.graph, by.right + 1
    has_room = np.asarray(largest, np.float64) * 2.0 ** (by.left + 2) < 2.0**31
    if not (has_room.all() and by.right.max() <= _LONGEST_FUSED_SHIFT):
        return _plus(rounding_shift(product(shift_left(x, by.left), by.significand), by.right), plus)
    addend, raised = 1 + (by.right > 0) * (1 << by.right), np.asarray(plus, np.int64) << shift
    is_merged = bool((np.abs(raised) + addend < 1 << 30).all())
    borrow = -2 * (by.right > 0) * (not clamps_negatives)
    numbers = 4 << by.left, by.significand, addend + raised * is_merged, borrow, shift
    operands = [parameter(graph, each) for each in numbers]
    result = CENTER_AND_RESCALE(*x.operands, *operands) if x.op is CENTER else RESCALE(x, *operands)
    return result if is_merged else _plus(result, plus)


def _plus(x: Value, numbers: ArrayLike) -> Value:
    return ew.add(x, _like(x, numbers)) if np.any(numbers) else x


def rescale_by_values(x: Value, significand: Value, exponent: Value) -> Value:
    """`rescale`, by a multiplier that only a run knows."""
    raised = shift_left(x, ew.maximum(exponent, 0))
    return rounding_shift(product(raised, significand), ew.maximum(ew.negate(exponent), 0))


def rescale_wide(x: Value, by: Multiplier) -> Value:
    """For the int64 sums of 16-bit layers: only 15 bits of the significand count, and it rounds once, upwards."""
    short, shift = np.minimum((by.significand + (1 << 15)) >> 16, 0x7FFF), np.maximum(15 - by.exponent, 1)
    return shift_right(ew.add(ew.multiply(x, _like(x, short)), _like(x, 1 << shift - 1)), shift)


def nearest_product(x: Value, real: Array, largest: ArrayLike) -> Value:
    """The int64 nearest to `x * real` in float64, with ties away from zero. It needs no floats if `x` has 32 bits."""
    fraction, exponent = np.frexp(real)
    if np.max(largest) >= 1 << 32 or exponent.max() > 30:
        scaled = ew.multiply(ew.cast(x, F64), parameter(x.graph, real, F64))
        return ew.cast(round_away(clip(scaled, -ALMOST_ONE, ALMOST_ONE - 1)), I64)
    # Half a unit in the last place lifts onto a tie the products that float64 would round onto it.
    significand = ((fraction * 2.0**62).astype(np.int64) + (1 << 8)) * (exponent > -32)
    wide, shift = ew.cast(x, I64), np.minimum(31 - exponent, 62)
    size = ew.absolute(wide)
    high, low = (ew.multiply(size, _like(size, part)) for part in divmod(significand, 1 << 31))
    rounded = shift_right(ew.add(shift_right(ew.add(high, shift_right(low, 31)), shift - 1), 1), 1)
    return ew.where(ew.less(wide, 0), ew.negate(rounded), rounded)


def bit_length(x: Value) -> Value:
    """Of an int32 that is not negative."""
    length = x.graph.constant(0, I32)
    for step in (16, 8, 4, 2, 1):
        longer = ew.add(length, step)
        length = ew.where(ew.less(0, shift_right(x, ew.subtract(longer, 1))), longer, length)
    return length


def _fixed(number: float, integer_bits: int = 0, bits: int = 32) -> int:
    return round(math.ldexp(number, bits - 1 - integer_bits))


def exp_of_negative(x: Value, integer_bits: int, bits: int = 32) -> Value:
    """As Q0. A Taylor series around -1/8 covers a quarter, and each higher bit is a constant factor."""
    times, fixed, almost_one = partial(product, bits=bits), partial(_fixed, bits=bits), (1 << bits - 1) - 1
    quarter = fixed(1 / 4, integer_bits)
    fraction = ew.subtract(ew.bit_and(x, quarter - 1), quarter)
    t = ew.add(shift_left(fraction, integer_bits), fixed(1 / 8))
    square = times(t, t)
    higher = ew.add(rounding_shift(times(square, square), 2), times(square, t))
    series = ew.add(t, rounding_shift(ew.add(times(higher, fixed(1 / 3)), square), 1))
    center = fixed(math.exp(-1 / 8))
    result, rest = ew.minimum(ew.add(times(series, center), center), almost_one), ew.subtract(fraction, x)
    for power in range(-2, integer_bits):
        is_clear = ew.equal(ew.bit_and(rest, fixed(2.0**power, integer_bits)), 0)
        result = ew.where(is_clear, result, times(result, fixed(math.exp(-(2.0**power)))))
    return ew.where(ew.equal(x, 0), almost_one, result)


def _inverse(x: Value, bits: int) -> Value:
    """From a Q0 number of at least 1/2 to Q2, by three of Newton's steps."""
    times, fixed = partial(product, bits=bits), partial(_fixed, integer_bits=2, bits=bits)
    estimate = ew.add(times(x, fixed(-32 / 17)), fixed(48 / 17))
    for _ in range(3):
        estimate = ew.add(estimate, shift_left(times(estimate, ew.subtract(fixed(1), times(x, estimate))), 2))
    return estimate


def reciprocal(x: Value) -> tuple[Value, Value]:
    """`2^(length - 1) / x` as Q0, and that length of a positive `x` in bits."""
    length = bit_length(x)
    return saturating_shift(_inverse(shift_left(x, ew.subtract(31, length)), 32), 1), length


def _twice_sigmoid(x: Value, integer_bits: int) -> Value:
    """Of the magnitude, in 16 bits and Q2."""
    exponential = exp_of_negative(ew.negate(ew.absolute(x)), integer_bits, 16)
    return _inverse(shift_right(ew.add(exponential, 1 << 15), 1), 16)


def sigmoid16(x: Value, integer_bits: int) -> Value:
    """As Q0, in 16 bits."""
    upper = saturating_shift(_twice_sigmoid(x, integer_bits), 1, I16)
    return ew.where(ew.equal(x, 0), 1 << 14, ew.where(ew.less(x, 0), ew.subtract(I16.limits[1], upper), upper))


def tanh16(x: Value, integer_bits: int) -> Value:
    """As Q0, in 16 bits."""
    upper = saturating_shift(ew.subtract(_twice_sigmoid(x, integer_bits + 1), _fixed(1, 2, 16)), 2, I16)
    return ew.multiply(upper, arithmetic.sign(x))


def inverse_root(x: Value) -> tuple[Value, Value]:
    """`1 / sqrt(x)` as a significand and an exponent, by five of Newton's steps in Q3. Below 2 it is almost 1."""
    pairs = shift_right(ew.subtract(29, bit_length(x)), 1)
    raised = shift_left(x, ew.multiply(ew.maximum(pairs, 0), 2))
    half = rounding_shift(shift_right(raised, ew.subtract(1, ew.multiply(ew.minimum(pairs, 0), 2))), 1)
    estimate = x.graph.constant(_fixed(1, 3), I32)
    for _ in range(5):
        cube = saturating_shift(product(product(estimate, estimate), estimate), 6)
        estimate = saturating_shift(ew.subtract(product(estimate, _fixed(1.5, 3)), product(half, cube)), 3)
    exponent, is_small = ew.subtract(pairs, 11), ew.less(x, 2)
    significand = shift_left(product(estimate, _fixed(0.5**0.5)), ew.maximum(exponent, 0))
    return ew.where(is_small, ALMOST_ONE, significand), ew.where(is_small, 0, ew.minimum(exponent, 0))
