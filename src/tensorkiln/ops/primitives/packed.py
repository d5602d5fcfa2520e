"""Float weights that stay in memory as small integers, and are scaled where they are read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, I8, I32, Array, DType
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, compute
from tensorkiln.kernel.expr import Expr, Index
from tensorkiln.kernel.instructions import part
from tensorkiln.ops.primitives.integer import unpacked
from tensorkiln.ops.primitives.primitive import Primitive


@dataclass(frozen=True)
class Unpack(Primitive):
    """`[..., depth, outputs]`, from the words of `integer.packed`, and each block's scale and maybe zero point."""

    folds = False
    bits: int
    depth: int
    block: int
    """Along the depth."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*operands[0].shape[:-2], self.depth, operands[0].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        scales, *zeros = (np.repeat(each, self.block, -2)[..., : self.depth, :] for each in operands[1:])
        return np.asarray((unpacked(operands[0], self.bits, self.depth).astype(np.float32) - sum(zeros)) * scales)

    def algorithm(self, *operands: Tensor) -> Stage:
        words, scales, *zeros = operands
        count, dtype = 32 // self.bits, I8 if self.bits == 8 else DType.I4

        def element(*i: Size) -> Expr:
            *matrix, k, n = i
            levels = part(words[*matrix, k // count, n], Index(k % count).cast(I32), dtype).cast(F32)
            block = (*matrix, k // self.block, n)
            return (levels - zeros[0][block] if zeros else levels) * scales[block]

        return compute("unpacked", (*words.shape[:-2], self.depth, words.shape[-1]), element)
