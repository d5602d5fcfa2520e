"""Elementary functions, built from the primitive operations with no branches and no tables.

The transcendental ones take float32; `double_maths` has those for float64. All follow C at NaN, infinities and
signed zeros. Each bound covers the largest error measured, with and without fused multiply-add; an ulp is that of
the exact result. Three work in float64 inside, and GPUs get those of `single_maths` instead.
"""

import math
from collections.abc import Callable, Sequence

from tensorkiln.core.dtypes import F32, F64, I32, I64, U32, DType
from tensorkiln.kernel.expr import Expr, Opcode, apply, equal, fma, not_equal, select

# From scripts/fit_polynomials.py, lowest degree first, each with the error of the fit.
_EXP = (1.0, 1.0, 0.49999994, 0.16666523, 0.041668292, 0.008368532, 0.0013818296)  # 3.1e-09
_EXP_SHORT = (1.0, 0.9999997, 0.4999915, 0.16667648, 0.041897826, 0.008289707)  # 9.2e-08
_COTANGENT = (2.0, 0.16666625, -0.0027667128)  # 2.2e-09
_LOG = (0.66666776, 0.39977583, 0.29870796)  # 8.1e-10
_SINE = (1.0, -1.644934, 0.811742, -0.19074538, 0.026104743, -0.0022154797)  # 7.5e-11
_ERF_NEAR = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)  # 1.4e-09
_ERF_FAR = (-1.8496056, -2.6389627, -0.8431724, -0.041262165, 0.00945244, -0.0014806791, 8.99248e-05)  # 8.1e-09
_GELU_P = (27.472748, -10.151415)  # 1.0e-07
_GELU_Q = (208.8312, -32.703896, 25.525265, -1.1015134, 0.54544103, 0.14058949)  # 1.0e-07
_GELU_TANH_P = (-135.65393, 77.10715, -15.01965)  # 7.8e-08
_GELU_TANH_Q = (-1031.1598, 366.6067, -159.13115, 31.074455, -4.0585175)  # 7.8e-08
_TURNS_PER_RADIAN = (
    0.15915494272485375,
    3.6704158115630214e-10,
    5.690025167992954e-19,
    1.4703036846932608e-27,
    2.5867171752090537e-36,
    9.458140970740169e-46,
)
_GELU_REACH = 5.375
_ARCTANGENT_TERMS = {F32: 9, F64: 20}
"""Up to tan(pi / 8), the next term of the series is below 3e-9, or 5e-18."""

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**16) / 2**16
"""So short that its product with an exponent is exact, even with no fused multiply-add."""
_LN2_LOW = _LN2 - _LN2_HIGH
_LOG_SMALLEST_NORMAL = -87.33654
"""The lowest float32 whose exponential is normal."""

_FRACTION_BITS = {F32: 23, F64: 52}
_EXPONENT_BIAS = {F32: 127, F64: 1023}
_BITS_OF_ROOT_HALF = {F32: 0x3F35_04F3, F64: 0x3FE6_A09E_667F_3BCD}
_SAME_WIDTH: dict[DType, DType] = {F32: I32, F64: I64}


def _bits(x: Expr) -> Expr:
    return x.bitcast(_SAME_WIDTH[x.dtype])


def sign_bit(x: Expr) -> Expr:
    return _bits(x) & _SAME_WIDTH[x.dtype].limits[0]


def flipped(x: Expr, sign: Expr) -> Expr:
    """Negated if `sign`, a result of `sign_bit`, is set."""
    return (_bits(x) ^ sign).bitcast(x.dtype)


def capped(x: Expr, high: float) -> Expr:
    """NaN stays NaN."""
    return apply(Opcode.MIN, high, x)


