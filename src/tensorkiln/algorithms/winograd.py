"""Winograd's minimal filtering: a stride-1 convolution in fewer multiplications.

Along one axis, `m` outputs of a filter with `r` taps take `m + r - 1` products instead of `m * r`.
Filter and input are evaluated as polynomials at 0, a few pairs of opposite points, and infinity;
multiplied there; and interpolated back. The rounding error grows with the number of points, and
a NaN or an infinity in the input spreads over its whole tile.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from tensorkiln.core.indexing import unflatten
from tensorkiln.core.symbolic import Shape, Size, ceil_div, highest, index, product
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, compute, define
from tensorkiln.kernel.expr import Expr, Operand, case, fma
from tensorkiln.ops.primitives.movement import padded
from tensorkiln.ops.primitives.window import Window

_POSITIVE_POINTS = (Fraction(1), Fraction(2), Fraction(1, 2))
POINT_COUNTS = (4, 6, 8)
"""With 8 points on both axes the error is about 1e-5 of the largest output. With 10 it would pass 1e-4."""


@dataclass(frozen=True)
class Transform:
    """F(outputs, taps) along one axis. F(1, 1) is the identity."""

    outputs: int
    taps: int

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


def combination(coefficients: Sequence[Fraction], values: Sequence[Expr]) -> Expr:
    """The weighted sum in one instruction for each term after the first."""
    terms = sorted(((c, x) for c, x in zip(coefficients, values, strict=False) if c), key=lambda term: term[0] != 1)
    (first, total), *rest = terms
    total = total if first == 1 else total * float(first)
    for coefficient, x in rest:
        total = total + x if coefficient == 1 else total - x if coefficient == -1 else fma(x, float(coefficient), total)
    return total


class WinogradStages(NamedTuple):
    """Each chain starts with its plain source, and has one more stage for each transformed axis."""

    filters: list[Stage]
    """`[*points, inputs, outputs]`."""
    inputs: list[Stage]
    """`[*points, tile, inputs]`."""
    sums: Stage
    outputs: list[Stage]
    """`[*points, tile, outputs]`, and in the end `[*pixel in the tile, tile, outputs]`."""
    position: Shape
    """Where an element of the last stage is in the convolution's result, ..."""
    margins: Shape
    """... if none of these is negative. Tiles overhang the image."""


def winograd(
    x: Tensor,
    filters: Tensor,
    window: Window,
    transforms: Sequence[Transform],
    times: Times = operator.mul,
    fill: Operand = 0,
) -> WinogradStages:
    """An ungrouped `Conv` with strides and dilations of 1."""
    *_, channels, outputs = filters.shape
    images, *space, _ = window.result_shape(x.shape, outputs)
    grid = (images, *(ceil_div(size, t.outputs) for size, t in zip(space, transforms, strict=True)))
    overhangs = (count * t.outputs - size for count, t, size in zip(grid[1:], transforms, space, strict=True))
    padding = [(before, after + more) for (before, after), more in zip(window.padding, overhangs, strict=True)]
    source = padded(x, ((0, 0), *padding, (0, 0)), fill)

    def pixel(within: Sequence[Size], tile: Size) -> Shape:
        image, *corner = unflatten(tile, grid)
        return (image, *(at * t.outputs + step for at, t, step in zip(corner, transforms, within, strict=True)))

    points = tuple(t.points for t in transforms)
    taps = compute("taps", filters.shape[1:], lambda *i: filters[0, *i])
    patches = compute("patches", (*points, product(grid), channels), lambda *i: source[*pixel(i[:-2], i[-2]), i[-1]])
    left = _along_each_axis("spectrum", patches, transforms, lambda t, line: t.of_input(line))
    right = _along_each_axis("response", taps, transforms, lambda t, line: t.of_filter(line))
    channel = index("channel", channels)

    def dot(*i: Size) -> Reduction:
        return Reduction(Reducer.SUM, (channel,), times(left[-1][*i[:-1], channel], right[-1][*i[:-2], channel, i[-1]]))

    sums = compute("sums", (*points, product(grid), outputs), dot)
    products = compute("products", sums.shape, lambda *i: sums[i])
    results = _along_each_axis("pixels", products, transforms, lambda t, line: t.to_outputs(line))
    *within, tile, output = results[-1].axes
    at = pixel(within, tile)
    margins = tuple(size - 1 - place for size, place in zip(space, at[1:], strict=True))
    return WinogradStages(right, left, sums, results, (*at, output), margins)


def _along_each_axis(
    name: str, source: Stage, transforms: Sequence[Transform], apply: Callable[[Transform, list[Expr]], list[Expr]]
) -> list[Stage]:
    def along(before: Stage, axis: int, transform: Transform) -> Stage:
        length = highest(before.shape[axis])
        outer, inner = before.axes[:axis], before.axes[axis + 1 :]
        line = apply(transform, [before[*outer, n, *inner] for n in range(length)])
        position = index(before.axes[axis].name, len(line))
        return define(name, (*outer, position, *inner), case(position, line))

    chain = [source]
    for axis, transform in enumerate(transforms):
        if transform.points > 1:
            chain.append(along(chain[-1], axis, transform))
    return chain
