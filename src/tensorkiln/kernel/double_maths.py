"""The transcendental functions in float64, with no branches and no tables in memory.

They are plain series, since speed matters less here than in float32. All follow C at NaN, infinities and signed
zeros. None relies on a fused multiply-add: where a product must be exact, its factors are short enough.
"""

import math
from functools import cache

from tensorkiln.core.dtypes import F64, I64
from tensorkiln.kernel.expr import Expr, Opcode, apply, constant, equal, fma, select
from tensorkiln.kernel.maths import (
    absolute,
    capped,
    clamped,
    exponent_and_fraction,
    flipped,
    log_or_special,
    nearest_exponent,
    polynomial,
    power_from_magnitude,
    remainder_from_magnitude,
    round_even,
    sign_bit,
    times_two_to_the,
    whole_and_exponent,
)

_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
"""So short that its product with an exponent is exact."""
_LN2_LOW = 1.9082149292705877e-10

# Each series ends where its next term is below 2 ** -57 of the result.
_EXPM1_TAIL = [1 / math.factorial(k) for k in range(2, 14)]  # |r| <= ln(2) / 2
_ATANH_TAIL = [2 / (2 * k + 1) for k in range(1, 13)]  # |s| <= 0.172, with two more terms for `power`
_SINE_TAIL = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]  # |a| <= pi / 4
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
_ERF_SEAM = 2.0
_ERF_SERIES = [2**k / math.prod(range(1, 2 * k + 2, 2)) for k in range(32)]
_ERFC_LEVELS = 24

_PIECE_BITS = 26
"""Such a piece times either half of a float64 is exact."""
_BRACKET_BITS, _BRACKETS = 128, 8
_PIECES = 11
"""286 bits: 180 that only reach whole turns for the largest number of a bracket, and 106 for the fraction."""


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """The first 26 bits, and the other 27."""
    high = (x.bitcast(I64) & -(1 << 27)).bitcast(F64)
    return high, x - high


def sum_and_error(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _reduced_exp(x: Expr, correction: Expr | float = 0) -> tuple[Expr, Expr]:
    """`(n, p)` with `exp(x + correction) == 2 ** n * (1 + p)`."""
    n, _ = nearest_exponent(x, 1 / math.log(2))
    r = fma(n, -_LN2_HIGH, x) + fma(n, -_LN2_LOW, correction)
    return n, fma(r * r, polynomial(r, _EXPM1_TAIL), r)


def exp(x: Expr) -> Expr:
    """Within 1.5 ulp."""
    n, p = _reduced_exp(clamped(x, -746, 710))
    return times_two_to_the(p + 1, n)


def sigmoid(x: Expr) -> Expr:
    """Within 3 ulp."""
    small = exp(-absolute(x))
    return select(x < 0, small, 1) / (small + 1)


def tanh(x: Expr) -> Expr:
    """Within 3 ulp."""
    n, p = _reduced_exp(capped(absolute(x), 20) * 2)
    _, scale = nearest_exponent(n, 1)
    excess = fma(scale, p, scale - 1)
    return flipped(excess / (excess + 2), sign_bit(x))


def log(x: Expr) -> Expr:
    """Within 1.5 ulp."""
    exponent, f = exponent_and_fraction(x)
    s = f / (f + 2)
    near_one = fma(s, fma(s * s, polynomial(s * s, _ATANH_TAIL), -f), f)
    return log_or_special(x, fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, near_one)))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a positive finite number as a sum of two floats, good to about 58 bits."""
    exponent, f = exponent_and_fraction(x)
    s = f / (f + 2)
    (s_high, _), (divisor_high, _) = _halves(s), _halves(f + 2)
    s_low = (f - s_high * divisor_high - s_high * (f - (divisor_high - 2))) / (f + 2)
    tail = fma(s * s * s, polynomial(s * s, _ATANH_TAIL), fma(exponent, _LN2_LOW, s_low * 2))
    head, error = sum_and_error(exponent * _LN2_HIGH, s_high * 2)
    return sum_and_error(head, error + tail)


def power(x: Expr, y: Expr) -> Expr:
    """C's `pow`, within `1.5 + |y log x| / 12` ulp."""
    size = absolute(x)
    logarithm, error = _long_log(size)
    (log_high, log_low), (y_high, y_low) = _halves(logarithm), _halves(y)
    product, correction = sum_and_error(y_high * log_high, fma(y, log_low + error, y_low * log_high))
    rough = y * log_or_special(size, logarithm)
    is_in_range = absolute(rough) < 750
    n, p = _reduced_exp(select(is_in_range, product, clamped(rough, -750, 750)), select(is_in_range, correction, 0))
    return power_from_magnitude(x, y, times_two_to_the(p + 1, n))


def erf(x: Expr) -> Expr:
    """Within 8 ulp. A series of positive terms up to the seam, and the continued fraction for `1 - erf` beyond."""
    size = capped(absolute(x), 6)
    square = size * size
    weight = size * (2 / math.sqrt(math.pi) * exp(-square))
    fraction = fma(square, 2, 4 * _ERFC_LEVELS + 1)
    for k in range(_ERFC_LEVELS, 0, -1):
        fraction = fma(square, 2, 4 * k - 3) - 2 * k * (2 * k - 1) / fraction
    near = capped(square, _ERF_SEAM**2)
    return flipped(select(size < _ERF_SEAM, weight * polynomial(near, _ERF_SERIES), 1 - weight / fraction), sign_bit(x))


