"""The float32 functions that `maths` works out in float64, for GPUs, where that type is slow or missing.

They use only float32 and integers, rely on no fused multiply-add, and keep the bounds that `maths` states.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from tensorkiln.core.dtypes import F32, F64, I32, I64, U32, U64
from tensorkiln.kernel import maths
from tensorkiln.kernel.double_maths import sum_and_error, turns_per_radian
from tensorkiln.kernel.expr import Expr, Opcode, Operation, apply, constant, equal, fma, select, walk
from tensorkiln.kernel.maths import absolute, clamped, flipped, nearest_exponent, polynomial, sign_bit

# Taylor series up to pi / 4, where the next terms are below 2 ** -32.
_SINE_TAIL = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 6)]
_COSINE_TAIL = [(-1) ** k / math.factorial(2 * k) for k in range(2, 6)]
_LEAST_REDUCED_EXPONENT = 126
"""Biased. It is that of pi / 4."""
_WORD = 0xFFFF_FFFF


def _fraction_of_a_turn(size: Expr) -> Expr:
    """`size / (2 pi)` less whole turns, in units of 2 ** -64, by Payne and Hanek's method. For sizes from 0.5 up.

    The exponent picks 96 bits of `1 / (2 pi)`: those before them give whole turns, and those after under 2 ** -72.
    """
    whole, exponent = maths.whole_and_exponent(size)
    start = apply(Opcode.MAX, exponent - _LEAST_REDUCED_EXPONENT, 0).cast(U32)
    digits = turns_per_radian(_LEAST_REDUCED_EXPONENT - 150 + 8 * 32)
    table = [digits >> 32 * place & _WORD for place in reversed(range(8))]

    def word(number: int) -> Expr:
        chosen: Expr = constant(U32, table[number])
        for skipped in range(1, 5):
            chosen = select(start < 32 * skipped, chosen, table[number + skipped])
        return chosen

    shift = start & 31
    window = [word(n) << shift | word(n + 1) >> 1 >> 31 - shift for n in range(3)]
    high, middle, low = (each.cast(U64) * whole.cast(U64) for each in window)
    return (high << 32) + middle + (low >> 32)


def _sine(size: Expr, quarter_turns: int) -> Expr:
    """`sin(size + quarter_turns * pi / 2)`, for a size that is not negative."""
    turns, is_small = _fraction_of_a_turn(size), size < math.pi / 4
    quadrant = select(is_small, 0, (turns + (1 << 61) >> 62).cast(I32)) + quarter_turns
    # No float32 is within 2 ** -30 of a multiple of pi / 2, so the rest has over 30 good bits.
    rest, pi = (turns << 2).bitcast(I64), round(math.pi * 2**29)
    fixed = (rest >> 32) * pi + ((rest & _WORD) * pi >> 32)
    rounded = fixed.cast(F32)
    angle = select(is_small, size, rounded * 2.0**-62)
    error = select(is_small, 0, (fixed - rounded.cast(I64)).cast(F32) * 2.0**-62)
    square = angle * angle
    half = square * 0.5
    head = 1 - half
    sine = angle + fma(angle * square, polynomial(square, _SINE_TAIL), error * head)
    cosine = head + (1 - head - half + fma(square * square, polynomial(square, _COSINE_TAIL), -angle * error))
    result = flipped(select(equal(quadrant & 1, 0), sine, cosine), quadrant >> 1 << 31)
    return select(size < math.inf, result, math.nan)


def sin(x: Expr) -> Expr:
    return flipped(_sine(absolute(x), 0), sign_bit(x))


def cos(x: Expr) -> Expr:
    return _sine(absolute(x), 1)


@dataclass(frozen=True, eq=False)
class _Pair:
    """Double-word arithmetic: a float32 and its error, which are together good to about 44 bits."""

    high: Expr
    low: Expr

    @staticmethod
    def of(x: Expr | float) -> _Pair:
        if isinstance(x, Expr):
            return _Pair(x, constant(F32, 0))
        return _Pair(high := constant(F32, x), constant(F32, x - high.value))

    @staticmethod
    def _normalized(large: Expr, small: Expr) -> _Pair:
        return _Pair(high := large + small, small - (high - large))

    def __add__(self, other: _Pair) -> _Pair:
        total, error = sum_and_error(self.high, other.high)
        return _Pair._normalized(total, error + (self.low + other.low))

    def __mul__(self, other: _Pair) -> _Pair:
        (a, b), (c, d), product = _halves(self.high), _halves(other.high), self.high * other.high
        error = fma(b, d, fma(b, c, fma(a, d, fma(a, c, -product))))
        return _Pair._normalized(product, fma(self.high, other.low, fma(self.low, other.high, error)))

    def __truediv__(self, other: _Pair) -> _Pair:
        rough = self.high / other.high
        return _Pair._normalized(rough, (self + other * _Pair.of(-rough)).high / other.high)

    def polynomial(self, coefficients: Sequence[float], precise: int) -> _Pair:
        """All but the first `precise` terms are so small that plain float32 serves."""
        tail = _Pair.of(polynomial(self.high, coefficients[precise:]))
        return reduce(lambda total, each: total * self + _Pair.of(each), reversed(coefficients[:precise]), tail)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Of 12 bits each, so that their products are exact."""
    high = (x.bitcast(I32) & -(1 << 12)).bitcast(F32)
    return high, x - high