def clamped(x: Expr, low: float, high: float) -> Expr:
    return capped(apply(Opcode.MAX, low, x), high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x + coefficients[-2] if coefficients[-1] == 1 else fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def absolute(x: Expr) -> Expr:
    """The lowest value of a signed integer type stays as it is."""
    if x.dtype.is_float:
        return (_bits(x) & _SAME_WIDTH[x.dtype].limits[1]).bitcast(x.dtype)
    return apply(Opcode.MAX, x, -x) if x.dtype.is_signed else x


def round_even(x: Expr) -> Expr:
    """The nearest integer, and the even one at a tie. Exact, as are `floor` and `ceil`."""
    size, whole = absolute(x), 2.0 ** _FRACTION_BITS[x.dtype]  # From here up, floats have no fraction.
    return flipped(select(size < whole, size + whole - whole, size), sign_bit(x))


def floor(x: Expr) -> Expr:
    nearest = round_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def nearest_exponent(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """`n`, the integer nearest to `x * scale`, and `2 ** n` if that is normal."""
    # Adding the shifter rounds to an integer, and leaves it in the low bits with the exponent's bias added.
    shifter = 1.5 * 2 ** _FRACTION_BITS[x.dtype] + _EXPONENT_BIAS[x.dtype]
    shifted = fma(x, scale, shifter)
    return shifted - shifter, (_bits(shifted) << _FRACTION_BITS[x.dtype]).bitcast(x.dtype)


def times_two_to_the(x: Expr, n: Expr) -> Expr:
    """In two factors, since `2 ** n` may be out of range where its halves are not."""
    places = _FRACTION_BITS[x.dtype]
    whole = _bits(n + (1.5 * 2**places + 2 * _EXPONENT_BIAS[x.dtype]))
    half = whole >> 1
    return x * (half << places).bitcast(x.dtype) * (whole - half << places).bitcast(x.dtype)


def _plus_ln2_times(x: Expr, n: Expr, sign: int) -> Expr:
    return fma(n, sign * _LN2_LOW, fma(n, sign * _LN2_HIGH, x))


def exp(x: Expr, scaled: Callable[[Expr, Expr], Expr] = times_two_to_the) -> Expr:
    """Within 1.5 ulp, subnormal results included."""
    x = clamped(x, -105, 89)
    n, _ = nearest_exponent(x, 1 / _LN2)
    return scaled(polynomial(_plus_ln2_times(x, n, -1), _EXP), n)


def exp_nonpositive(x: Expr) -> Expr:
    """`exp` of what is not above zero, within 3 ulp. A result that would be subnormal is zero."""
    n, scale = nearest_exponent(x, 1 / _LN2)
    return select(x < _LOG_SMALLEST_NORMAL, 0, polynomial(_plus_ln2_times(x, n, -1), _EXP_SHORT) * scale)


def _cotangent(r: Expr) -> Expr:
    """`c = r * coth(r / 2)`, so that `exp(r) = (c + r) / (c - r)`: half the terms, for a caller that divides anyway."""
    return polynomial(r * r, _COTANGENT)


def sigmoid(x: Expr) -> Expr:
    """From 0 to 1, and within 3 ulp where the result is normal. A subnormal one may be zero."""
    x = clamped(x, -88.25, 20)  # At the lower end the divisor overflows, which gives zero.
    n, scale = nearest_exponent(x, -1 / _LN2)
    r = _plus_ln2_times(x, n, 1)
    c = _cotangent(r)
    return (c + r) / fma(c - r, scale, c + r)


def tanh(x: Expr) -> Expr:
    """From -1 to 1, and within 3 ulp."""
    doubled = capped(absolute(x), 10) * 2
    n, scale = nearest_exponent(doubled, 1 / _LN2)
    r = _plus_ln2_times(doubled, n, -1)
    c = _cotangent(r)
    excess = fma(scale - 1, c + r, r + r)  # (exp(2x) - 1) * (c - r), with nothing cancelled around zero.
    return flipped(excess / fma(c - r, 2, excess), sign_bit(x))


def erf(x: Expr) -> Expr:
    """From -1 to 1, and within 2 ulp."""
    return flipped(erf_of_magnitude(absolute(x), exp_nonpositive), sign_bit(x))


def erf_of_magnitude(magnitude: Expr, exponential: Callable[[Expr], Expr]) -> Expr:
    size = capped(magnitude, 4)
    near = fma(polynomial(size * size, _ERF_NEAR), size, size)
    return select(size < 1, near, 1 - exponential(polynomial(size - 1, _ERF_FAR)))


def _gelu(x: Expr, monic: Sequence[float], divisor: Sequence[float]) -> Expr:
    """`max(x, 0) - |x| * tail(|x|)`, where the tail is the square of a rational function, and ends at zero."""
    size = capped(absolute(x), _GELU_REACH)
    root = (_GELU_REACH - size) * polynomial(size, (*monic, 1)) / polynomial(size, divisor)
    return fma(-size, root * root, apply(Opcode.MAX, 0, x))


def gelu(x: Expr) -> Expr:
    """`x` times the normal distribution function, within `2.2e-7 * max(1, |x|)`. It is zero at minus infinity."""
    return _gelu(x, _GELU_P, _GELU_Q)


def gelu_tanh(x: Expr) -> Expr:
    """The tanh form of `gelu`, within `2.2e-7 * max(1, |x|)`. It is zero at minus infinity."""
    return _gelu(x, _GELU_TANH_P, _GELU_TANH_Q)


def exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """`(e, f)` with `x == 2 ** e * (1 + f)` and `1 + f` within a factor of root 2 of one, for a positive finite `x`."""
    is_subnormal, places = x < 2.0 ** (1 - _EXPONENT_BIAS[x.dtype]), _FRACTION_BITS[x.dtype]
    bits = _bits(select(is_subnormal, x * 2.0**places, x))
    exponent = (bits - _BITS_OF_ROOT_HALF[x.dtype]) >> places
    fraction = (bits - (exponent << places)).bitcast(x.dtype) - 1
    return select(is_subnormal, exponent - places, exponent).cast(x.dtype), fraction


def log_or_special(x: Expr, ordinary: Expr) -> Expr:
    special = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x)).cast(ordinary.dtype)
    return select((x > 0) & (x < math.inf), ordinary, special)


