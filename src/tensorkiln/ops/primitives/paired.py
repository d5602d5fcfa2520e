"""Layers that pair their products, for cores whose adders would otherwise idle beside the multipliers.

Winograd's inner product takes two terms in one multiplication:

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two products belong to one row or one column alone, so they are summed once. With two terms in every three
paired, three products take two multiply-adds and two additions, which keeps both kinds of unit busy.

An addition of unequal magnitudes would lose the smaller. So the weights come balanced, with rows and columns of about
unit size, and each row of the input is brought to that size as well. All those factors are powers of two, and exact.
The error is then a few times a plain sum's, but it is a share of the row's typical result, not of each sum's own terms.
An infinity in a row makes its results NaN.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import F32, F64, I32, Array
from tensorkiln.core.indexing import static_shape, unflatten
from tensorkiln.core.symbolic import Shape, Size, index, maximum, product
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, compute
from tensorkiln.kernel.expr import Expr, Opcode, apply, case
from tensorkiln.kernel.instructions import Broadcast, InPlaceProduct
from tensorkiln.ops.primitives.window import Windowed

_EXPONENT_BITS = 0x7F800000


def third_of(depth: int) -> int:
    return -(-depth // 3)


def term_at(third: Size, step: Size, depth: int) -> Size:
    """Which term of the sum a place in the thirds has. The second third starts early, to cover the rounding."""
    return maximum(depth - (3 - third) * third_of(depth), 0) + step


class PairedStages(NamedTuple):
    terms: Stage
    """`[row, ...]`: what each row of results is made from."""
    squares: Stage
    unit: Stage
    """`[row]`: the power of two nearest to the root mean square of its weighed terms."""
    reciprocal: Stage
    left: Stage
    """`[row, third, step]`: the weighed terms in that unit."""
    excess: Stage
    """`[row]`: the sum of `a0 * a1`."""
    sums: Stage
    result: Stage
    """`[1, row, output]`: one band, in the terms of a contraction."""


class PairedLayer(Op):
    """The operands are `x`, weights `[3, steps, outputs]`, gains `[3, steps]`, and each output's sum of `b0 * b1`.

    A term is multiplied by its gain and its weight. Where thirds overlap, the earlier one has a gain of zero.
    """

    @abstractmethod
    def rows_and_terms(self, shape: Shape) -> tuple[Shape, Shape]:
        """For an `x` of this shape: the result's axes but the last, and those that are summed over."""

    @abstractmethod
    def term(self, x: Tensor, row: Shape, term: Shape) -> Expr: ...

    @abstractmethod
    def evaluate_terms(self, dimensions: Dimensions, x: Array) -> Array:
        """`[*rows, terms]`."""

    @property
    def name(self) -> str:
        return super().name.replace("paired", "paired_")

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*self.rows_and_terms(operands[0].shape)[0], operands[1].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, weights, gains, _ = operands
        terms, steps = self.evaluate_terms(dimensions, x), gains.shape[1]
        starts = static_shape([term_at(third, 0, terms.shape[-1]) for third in range(3)])
        thirds = (terms[..., start : start + steps] for start in starts)
        return np.asarray(
            sum((part * gain) @ matrix for part, gain, matrix in zip(thirds, gains, weights, strict=True))
        )

    def stages(self, x: Tensor, weights: Tensor, gains: Tensor, column_excess: Tensor) -> PairedStages:
        rows, summed = self.rows_and_terms(x.shape)
        count, (depth,), (_, steps, outputs) = product(rows), static_shape([product(summed)]), weights.shape
        terms = compute("terms", (count, *summed), lambda row, *at: self.term(x, unflatten(row, rows), at))
        third, step, half = index("third", 3), index("step", steps), index("half", 2)

        def weighed(row: Size, third: Size, step: Size) -> Expr:
            return terms[row, *unflatten(term_at(third, step, depth), summed)] * gains[third, step]

        def square(row: Size) -> Reduction:
            wide = weighed(row, third, step).cast(F64)  # Squares of float32 would overflow or vanish.
            return Reduction(Reducer.SUM, (third, step), wide * wide)

        def nearest_power_of_two(row: Size) -> Expr:
            above = apply(Opcode.SQRT, squares[row] * (2 / depth)).cast(F32)
            return (above.bitcast(I32) & _EXPONENT_BITS).bitcast(F32)

        def dot(_: Size, row: Size, output: Size) -> Reduction:
            a0, a1, a2 = (Broadcast(left[row, n, step]) for n in range(3))
            b0, b1, b2 = (weights[n, step, output] for n in range(3))
            halves = InPlaceProduct.of(a0 + b1, a1 + b0), InPlaceProduct.of(a2, b2)
            return Reduction(Reducer.SUM, (step, half), case(half, halves))

        def corrected(band: Size, row: Size, output: Size) -> Expr:
            return (sums[band, row, output] - column_excess[output] - excess[row]) * unit[row]

        squares = compute("squares", (count,), square)
        unit = compute("unit", (count,), nearest_power_of_two)
        tiny = float(np.finfo(np.float32).tiny)
        reciprocal = compute("reciprocal", (count,), lambda row: 1 / apply(Opcode.MAX, tiny, unit[row]))
        left = compute("left", (count, 3, steps), lambda row, *at: weighed(row, *at) * reciprocal[row])
        excess = compute(
            "excess", (count,), lambda row: Reduction(Reducer.SUM, (step,), left[row, 0, step] * left[row, 1, step])
        )
        sums = compute("sums", (1, count, outputs), dot)
        return PairedStages(
            terms, squares, unit, reciprocal, left, excess, sums, compute("result", sums.shape, corrected)
        )


@dataclass(frozen=True)
class PairedMatMul(PairedLayer):
    def rows_and_terms(self, shape: Shape) -> tuple[Shape, Shape]:
        return shape[:-1], shape[-1:]

    def term(self, x: Tensor, row: Shape, term: Shape) -> Expr:
        return x[*row, *term]

    def evaluate_terms(self, dimensions: Dimensions, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class PairedConv(PairedLayer, Windowed):
    """Ungrouped. Each position has a unit of its own, so it needs its own copy of what is under the window."""

    def rows_and_terms(self, shape: Shape) -> tuple[Shape, Shape]:
        return self.window.result_shape(shape, 1)[:-1], (*self.window.size, shape[-1])

    def term(self, x: Tensor, row: Shape, term: Shape) -> Expr:
        return self.window.source(x, 0)[*self.window.under_taps((*row, 0), term[:-1]), term[-1]]

    def evaluate_terms(self, dimensions: Dimensions, x: Array) -> Array:
        return np.concatenate([under for _, under in self.window.shifted(dimensions, x, 0)], axis=-1)
