"""Elementary functions in terms of the primitive ones. Each is written so that it does not cancel near its zero."""

import math

from tensorkiln.core.dtypes import F64
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.elementwise import (
    absolute,
    add,
    atan2,
    cos,
    divide,
    equal,
    erf,
    exp,
    less,
    log,
    minimum,
    multiply,
    negate,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)

_SQUARE_SWAMPS_ONE = 2.0**27
"""From here on, x * x + 1 rounds to x * x in either type."""
_ERFC_LEVELS = 24
"""Those of the continued fraction, which then has float32's digits from 1 on, and float64's from 2."""
_ERFC_VANISHES = 28


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return where(less(x, 0), negate(magnitude), magnitude)


def expm1(x: Value) -> Value:
    half = tanh(multiply(x, 0.5))
    return where(less(absolute(x), 1), divide(add(half, half), subtract(1, half)), subtract(exp(x), 1))


def log1p(x: Value) -> Value:
    """The factor `x / ((1 + x) - 1)` undoes the rounding of `1 + x`."""
    rounded = add(x, 1)
    kept = subtract(rounded, 1)
    corrected = multiply(log(rounded), where(equal(kept, x), 1, divide(x, kept)))
    return where(equal(kept, 0), x, corrected)


def erfc(x: Value) -> Value:
    """`1 - erf(x)` would be zero from 4 on in float32, so the tail is a continued fraction."""
    size = minimum(absolute(x), _ERFC_VANISHES)
    square = multiply(size, size)
    doubled = add(square, square)
    fraction = add(doubled, 4 * _ERFC_LEVELS + 1)
    for k in range(_ERFC_LEVELS, 0, -1):
        fraction = subtract(add(doubled, 4 * k - 3), divide(2 * k * (2 * k - 1), fraction))
    tail = multiply(exp(negate(square)), divide(multiply(size, 2 / math.sqrt(math.pi)), fraction))
    return where(less(x, 2 if x.dtype == F64 else 1), subtract(1, erf(x)), tail)


def tan(x: Value) -> Value:
    return divide(sin(x), cos(x))


def atan(x: Value) -> Value:
    return atan2(x, 1)


def asin(x: Value) -> Value:
    return atan(divide(x, sqrt(multiply(subtract(1, x), add(x, 1)))))


def acos(x: Value) -> Value:
    return multiply(atan(sqrt(divide(subtract(1, x), add(x, 1)))), 2)


def cosh(x: Value) -> Value:
    # exp(x) overflows a little before cosh(x) does.
    root = exp(multiply(absolute(x), 0.5))
    half = multiply(multiply(root, 0.5), root)
    return add(half, divide(0.25, half))


def sinh(x: Value) -> Value:
    return multiply(tanh(x), cosh(x))


def asinh(x: Value) -> Value:
    size, square = absolute(x), multiply(x, x)
    excess = add(size, divide(square, add(sqrt(add(square, 1)), 1)))
    return _with_sign_of(x, where(less(size, _SQUARE_SWAMPS_ONE), log1p(excess), add(log(size), math.log(2))))


def acosh(x: Value) -> Value:
    above = subtract(x, 1)
    excess = add(above, multiply(sqrt(above), sqrt(add(x, 1))))
    return where(less(x, _SQUARE_SWAMPS_ONE), log1p(excess), add(log(x), math.log(2)))


def atanh(x: Value) -> Value:
    size = absolute(x)
    return _with_sign_of(x, multiply(log1p(divide(add(size, size), subtract(1, size))), 0.5))
