"""The fast Fourier transform in Stockham's form, which needs no reordering.

A pass of radix `r` joins `r` finished transforms of `span` points each into one, for every such group in the signal.
The leading axes of every tensor here count the signals.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tensorkiln.core.symbolic import Shape, Size, highest, index, maximum, minimum
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute, define
from tensorkiln.kernel.expr import Expr, Index, Operand, case, fma, guard
from tensorkiln.kernel.updates import add_update, uninitialized

ODD_RADICES = (3, 5, 7, 11, 13)


@dataclass(frozen=True)
class Complex:
    real: Expr
    imaginary: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return Complex(fma(a, c, -(b * d)), fma(a, d, b * c))

    def scaled(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imaginary * factor)

    def turned(self, sign: int) -> Complex:
        """Times `i`, or times `-i`."""
        return Complex(-self.imaginary, self.real) if sign > 0 else Complex(self.imaginary, -self.real)

    @property
    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def part(self, number: Size) -> Expr:
        return case(number, [self.real, self.imaginary])


Flat = Callable[[Shape, Size], Expr]
"""For a signal and a place on the axis of alternating parts: the real number there."""
Signals = Callable[[Shape, Size], Complex]
"""For a signal and a position on it: the number there."""
Roots = Callable[[Size], Complex]
"""The powers of the root of unity that the transform has."""


def elements_of(x: Tensor) -> Flat:
    return lambda signal, at: x[*signal, at]


def in_pairs(x: Flat) -> Signals:
    return lambda signal, at: Complex(x(signal, 2 * at), x(signal, 2 * at + 1))


def _flat(pairs: Tensor) -> Flat:
    return lambda signal, at: pairs[*signal, at // 2, at % 2]


def stored(name: str, signals: Signals, outer: Shape, length: Size) -> Flat:
    """As a stage with the parts on an axis of their own, so that a schedule can compute both at once."""
    return _flat(compute(name, (*outer, length, 2), lambda *i: signals(i[:-2], i[-2]).part(i[-1])))


def odd_factors(length: int) -> tuple[dict[int, int], int]:
    """How often each of the odd radices divides it, and what is left."""
    counts = dict.fromkeys(ODD_RADICES, 0)
    for radix in ODD_RADICES:
        while length % radix == 0:
            counts[radix], length = counts[radix] + 1, length // radix
    return counts, length


def _passes(length: Size) -> dict[int, Size]:
    """How many there are of each radix. A symbolic length must be a power of two."""
    odd, power = odd_factors(length) if isinstance(length, int) else ({}, length)
    fours = sum(minimum(power // 4**n, 1) for n in range(1, (highest(power).bit_length() + 1) // 2))
    twos = maximum(power % 3 - 1, 0)  # Every power of four is one more than a multiple of three.
    return {radix: count for radix, count in {**odd, 2: twos, 4: fours}.items() if count != 0}


def _butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of 2 or 4 points, or of an odd number."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
        return [a + c, b + d.turned(sign), a - c, b - d.turned(sign)]
    # Opposite points have conjugate factors, so their sum takes the cosine and their difference the sine.
    half = range(1, radix // 2 + 1)
    results = {0: reduce(add, (x[n] + x[-n] for n in half), x[0])}
    for k in half:
        roots = {n: cmath.exp(2j * cmath.pi * n * k / radix) for n in half}
        even = reduce(add, ((x[n] + x[-n]).scaled(roots[n].real) for n in half), x[0])
        odd = reduce(add, ((x[n] - x[-n]).scaled(roots[n].imag) for n in half)).turned(sign)
        results |= {k: even + odd, radix - k: even - odd}
    return [results[k] for k in range(radix)]


def to_and_fro(x: Flat, outer: Shape, length: Size, roots: Roots, sign: int) -> Flat:
    """For a CPU: the passes alternate between two halves of a buffer, and those of one radix share their code."""
    signal, at = axes_of(outer), index("at", 2 * length)
    state = uninitialized("passes", x(signal, at).dtype, (*outer, 2, 2 * length))
    add_update(state, (*signal, at), (*signal, 0, at), lambda _: x(signal, at), (*signal, at))
    done: Size = 0
    first_span: Size = 1
    for radix, count in _passes(length).items():
        _add_passes(state, radix, count, done, first_span, roots, sign)
        done += count
        first_span *= radix**count if isinstance(count, int) else 1 + count  # Only 4 follows a symbolic count, of 2.
    return lambda signal, at: state[*signal, done % 2, at]


def _add_passes(state: Stage, radix: int, count: Size, done: Size, first_span: Size, roots: Roots, sign: int) -> None:
    signal, butterflies = axes_of(state.shape[:-2]), state.shape[-1] // 2 // radix
    level, span = index("level", count), index("span", butterflies + 1)
    groups = butterflies // maximum(span, 1)
    group, point, output = axes_of({"group": groups, "point": span, "output": 2 * radix})
    old, new = ((*signal, (done + level + later) % 2) for later in (0, 1))
    first, *others = (in_pairs(elements_of(state))(old, group * span + point + n * butterflies) for n in range(radix))
    results = _butterfly([first, *(x * roots(n * point * groups) for n, x in enumerate(others, 1))], sign)
    add_update(
        state,
        (*signal, level, group, point, output),
        (*new, 2 * ((group * radix + output // 2) * span + point) + output % 2),
        lambda _: case(output, [part for z in results for part in (z.real, z.imaginary)]),
        (*signal, group, point, output),
        fetched={span: case(level, [Index(first_span * radix**n) for n in range(highest(count))])},
    )


def by_elements(x: Flat, outer: Shape, length: Size, roots: Roots) -> Flat:
    """For a GPU: each pass is a stage whose elements are sums. A symbolic length must be a multiple of 16."""
    passes = _passes(length).items() if isinstance(length, int) else [(16, 1), (length // 16, 1)]
    span: Size = 1
    for radix in (radix for radix, count in passes for _ in range(highest(count))):
        *signal, at, part = axes = axes_of((*outer, length, 2))
        term, joined = index("term", radix), span * radix
        source = in_pairs(x)(tuple(signal), at // joined * span + at % span + term * (length // radix))
        product = source * roots(term * (at % joined) % joined * (length // joined))
        x, span = _flat(define("pass", axes, Reduction(Reducer.SUM, (term,), product.part(part)))), joined
    return x


def of_real_signal(packed: Signals, half: Size, roots: Roots) -> Signals:
    """The spectrum of `2 * half` real samples, from the transform that took them in pairs as complex numbers."""

    def frequency(signal: Shape, at: Size) -> Complex:
        own, mirrored = packed(signal, at % half), packed(signal, (2 * half - at) % half).conjugate
        return (own + mirrored + (own - mirrored).turned(-1) * roots(at)).scaled(0.5)

    return frequency


def for_real_signal(spectrum: Signals, half: Size, roots: Roots) -> Signals:
    """What has `2 * half` real samples, in pairs, as its transform. The spectrum's two ends count as real."""

    def point(signal: Shape, at: Size) -> Complex:
        ends = spectrum(signal, at), spectrum(signal, half - at).conjugate
        own, mirrored = (Complex(z.real, guard([at - 1], z.imaginary, 0)) for z in ends)
        return own + mirrored + ((own - mirrored) * roots(at)).turned(1)

    return point