def log(x: Expr) -> Expr:
    """Within 1.5 ulp."""
    exponent, f = exponent_and_fraction(x)
    # log(1 + f) = 2 atanh(s) = 2s + s^3 p(s^2). As 2s = f - s f, the leading term needs no rounding.
    s = f / (f + 2)
    near_one = fma(s, fma(s * s, polynomial(s * s, _LOG), -f), f)
    return log_or_special(x, fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, near_one)))


def power(x: Expr, y: Expr) -> Expr:
    """C's `pow`, within 0.51 ulp, so a result that float32 can hold is exact."""
    size = absolute(x)
    # The exponential multiplies the logarithm's error by up to 100, so both are series in float64.
    exponent, f = (part.cast(F64) for part in exponent_and_fraction(size))
    s = f / (f + 2)
    logarithm = fma(exponent, _LN2, s * polynomial(s * s, [2 / (2 * k + 1) for k in range(7)]))
    product = clamped(y.cast(F64) * log_or_special(size, logarithm), -110, 110)
    n, scale = nearest_exponent(product, 1 / _LN2)
    series = polynomial(fma(n, -_LN2, product), [1 / math.factorial(k) for k in range(9)])
    return power_from_magnitude(x, y, (series * scale).cast(F32))


def power_from_magnitude(x: Expr, y: Expr, magnitude: Expr) -> Expr:
    """C's `pow`, given `exp(y * log(|x|))`."""
    magnitude = select(equal(absolute(x), 1) | equal(y, 0), 1, magnitude)
    is_whole = equal(round_even(y), y)
    is_odd = is_whole & not_equal(round_even(y * 0.5), y * 0.5)
    signed = flipped(magnitude, select(is_odd, sign_bit(x), 0))
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def whole_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    """The significand as an integer, and the biased exponent that goes with it."""
    bits, places = _bits(absolute(x)), _FRACTION_BITS[x.dtype]
    exponent = apply(Opcode.MAX, bits >> places, 1)
    return bits - (exponent - 1 << places), exponent


