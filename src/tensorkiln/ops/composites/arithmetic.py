"""Powers, remainders, shifts and signs."""

import operator

import numpy as np

from tensorkiln.core import symbolic
from tensorkiln.core.dtypes import F32, F64, I32, I64
from tensorkiln.graph.graph import Value
from tensorkiln.kernel import double_maths, maths
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import broadcast_shapes, with_rank

_LARGEST_UNROLLED_EXPONENT = 16
"""At most six multiplications, which are both faster than `exp(y * log(x))` and as accurate."""

_shift_left = ew.Elementwise("shift_left", np.left_shift, operator.lshift, ew.INTEGERS)
_shift_right = ew.Elementwise("shift_right", np.right_shift, operator.rshift, ew.INTEGERS)
_FLOAT_REMAINDERS = {
    dtype: ew.Elementwise("remainder", np.fmod, formula, frozenset({dtype}))
    for dtype, formula in ((F32, maths.remainder), (F64, double_maths.remainder))
}


def sign(x: Value) -> Value:
    """Zeros and NaN stay as they are."""
    return ew.where(ew.less(0, x), 1, ew.where(ew.less(x, 0), -1, x) if x.dtype.is_signed else x)


def power(x: Value, exponent: Value | float) -> Value:
    """The result has the type of `x`, whatever that of the exponent."""
    if not isinstance(exponent, Value):
        exponent = x.graph.constant(exponent)
    known = exponent.scalar
    if known is not None and abs(known) <= _LARGEST_UNROLLED_EXPONENT:
        x = with_rank(x, exponent.rank)
        if known % 1 == 0 and known >= 0:
            return _multiplied_out(x, int(known))
        if x.dtype.is_float and (known % 1 == 0 or abs(known) == 0.5):
            # The reciprocal comes first, so that no power overflows on the way to a tiny result.
            base = x if known > 0 else ew.divide(1, x)
            return ew.sqrt(base) if known % 1 else _multiplied_out(base, int(-known))
    if x.dtype.is_float:
        return ew.power(x, ew.cast(exponent, x.dtype))
    if exponent.dtype.is_float:
        return _integer_to_float_power(x, ew.cast(exponent, F64))
    return _integer_power(x, ew.cast(exponent, I64))


def _multiplied_out(x: Value, exponent: int) -> Value:
    if exponent <= 1:
        return x if exponent else full(x.graph.constant(1, x.dtype), x.shape)
    root = _multiplied_out(x, exponent // 2)
    square = ew.multiply(root, root)
    return ew.multiply(square, x) if exponent % 2 else square


def _integer_to_float_power(x: Value, exponent: Value) -> Value:
    """Truncated. A whole result, such as the root of 49, must not first come out a hair too low."""
    real = ew.multiply(ew.power(ew.cast(x, F64), exponent), 1 + 2**-50)
    is_whole = ew.equal(ew.floor(exponent), exponent)
    return ew.where(is_whole, _integer_power(x, ew.cast(exponent, I64)), ew.cast(real, x.dtype))


def _integer_power(x: Value, exponent: Value) -> Value:
    """By squaring, over six bits of the exponent. Past those, only 0, 1 and -1 do not overflow, and parity decides."""
    size = ew.absolute(exponent)
    bits = ew.minimum(size, ew.add(ew.bit_and(size, 1), 62))
    result, square = x.graph.constant(1, x.dtype), x
    for bit in range(6):
        result = ew.where(ew.equal(ew.bit_and(bits, 1 << bit), 0), result, ew.multiply(result, square))
        square = ew.multiply(square, square)
    return ew.where(ew.bit_and(ew.less(exponent, 0), ew.less(1, ew.absolute(x))), 0, result)


def remainder(a: Value, b: Value) -> Value:
    """With the sign of `a`, as in C."""
    if a.dtype in _FLOAT_REMAINDERS:
        return _FLOAT_REMAINDERS[a.dtype](a, b)
    return ew.subtract(a, ew.multiply(ew.divide(a, b), b))


def modulo(a: Value, b: Value) -> Value:
    """With the sign of `b`, as in Python."""
    sizes, divisors = a.known_sizes, b.known_sizes
    if sizes is not None and divisors is not None and a.dtype == b.dtype in (I32, I64):
        broadcast_shapes(a.graph, a.shape, b.shape)
        if all(symbolic.at_most(0, divisor) and divisor != 0 for divisor in divisors.flat):
            return a.graph.sizes(np.frompyfunc(symbolic.modulo, 2, 1)(sizes, divisors), a.dtype)
    rest = remainder(a, b)
    return ew.where(
        ew.less(b, 0),
        ew.where(ew.less(0, rest), ew.add(rest, b), rest),
        ew.where(ew.less(rest, 0), ew.add(rest, b), rest),
    )


def _shifts_everything_out(count: Value) -> Value:
    return ew.bit_or(ew.less(count, 0), ew.less_equal(8 * count.dtype.bytes, count))


def shift_left(x: Value, count: Value) -> Value:
    """A count that is negative, or not below the width, gives zero."""
    too_far = _shifts_everything_out(count)
    return ew.where(too_far, 0, _shift_left(x, ew.where(too_far, 0, count)))


def shift_right(x: Value, count: Value) -> Value:
    """A count that is negative, or not below the width, leaves only copies of the sign."""
    too_far = _shifts_everything_out(count)
    shifted = _shift_right(x, ew.where(too_far, 8 * x.dtype.bytes - 1, count))
    return shifted if x.dtype.is_signed else ew.where(too_far, 0, shifted)
