"""The elementary functions, from those that the vector unit has. It cannot work on the bits of a float."""

import math
from collections.abc import Callable

from tensorkiln.core.dtypes import F32
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Constant, Expr, Opcode, apply, equal, select
from tensorkiln.kernel.maths import erf_of_magnitude, polynomial

_PI_PARTS = (3.140625, 1014 / 2**20, 674 / 2**30, math.pi - 3.140625 - 1014 / 2**20 - 674 / 2**30)
"""All but the last have at most 10 bits, so their products with up to 2 ** 13 half turns are exact."""
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
"""Up to pi / 2, the next term of the series is below 1e-9."""
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(9)]
"""Up to tan(pi / 8), the next term of the series is below 3e-9."""


def _instruction(name: str) -> Callable[[Expr], Expr]:
    return lambda x: Builtin(F32, name, (x,))


absolute, exp, log, floor, round_even, truncate = map(
    _instruction, ("absolute", "exp", "log", "floor", "round", "truncate")
)


def sqrt(x: Expr) -> Expr:
    return apply(Opcode.SQRT, x)


def maximum(a: Expr, b: Expr) -> Expr:
    """The instruction gives NaN if either operand is."""
    return apply(Opcode.MAX, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return apply(Opcode.MIN, a, b)


def sigmoid(x: Expr) -> Expr:
    return 1 / (exp(-x) + 1)


def tanh(x: Expr) -> Expr:
    """Near zero, where the exponential form cancels, it is a convergent of Lambert's fraction."""
    square = x * x
    near = x * polynomial(square, (945, 105, 1)) / polynomial(square, (945, 420, 15))
    return select(square < 0.5, near, 1 - 2 / (exp(x * 2) + 1))


def erf(x: Expr) -> Expr:
    magnitude = erf_of_magnitude(absolute(x), exp)
    return select(x < 0, -magnitude, magnitude)


def _is_odd(whole: Expr) -> Expr:
    return equal(whole - floor(whole * 0.5) * 2, 1)


def _sine_less(x: Expr, half_turns: Expr) -> Expr:
    """`sin(x - half_turns * pi)`, where that angle is within a quarter turn of zero."""
    for part in _PI_PARTS:
        x = x + half_turns * -part
    return x * polynomial(x * x, _SINE)


def sin(x: Expr) -> Expr:
    n = round_even(x * (1 / math.pi))
    return select(_is_odd(n), -_sine_less(x, n), _sine_less(x, n))


def cos(x: Expr) -> Expr:
    n = floor(x * (1 / math.pi))
    return select(_is_odd(n), _sine_less(x, n + 0.5), -_sine_less(x, n + 0.5))


def power(x: Expr, y: Expr) -> Expr:
    if isinstance(y, Constant) and y.value in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[y.value](x)
    magnitude = select(equal(absolute(x), 1) | equal(y, 0), 1, exp(y * log(absolute(x))))
    is_real = equal(floor(y), y) | equal(x, -math.inf)
    of_negative = select(is_real, select(_is_odd(y), -magnitude, magnitude), math.nan)
    return select(x < 0, of_negative, magnitude)


_SIMPLE_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / sqrt(x),
    0.5: sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
}


def atan2(y: Expr, x: Expr) -> Expr:
    """The angle is reduced to the first octant, and that is halved. A zero counts as positive."""
    low, high = minimum(absolute(y), absolute(x)), maximum(absolute(y), absolute(x))
    slope = select(equal(high, 0), 0, select(equal(low, high), 1, low / high))
    is_upper = slope > math.tan(math.pi / 8)
    t = select(is_upper, (slope - 1) / (slope + 1), slope)
    angle = t * polynomial(t * t, _ARCTANGENT)
    angle = select(is_upper, angle + math.pi / 4, angle)
    angle = select(absolute(y) > absolute(x), math.pi / 2 - angle, angle)
    angle = select(x < 0, math.pi - angle, angle)
    return select(y < 0, -angle, angle)


INSTRUCTIONS = frozenset({"absolute", "exp", "log", "floor", "round", "truncate"})
COMPOSED: dict[str, Callable[..., Expr]] = {
    function.__name__: function for function in (sqrt, maximum, minimum, sigmoid, tanh, erf, sin, cos, power, atan2)
}
