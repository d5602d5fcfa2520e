"""A product of blocks of int8 with packed weights, in the terms of the target's best instruction for it."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.dtypes import F32, I8, I16, I32
from tensorkiln.core.symbolic import Size, index
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, compute
from tensorkiln.kernel.byte_scaling import SCALE, STRIDE, SUM, TERMS, WORDS
from tensorkiln.kernel.expr import Expr, Index, guard
from tensorkiln.kernel.instructions import DotProduct
from tensorkiln.ops.primitives.packed import Unpack

_LOW_BYTES = 0x00FF00FF
"""Of each half of a word."""


@dataclass(frozen=True)
class ByteProducts:
    instruction: DotProduct
    unpack: Unpack
    scales: Tensor
    zeros: Tensor | None = None

    @property
    def _parts(self) -> int:
        """The instructions for a word of activations. One on int16 takes the even bytes, and another the odd."""
        return 2 if self.instruction.left == I16 else 1

    @property
    def _offset(self) -> int:
        """What makes the weights unsigned. An instruction that takes signed bytes can take whole ones as they are."""
        return 0 if (self.instruction.right, self.unpack.bits) == (I8, 8) else 1 << self.unpack.bits - 1

    def activations(self, x: Tensor) -> Tensor:
        """For an instruction on int16, each row is followed by its even bytes and then by its odd ones.

        A byte is the upper half of its int16, which needs no sign extension and makes it 256 times as large.
        """
        if self._parts == 1:
            return x
        length = x.shape[-1]

        def element(*i: Size) -> Expr:
            *row, at = i
            even, odd = x[*row, at - length] << 8, x[*row, at - 2 * length]
            return guard([length - 1 - at], x[i], guard([2 * length - 1 - at], even, odd) & ~_LOW_BYTES)

        return compute("halves", (*x.shape[:-1], 3 * length), element)

    def weights(self, words: Tensor) -> Stage:
        bits = self.unpack.bits
        sign_bits = (0x80808080 if bits == 8 else 0x88888888) - (1 << 32)

        def element(block: Size, term: Size, column: Size) -> Expr:
            place = block * WORDS + term // self._parts
            word = words[place * bits // 8, column]
            word = word ^ sign_bits if self._offset else word
            shift = 4 * (place % 2) * (bits == 4) + 8 * (term % self._parts)
            mask = (0x0F0F0F0F if bits == 4 else -1) & (_LOW_BYTES if self._parts == 2 else -1)
            return word if mask == -1 else (word >> Index(shift).cast(I32)) & mask

        return compute("levels", (self.unpack.depth // TERMS, WORDS * self._parts, words.shape[-1]), element)

    def algorithm(self, *operands: Tensor, times: Times) -> Stage:
        x, levels = operands
        block, term = index("block", levels.shape[0]), index("word", levels.shape[1])
        start, group = block * STRIDE, block * TERMS // self.unpack.block

        def element(*i: Size) -> Reduction:
            *row, column = i
            section = 0 if self._parts == 1 else (1 + term % 2) * levels.shape[0] * STRIDE
            left = x[*row, section + start + term // self._parts]
            total = x[*row, start + SUM]
            products = self._without_offset(times(left, levels[block, term, column]), total).cast(F32)
            if self.zeros:
                products -= self.zeros[group, column] * total.cast(F32)
            value = products * self.scales[group, column] * x[*row, start + SCALE].bitcast(F32)
            return Reduction(Reducer.SUM, (block, term), value)

        return compute("product", (*x.shape[:-1], levels.shape[-1]), element)

    def _without_offset(self, sums: Expr, total: Expr) -> Expr:
        if self.instruction.keeps_pairs:  # With the offset out, the sum of the two fits in the upper half.
            return ((sums << 16) + sums - total * (self._offset << 16)) >> 16
        sums = sums >> 8 if self._parts == 2 else sums
        return sums - total * self._offset if self._offset else sums
