"""Products in float16 that keep the range of float32.

A row of activations, or a column of weights, is scaled by a power of two to a peak between 8 and 16, and rounded.
Infinities and NaN need no care, since float16 has them.

Each addition in float16 rounds at the size of the sum so far, so the sums are short, and have three levels. A chain
adds 8 products, a run adds up to 8 chains, and the runs are added in float32. A run's sum stays within 16,384.

A row is stored as the bits of its terms, and then a vector of copies of its float32 scale.
"""

from __future__ import annotations

from typing import NamedTuple, Self

from tensorkiln.core.dtypes import F32, I32, U16
from tensorkiln.core.symbolic import Shape, Size, index
from tensorkiln.kernel.algorithm import Stage, Tensor, compute
from tensorkiln.kernel.block_scaling import peak_bits
from tensorkiln.kernel.expr import Expr, Index, Opcode, apply, guard
from tensorkiln.kernel.instructions import Word, narrowed, part

PEAK_EXPONENT = 4
HEADROOM = 2.0**16
"""Rows' scales are this much too small, and columns' too large. So 2,048 products times a row's scale stay below that
row's peak, and cannot overflow before the column's scale is applied."""
LANES = 8
"""Also the terms in a chain, which one load of a row brings."""
_MOST_CHAINS = 8
"""A chain takes 9 slots, and widening a run's sum 7 more. The error is then 2.3 times that of rounding the operands."""


class Runs(NamedTuple):
    runs: int
    chains: int
    """In each. Zeros fill the last."""

    @classmethod
    def of(cls, depth: int) -> Self:
        options = (cls(-(-depth // (chains * LANES)), chains) for chains in range(1, _MOST_CHAINS + 1))
        return min(options, key=lambda each: each.runs * (9 * each.chains + 7))

    @property
    def depth(self) -> int:
        return self.runs * self.chains * LANES


def scale_of(rows: Tensor, row: Shape) -> Expr:
    first = rows.shape[-1] - LANES
    return Word(I32, (rows[*row, first], rows[*row, first + 1])).bitcast(F32)


class Float16Stages(NamedTuple):
    """As those of `block_scaling.rounded`, with the whole row as one block."""

    terms: Stage
    peak: Stage
    power: Stage
    words: Stage


def rounded_to_float16(x: Tensor, runs: Runs) -> Float16Stages:
    *rows, depth = x.shape
    shape, term, length = (*rows, 1), index("term", runs.depth), runs.depth + LANES

    def power_of_two(*i: Size) -> Expr:
        """A peak whose exponent field is `e` lies below `2 ** (e - 126)`."""
        field = 127 + PEAK_EXPONENT + 126 - (peak[i] >> 23)
        return (apply(Opcode.MIN, field, 254) << 23).bitcast(F32)

    def word(*i: Size) -> Expr:
        *row, place = i
        scale = (1 / HEADROOM / power[row]).bitcast(I32)
        half_of_scale = part(scale, Index(place).cast(I32) & 1, U16).cast(U16)
        return guard([runs.depth - 1 - place], narrowed(terms[i] * power[row]), half_of_scale)

    terms = compute("terms", (*shape, length), lambda *i: guard([depth - 1 - i[-1]], x[*i[:-2], i[-1]], 0))
    peak = peak_bits(terms, term)
    power = compute("power", shape, power_of_two)
    return Float16Stages(terms, peak, power, compute("words", (*shape, length), word))
