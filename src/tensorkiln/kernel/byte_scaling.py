"""Activations rounded to int8 at run time, in short blocks, so that an outlier costs only its neighbours their digits.

A block is stored as int32 words: its bytes in order, its float32 scale, and the sum of its bytes. Instructions take
one operand unsigned, and that is the weights, whose nibbles then need only a mask. The sum takes their offset out.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.core.dtypes import F32, I32, U8
from tensorkiln.core.symbolic import Size, index
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, compute
from tensorkiln.kernel.block_scaling import ROUNDER, peak_bits
from tensorkiln.kernel.expr import Expr, Opcode, apply, case, fma, guard
from tensorkiln.kernel.instructions import Word

TERMS, WORDS, LARGEST = 32, 8, 127
SCALE, SUM, STRIDE = WORDS, WORDS + 1, WORDS + 2
"""Places among a block's words, and how many those are."""
LEAST_PEAK = 1e-35
"""Its reciprocal times `LARGEST` is finite."""
_ROUNDER_BITS = 0x4B400000


class ByteStages(NamedTuple):
    """All start with the axes of a row, and that of its blocks."""

    terms: Stage
    peak: Stage
    factor: Stage
    levels: Stage
    total: Stage
    bytes: Stage
    words: Stage


def rounded_to_bytes(x: Tensor) -> ByteStages:
    """Along the last axis, which holds whole blocks. One with an infinity or a NaN has NaN for its scale."""
    shape, term = (*x.shape[:-1], x.shape[-1] // TERMS), index("term", TERMS)

    def largest(*block: Size) -> Expr:
        return apply(Opcode.MAX, LEAST_PEAK, peak[block].bitcast(F32))

    def word(*i: Size) -> Expr:
        *block, place = i
        scale = largest(*block) * (1 / LARGEST) + (largest(*block) - largest(*block))
        packed = Word(I32, tuple(narrow[*block, 4 * place + n] for n in range(4)))
        return guard([WORDS - 1 - place], packed, case(place - WORDS, [scale.bitcast(I32), total[block]]))

    terms = compute("terms", (*shape, TERMS), lambda *i: x[*i[:-2], i[-2] * TERMS + i[-1]])
    peak = peak_bits(terms, term)
    factor = compute("factor", shape, lambda *i: LARGEST / largest(*i))
    levels = compute(
        "levels", terms.shape, lambda *i: fma(terms[i], factor[i[:-1]], ROUNDER).bitcast(I32) - _ROUNDER_BITS
    )
    total = compute("total", shape, lambda *i: Reduction(Reducer.SUM, (term,), levels[*i, term]))
    narrow = compute("bytes", terms.shape, lambda *i: levels[i].cast(U8))
    return ByteStages(terms, peak, factor, levels, total, narrow, compute("words", (*shape, STRIDE), word))
