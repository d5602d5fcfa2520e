"""Bilinear algorithms for a filter along one axis: transform the taps and the pixels, multiply, and transform back.

Toom and Cook's takes `m + r - 1` products for `m` outputs of a filter with `r` taps, instead of `m * r`. Filter and
input are evaluated as polynomials at 0, a few pairs of opposite points, and infinity; multiplied there; and
interpolated back. The rounding error grows with the number of points.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Protocol

from tensorkiln.kernel.expr import Expr, fma

_POSITIVE_POINTS = (Fraction(1), Fraction(2), Fraction(1, 2))
POINT_COUNTS = (4, 6, 8)
"""With 8 points on two axes the error is about 1e-5 of the largest output. With 10 it would pass 1e-4."""


class Bilinear(Protocol):
    """`outputs` results of a filter with `taps` taps that moves by `stride`. It reads a pixel for each point."""

    @property
    def outputs(self) -> int: ...

    @property
    def taps(self) -> int: ...

    @property
    def stride(self) -> int: ...

    @property
    def points(self) -> int: ...

    def of_filter(self, taps: Sequence[Expr]) -> list[Expr]: ...

    def of_input(self, pixels: Sequence[Expr]) -> list[Expr]: ...

    def to_outputs(self, products: Sequence[Expr]) -> list[Expr]: ...


@dataclass(frozen=True)
class ToomCook:
    """F(outputs, taps). F(1, 1) is the identity."""

    outputs: int
    taps: int
    stride = 1

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def _pairs(self) -> tuple[Fraction, ...]:
        return _POSITIVE_POINTS[: self.points // 2 - 1]

    @cached_property
    def finite(self) -> list[Fraction]:
        return [Fraction(0), *(signed for point in self._pairs for signed in (point, -point))]

    def weight(self, point: Fraction) -> Fraction:
        """What the product at a point must be divided by. Opposite points have the same."""
        return math.prod((point - other for other in self.finite if other != point), start=Fraction(1))

    def share_of(self, point: Fraction | None) -> Fraction:
        """The factor that is left for the product at a point, or at infinity. Here the filters have taken it all."""
        return Fraction(1)

    def of_filter(self, taps: Sequence[Expr]) -> list[Expr]:
        rows = ([point**n / self.weight(point) for n in range(self.taps)] for point in self.finite)
        return [*(combination(row, taps) for row in rows), taps[-1]]

    def of_input(self, pixels: Sequence[Expr]) -> list[Expr]:
        def vanishing_except(point: Fraction | None) -> list[Fraction]:
            """The coefficients of the monic polynomial that is zero at every other finite point."""
            coefficients = [Fraction(1)]
            for root in (other for other in self.finite if other != point):
                coefficients = [
                    a - root * b for a, b in zip([Fraction(), *coefficients], [*coefficients, Fraction()], strict=True)
                ]
            return coefficients

        values = [combination(vanishing_except(Fraction(0)), pixels)]
        for point in self._pairs:  # Opposite points share their even and odd halves.
            row = vanishing_except(point)
            even, odd = combination(row[::2], pixels[::2]), combination([c / point for c in row[1::2]], pixels[1::2])
            values += [combination([Fraction(1), signed], [even, odd]) for signed in (point, -point)]
        return [*values, combination(vanishing_except(None), pixels)]

    def to_outputs(self, products: Sequence[Expr]) -> list[Expr]:
        at_zero, *paired, at_infinity = products
        halves = [[a + b, a - b] for a, b in zip(paired[::2], paired[1::2], strict=True)]
        return [
            combination(
                [
                    (n == 0) * self.share_of(Fraction(0)),
                    (n == self.outputs - 1) * self.share_of(None),
                    *(point**n * self.share_of(point) for point in self._pairs),
                ],
                [at_zero, at_infinity, *(half[n % 2] for half in halves)],
            )
            for n in range(self.outputs)
        ]


@dataclass(frozen=True)
class Polyphase:
    """For a filter one tap longer than its stride, such as 3 taps with a stride of 2.

    Its two `ends` meet the same pixels, so they are a filter with a stride of 1 on those. Each tap between them has its
    pixels to itself, and multiplies them as they are.
    """

    ends: ToomCook
    stride: int

    @property
    def outputs(self) -> int:
        return self.ends.outputs

    @property
    def taps(self) -> int:
        return self.stride + 1

    @property
    def points(self) -> int:
        return self.outputs * self.stride + 1

    def of_filter(self, taps: Sequence[Expr]) -> list[Expr]:
        return [*self.ends.of_filter(taps[:: self.stride]), *list(taps[1:-1]) * self.outputs]

    def of_input(self, pixels: Sequence[Expr]) -> list[Expr]:
        between = (pixel for place, pixel in enumerate(pixels) if place % self.stride)
        return [*self.ends.of_input(pixels[:: self.stride]), *between]

    def to_outputs(self, products: Sequence[Expr]) -> list[Expr]:
        shared, between, count = products[: self.ends.points], products[self.ends.points :], self.stride - 1
        return [sum(between[n * count : (n + 1) * count], x) for n, x in enumerate(self.ends.to_outputs(shared))]


def combination(coefficients: Sequence[Fraction], values: Sequence[Expr]) -> Expr:
    """The weighted sum in one instruction for each term after the first."""
    terms = sorted(((c, x) for c, x in zip(coefficients, values, strict=False) if c), key=lambda term: term[0] != 1)
    (first, total), *rest = terms
    total = total if first == 1 else total * float(first)
    for coefficient, x in rest:
        total = total + x if coefficient == 1 else total - x if coefficient == -1 else fma(x, float(coefficient), total)
    return total
