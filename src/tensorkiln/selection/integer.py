"""Layers on bytes as contractions of whole words, which then have the tiles and the schedules of float ones."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.core.dtypes import I8, I16, I32, I64, U8, U16
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.kernel.algorithm import Stage, Tensor, compute
from tensorkiln.kernel.expr import Expr, Index, guard
from tensorkiln.kernel.instructions import DotProduct, Word, part
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.schedules.family import Epilogue


@dataclass(frozen=True)
class Words:
    """The operands as one instruction takes them."""

    instruction: DotProduct
    groups: int = 1

    def activations(self, x: Tensor) -> Stage:
        """Each group's channels fill whole words. What the last has to spare meets weights of zero."""
        (channels,), depth = static_shape([x.shape[-1] // self.groups]), self.instruction.depth
        whole, count = channels // depth, self._count(x)

        def element(*i: Size) -> Expr:
            group, word = i[-1] // count, i[-1] % count
            usual, last = (
                self._word([x[*i[:-1], group * channels + at] for at in places])
                for places in (
                    [depth * word + n for n in range(depth)],
                    [min(depth * whole + n, channels - 1) for n in range(depth)],
                )
            )
            return guard([whole - 1 - word], usual, last)

        return compute("words", (*x.shape[:-1], self.groups * count), element)

    def _count(self, x: Tensor) -> int:
        return -(-static_shape([x.shape[-1] // self.groups])[0] // self.instruction.depth)

    def fill(self, byte: Expr) -> Expr:
        return self._word([byte] * self.instruction.depth)

    def _word(self, parts: list[Expr]) -> Expr:
        if self.instruction.right == I8:
            word, sign_bits = Word(self.instruction.accumulator, tuple(parts)), b"\x80" * len(parts)
            return word if self.instruction.left == U8 else word ^ int.from_bytes(sign_bits, signed=True)
        pair = Word(U16, tuple(parts)).cast(I32)
        return (pair | pair << 8) & 0x00FF00FF

    def weights(self, words: Tensor, x: Tensor, borrowing: bool = False) -> Tensor:
        """For 16-bit instructions they are widened, which happens when the model opens. For 8 terms, two are joined.

        With `borrowing`, a pair is the number `low + 65536 * high`, so that sums of pairs are pairs of sums.
        """
        if self.instruction.depth == 4:
            return words

        def joined(*i: Size) -> Expr:
            return Word(I64, tuple(words[*i[:-2], 2 * i[-2] + n, i[-1]] for n in range(2)))

        def element(*i: Size) -> Expr:
            word, first = words[*i[:-2], i[-2] // 2, i[-1]], Index(2 * (i[-2] % 2)).cast(I32)
            low, high = part(word, first, I8), part(word, first + 1, I8) << 16
            return low + high if borrowing else (low & 0xFFFF) | high

        shape = (*words.shape[:-2], self._count(x), words.shape[-1])
        return compute("widened", shape, element) if self.instruction.right == I16 else compute("joined", shape, joined)

    def product(self, x: Tensor, weights: Tensor, totals: Tensor) -> Stage:
        """A whole pointwise layer, for a kernel that goes on with its sums."""
        sums = MatMul().algorithm(self.activations(x), self.weights(weights, x), times=self.instruction)
        return (
            compute("sums", sums.shape, lambda *i: sums[i] + (totals[i[-1]] << 7))
            if self.instruction.left == I8
            else sums
        )

    def epilogue(self, epilogue: Epilogue, totals: Tensor) -> Epilogue:
        """An instruction with no unsigned operand saw each activation as 128 less."""
        if self.instruction.left != I8:
            return epilogue

        def apply(position: Shape, element: Expr) -> tuple[Expr, Size]:
            return epilogue.apply(position, element + (totals[position[-1]] << 7))

        return replace(epilogue, apply=apply)