def _gated(x: Expr, gate: Expr) -> Expr:
    """Both gates are zero below -40, where an infinite `x` would make NaN of that."""
    return apply(Opcode.MAX, -40, x) * gate


def gelu(x: Expr) -> Expr:
    """Within `1e-15 * |x|`."""
    return _gated(x, fma(erf(x * math.sqrt(0.5)), 0.5, 0.5))


def gelu_tanh(x: Expr) -> Expr:
    """Within `1e-15 * |x|`."""
    return _gated(x, sigmoid(x * fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi)))


def _arccotangent(n: int, one: int) -> int:
    """In fixed point."""
    total, power, k = 0, one // n, 0
    while power:
        total, power, k = total + (-1) ** k * (power // (2 * k + 1)), power // n**2, k + 1
    return total


def turns_per_radian(bits: int) -> int:
    """`1 / (2 pi)` in fixed point, with this many bits of fraction."""
    one = 1 << bits + 64
    return (one << bits) // (32 * _arccotangent(5, one) - 8 * _arccotangent(239, one))  # Machin's formula.


def _bracket_shift(bracket: int) -> int:
    """Every number in a bracket, if that is not the first, is a multiple of 2 to this power."""
    return max(bracket * _BRACKET_BITS - 52, 0)


@cache
def _turns_per_unit(bracket: int) -> list[float]:
    """The fraction of `2 ** shift / (2 pi)`, in pieces."""
    kept = _PIECES * _PIECE_BITS
    digits = turns_per_radian(_bracket_shift(bracket) + kept)
    places = range(kept - _PIECE_BITS, -1, -_PIECE_BITS)
    return [math.ldexp((digits >> place) % (1 << _PIECE_BITS), place - kept) for place in places]


def _fraction_of_a_turn(size: Expr) -> tuple[Expr, Expr]:
    """`size / (2 pi)` less whole turns, as a sum of two floats that is good to about 2 ** -100."""

    def by_bracket(numbers: list[float]) -> Expr:
        chosen: Expr = constant(F64, numbers[0])
        for bracket in range(1, _BRACKETS):
            chosen = select(size < 2.0 ** (bracket * _BRACKET_BITS), chosen, numbers[bracket])
        return chosen

    halves = _halves(size * by_bracket([2.0 ** -_bracket_shift(bracket) for bracket in range(_BRACKETS)]))
    total: Expr = constant(F64, 0)
    error = total
    for pieces in zip(*map(_turns_per_unit, range(_BRACKETS)), strict=True):
        for part in (half * by_bracket(list(pieces)) for half in halves):
            total, lost = sum_and_error(total - round_even(total), part - round_even(part))
            error += lost
    return total, error


def _sine(size: Expr, quarter_turns: int) -> Expr:
    """`sin(size + quarter_turns * pi / 2)`, for a size that is not negative."""
    turns, error = _fraction_of_a_turn(size)
    shifter = 1.5 * 2**52
    shifted = fma(turns, 4, shifter)  # Its low bits count the nearest quarter turns.
    angle = select(size < math.pi / 4, size, (fma(turns, 4, shifter - shifted) + error * 4) * (math.pi / 2))
    quadrant = select(size < math.pi / 4, 0, shifted.bitcast(I64)) + quarter_turns
    sine = fma(angle * (angle * angle), polynomial(angle * angle, _SINE_TAIL), angle)
    return flipped(select(equal(quadrant & 1, 0), sine, polynomial(angle * angle, _COSINE)), quadrant >> 1 << 63)


def sin(x: Expr) -> Expr:
    """Within 3 ulp, however large the argument."""
    return flipped(_sine(absolute(x), 0), sign_bit(x))


def cos(x: Expr) -> Expr:
    """Within 3 ulp, however large the argument."""
    return _sine(absolute(x), 1)


def remainder(a: Expr, b: Expr) -> Expr:
    """C's `fmod`, which is exact. The power of two between the operands is reduced by squaring, in 11 rounds."""
    (dividend, upper), (modulus, lower) = whole_and_exponent(a), whole_and_exponent(b)

    def product(x: Expr, y: Expr) -> Expr:
        # The quotient in floats is off by a few at most, so the difference is right though both its terms wrap.
        rest = x * y - (x.cast(F64) * y.cast(F64) / apply(Opcode.MAX, modulus, 1).cast(F64)).cast(I64) * modulus
        return rest - rest / modulus * modulus

    scale: Expr = constant(I64, 1)
    for bit in reversed(range(11)):
        scale = product(scale, scale << (upper - lower >> bit & 1))
    rest = product(dividend, scale)
    magnitude = times_two_to_the(select(rest < 0, rest + modulus, rest).cast(F64), (lower - 1075).cast(F64))
    return remainder_from_magnitude(a, b, magnitude)