def power(x: Expr, y: Expr) -> Expr:
    size = absolute(x)
    exponent, f = map(_Pair.of, maths.exponent_and_fraction(size))
    s = f / (f + _Pair.of(2))
    logarithm = exponent * _Pair.of(math.log(2)) + s * (s * s).polynomial([2 / (2 * k + 1) for k in range(8)], 3)
    rough, product = y * maths.log_or_special(size, logarithm.high), _Pair.of(y) * logarithm
    is_in_range = absolute(rough) < 110
    product = _Pair(select(is_in_range, product.high, clamped(rough, -110, 110)), select(is_in_range, product.low, 0))
    n, _ = nearest_exponent(product.high, 1 / math.log(2))
    series = (product + _Pair.of(n) * _Pair.of(-math.log(2))).polynomial([1 / math.factorial(k) for k in range(10)], 4)
    # A subnormal result has fewer bits. Adding what will be the least normal number rounds it to those, just once.
    _, least = nearest_exponent(apply(Opcode.MAX, -126 - n, -126), 1)
    offset = select(series.high < least, least, 0)
    magnitude = maths.times_two_to_the((series + _Pair.of(offset)).high - offset, n)
    return maths.power_from_magnitude(x, y, magnitude)


@dataclass(frozen=True, eq=False)
class _Argument(Expr):
    number: int
    dtype = F32


@cache
def _patterns() -> dict[Expr, Callable[..., Expr]]:
    x, y = _Argument(0), _Argument(1)
    return {maths.sin(x): sin, maths.cos(x): cos, maths.power(x, y): power}


def _arguments(pattern: Expr, root: Expr) -> list[Expr] | None:
    """Those that make the pattern this expression, if there are any."""
    matched: dict[Expr, Expr] = {}
    pending = [(pattern, root)]
    while pending:
        part, node = pending.pop()
        if part in matched:
            fits = matched[part] is node
        elif isinstance(part, Operation):
            fits = isinstance(node, Operation) and (node.opcode, node.dtype) == (part.opcode, part.dtype)
            pending += zip(part.children, node.children, strict=False)
        else:
            fits = node.dtype == part.dtype if isinstance(part, _Argument) else node is part
        if not fits:
            return None
        matched[part] = node
    return [matched[each] for each in map(_Argument, range(2)) if each in matched]


def _selected(node: Expr) -> Expr:
    for pattern, function in _patterns().items():
        if arguments := _arguments(pattern, node):
            return function(*arguments)
    return node


def in_single_precision(root: Expr) -> Expr:
    """With these functions for those of `maths`, whether an operator or a user's formula has called them.

    It looks only through operations, and so not into the sides of a guard.
    """
    nodes = list(walk(root, enter=lambda node: isinstance(node, Operation)))
    if not any(node.dtype == F64 for node in nodes):
        return root
    done: dict[Expr, Expr] = {}
    for node in nodes:
        is_operation = isinstance(node, Operation)
        done[node] = _selected(node.rebuilt([done[x] for x in node.children], ())) if is_operation else node
    return done[root]
