"""Products in int16 with the accuracy of float16.

A row of activations, or a column of weights, is cut into blocks along the depth. Each block is scaled to a Euclidean
norm of 46,000, or less if an element would pass 32,767, and rounded. No partial sum of two such blocks' products
overflows an int32, by the inequality of Cauchy and Schwarz. The blocks' sums are exact, and are added up in float32.

A block is stored as int32 words, with its float32 scale after them. Word `n` of `m` holds the terms `n` and `m + n`,
so that rounding needs no shuffle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from tensorkiln.core.dtypes import F32, I32
from tensorkiln.core.symbolic import Size, Symbol, ceil_div, index, maximum
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, compute
from tensorkiln.kernel.expr import Expr, Index, Opcode, apply, fma, guard, select

NORM, LARGEST = 46_000, 32_767
"""Rounding adds under 12 to a block's norm, and 46,340 squared is still an int32."""
UNIT = 32 / LARGEST
"""A 1 among activations stands for their scale times this. Their scale is then below their peak, and so finite."""
_MOST_WORDS = 256
"""The error grows with the square root of a block's length. At 512 terms it is two thirds of float16's."""
_WIDEST_VECTOR = 16
_INFINITY = 2.0**20
"""What an infinity becomes in a block that is scaled to below 4. The other terms then round to zero."""
_INFINITY_BITS = 0x7F800000
ROUNDER = 1.5 * 2**23
"""A float32 of this size has a whole number in its low bits."""


@dataclass(frozen=True)
class Blocks:
    count: Size
    words: Size
    """In each. Zeros fill the last."""

    @classmethod
    def of(cls, depth: Size) -> Self:
        count = maximum(ceil_div(depth, 2 * _MOST_WORDS), 1)
        return cls(count, ceil_div(depth, 2 * count))

    @property
    def terms(self) -> Size:
        return 2 * self.words


def scaled(products: Expr, left_scale: Expr, right_scale: Expr) -> Expr:
    """The right operand's scale comes first, since it cancels the size of the integers."""
    return products.cast(F32) * right_scale.bitcast(F32) * left_scale.bitcast(F32)


def peak_bits(terms: Stage, term: Symbol) -> Stage:
    """The bits of each block's largest magnitude. As integers, a NaN is larger than an infinity."""

    def peak(*block: Size) -> Reduction:
        return Reduction(Reducer.MAX, (term,), terms[*block, term].bitcast(I32) & 0x7FFFFFFF)

    return compute("peak", terms.shape[:-1], peak)


class RoundingStages(NamedTuple):
    """All start with the axes of a row, and that of its blocks."""

    terms: Stage
    peak: Stage
    power: Stage
    """Of two, which brings the peak near 1, so that no square overflows or vanishes."""
    units: Stage
    squares: Stage
    extent: Stage
    """The unit that becomes `LARGEST`."""
    factor: Stage
    words: Stage
    """With the scale after them."""


def rounded(x: Tensor, blocks: Blocks, gain: float = 1) -> RoundingStages:
    """Along the last axis, with the scales multiplied by `gain`.

    A block with one infinity keeps only its sign, under an infinite scale. One with more, whose products may cancel,
    or with a NaN, has NaN for its scale.
    """
    shape, term = (*x.shape[:-1], blocks.count), index("term", blocks.terms)

    def unit(*i: Size) -> Expr:
        value = apply(Opcode.MAX, apply(Opcode.MIN, terms[i] * power[i[:-1]], _INFINITY), -_INFINITY)
        return guard([blocks.terms - 1 - i[-1]], value, 0)

    def largest_unit(*i: Size) -> Expr:
        highest = apply(Opcode.MIN, peak[i].bitcast(F32) * power[i], _INFINITY)
        by_norm = apply(Opcode.SQRT, squares[i]) * (LARGEST / NORM)
        return apply(Opcode.MAX, apply(Opcode.MAX, by_norm, highest), 2.0**-30)

    def scale(*i: Size) -> Expr:
        special = select(squares[i] < 1.5 * _INFINITY**2, peak[i].bitcast(F32), math.nan)
        return select(peak[i] < _INFINITY_BITS, extent[i] * (gain / LARGEST / UNIT) / power[i], special)

    def word(*i: Size) -> Expr:
        *block, place = i
        pair = _pair(units[*block, place], units[*block, blocks.words + place], factor[block])
        last = select(Index(place - blocks.words).cast(I32) < 0, pair, scale(*block).bitcast(I32))
        return guard([blocks.words // _WIDEST_VECTOR * _WIDEST_VECTOR - 1 - place], pair, last)

    terms = _in_blocks(x, blocks)
    peak = peak_bits(terms, term)
    power = compute("power", shape, lambda *i: (apply(Opcode.MAX, 254 - (peak[i] >> 23), 1) << 23).bitcast(F32))
    units = compute("units", (*shape, blocks.terms + 1), unit)
    squares = compute("squares", shape, lambda *i: Reduction(Reducer.SUM, (term,), units[*i, term] * units[*i, term]))
    extent = compute("extent", shape, largest_unit)
    factor = compute("factor", shape, lambda *i: LARGEST / extent[i])
    words = compute("words", (*shape, blocks.words + 1), word)
    return RoundingStages(terms, peak, power, units, squares, extent, factor, words)


def rounded_shares(x: Tensor, blocks: Blocks) -> tuple[Stage, ...]:
    """For numbers from 0 to 1, such as a softmax's, which need only their norm. The last stage has the words."""
    shape, term, terms = (*x.shape[:-1], blocks.count), index("term", blocks.terms), _in_blocks(x, blocks)

    def word(*i: Size) -> Expr:
        *block, place = i
        pair = _pair(terms[*block, place], terms[*block, blocks.words + place], factor[block])
        return guard([blocks.words - 1 - place], pair, (norm[block] * (1 / LARGEST / UNIT)).bitcast(I32))

    squares = compute("squares", shape, lambda *i: Reduction(Reducer.SUM, (term,), terms[*i, term] * terms[*i, term]))
    norm = compute("norm", shape, lambda *i: apply(Opcode.MAX, 2.0**-60, apply(Opcode.SQRT, squares[i])))
    factor = compute("factor", shape, lambda *i: LARGEST / norm[i])
    return squares, norm, factor, compute("words", (*shape, blocks.words + 1), word)


def _in_blocks(x: Tensor, blocks: Blocks) -> Stage:
    def term(*i: Size) -> Expr:
        at, depth = i[-2] * blocks.terms + i[-1], x.shape[-1]
        return guard([depth - 1 - at] * (depth != blocks.count * blocks.terms), x[*i[:-2], at], 0)

    return compute("terms", (*x.shape[:-1], blocks.count, blocks.terms), term)


def _pair(low: Expr, high: Expr, factor: Expr) -> Expr:
    low, high = (fma(term, factor, ROUNDER).bitcast(I32) for term in (low, high))
    return (low & 0xFFFF) | (high << 16)