def remainder(a: Expr, b: Expr) -> Expr:
    """C's `fmod`, which is exact. The power of two between the operands is reduced by squaring, in 4 rounds."""
    (dividend, upper), (modulus, lower) = whole_and_exponent(a), whole_and_exponent(b)
    reciprocal, distance = 1 / apply(Opcode.MAX, modulus, 1).cast(F32), apply(Opcode.MAX, upper - lower, 0)

    def centered(x: Expr) -> Expr:
        """Less the nearest multiple of the modulus."""
        shifter = 1.5 * 2**23
        return x - (fma(x.cast(F32), reciprocal, shifter) - shifter).cast(I32) * modulus

    def product(x: Expr, y: Expr) -> Expr:
        # The quotient in floats is off by a few at most, so the difference is right though both its terms wrap.
        quotient = (x.cast(F32) * y.cast(F32) * reciprocal).cast(I32)
        return centered(((x * y).bitcast(U32) - (quotient * modulus).bitcast(U32)).bitcast(I32))

    scale = centered(apply(Opcode.SHL, 1, distance >> 4))
    for bit in reversed(range(4)):
        scale = product(scale, scale << (distance >> bit & 1))
    rest = product(dividend, scale)
    magnitude = select(rest < 0, rest + modulus, rest).cast(F32) * 2.0**-23 * (lower << 23).bitcast(F32)
    return remainder_from_magnitude(a, b, magnitude)


def remainder_from_magnitude(a: Expr, b: Expr, magnitude: Expr) -> Expr:
    """C's `fmod`, given its magnitude where `|a|` is finite and at least `|b|`."""
    is_defined = (absolute(a) < math.inf) & (absolute(b) > 0)
    return select(is_defined, select(absolute(a) < absolute(b), a, flipped(magnitude, sign_bit(a))), math.nan)


def atan2(y: Expr, x: Expr) -> Expr:
    """For either float type, within 4 ulp. The angle is reduced to the first octant, and that is halved."""
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    low, high = select(is_steep, run, rise), select(is_steep, rise, run)
    slope = select(equal(high, 0) & equal(low, 0), 0, select(equal(low, high), 1, low / high))
    is_upper = slope > math.tan(math.pi / 8)
    t = select(is_upper, (slope - 1) / (slope + 1), slope)
    series = [(-1) ** n / (2 * n + 1) for n in range(1, _ARCTANGENT_TERMS[x.dtype])]
    angle = fma(t * t * t, polynomial(t * t, series), t)
    angle = select(is_upper, angle + math.pi / 4, angle)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return flipped(select(sign_bit(x) < 0, math.pi - angle, angle), sign_bit(y))


def _sine_of_turns(size: Expr, phase: float) -> Expr:
    """`sin(size + 2 pi phase)` for any `size` that is not negative: whole turns are dropped exactly, in float64."""
    wide, whole = size.cast(F64), 2.0**52
    parts = [capped(wide * piece, whole) for piece in _TURNS_PER_RADIAN[:-1]]
    first, *others = (part - (part + whole - whole) for part in parts)
    turns = fma(wide, _TURNS_PER_RADIAN[-1], sum(others, first + phase if phase else first))
    shifted = fma(turns, 2, 1.5 * whole)  # Its lowest bit says whether the nearest half turn is odd.
    r = fma(turns, 2, 1.5 * whole - shifted)
    return flipped(r * math.pi * polynomial(r * r, _SINE), _bits(shifted) << 63).cast(F32)


def sin(x: Expr) -> Expr:
    """Within 1 ulp, however large the argument."""
    return flipped(_sine_of_turns(absolute(x), 0), sign_bit(x))


def cos(x: Expr) -> Expr:
    """Within 1 ulp, however large the argument."""
    return _sine_of_turns(absolute(x), 0.25)
