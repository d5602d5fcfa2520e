"""The matrix products that 32 threads of a GPU do together, as rows of data.

Each adds `left[rows, depth] @ right[depth, columns]` to `total[rows, columns]`. All three are fragments: matrices
that are spread over the registers of the 32 lanes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tensorkiln.core.dtypes import F16, F32, I8, I32, U8, DType
from tensorkiln.core.symbolic import Size
from tensorkiln.kernel.algorithm import Times
from tensorkiln.kernel.instructions import DotProduct

LANES = 32


@dataclass(frozen=True)
class Fragment:
    lines: int
    """The rows of `left` or of `total`, or the columns of `right`."""
    registers: int
    """In each lane."""
    place: Callable[[Size, Size], tuple[Size, Size]]
    """From a lane and a register to the line, and the position along that, of the first element that it holds."""


@dataclass(frozen=True)
class MatrixInstruction:
    name: str
    operand: DType
    accumulator: DType
    depth: int
    times: Times
    """Its meaning: the product of two elements, once they have the accumulator's type."""
    left: Fragment
    right: Fragment
    total: Fragment
    adjacent_columns: int
    """How many of a lane's registers of `total` lie side by side in a row."""
    products_per_cycle: int
    """In one multiprocessor."""
    uses_tensor_cores: bool

    @property
    def rows(self) -> int:
        return self.left.lines

    @property
    def columns(self) -> int:
        return self.right.lines


def _mma(name: str, operand: DType, accumulator: DType, times: Times) -> MatrixInstruction:
    """The layouts are those of the PTX manual for m16n8k16 on float16, which m16n8k32 has too, counted in words."""
    packed = 4 // operand.bytes
    left = Fragment(16, 4, lambda lane, n: (lane // 4 + 8 * (n % 2), packed * (lane % 4 + 4 * (n // 2))))
    right = Fragment(8, 2, lambda lane, n: (lane // 4, packed * (lane % 4 + 4 * n)))
    total = Fragment(16, 4, lambda lane, n: (lane // 4 + 8 * (n // 2), 2 * (lane % 4) + n % 2))
    return MatrixInstruction(name, operand, accumulator, 8 * packed, times, left, right, total, 2, 1024 * packed, True)


BYTE_PRODUCTS = DotProduct("mma", "cuda", U8, I8, "")
"""What `MMA_BYTES` does with two words. It has no spelling, since a single lane cannot run it."""
MMA_HALVES = _mma("mma_halves", F16, F32, operator.mul)
MMA_BYTES = _mma("mma_bytes", I32, I32, BYTE_PRODUCTS)


@cache
def multiply_adds(operand: DType) -> MatrixInstruction:
    """What any GPU has. Each lane holds the whole row and column of its one total, so it needs no other lane."""
    left = Fragment(4, 4, lambda lane, n: (lane // 8, n))
    right = Fragment(8, 4, lambda lane, n: (lane % 8, n))
    total = Fragment(4, 1, lambda lane, n: (lane // 8, lane % 8))
    return MatrixInstruction("fma", operand, operand.wide, 4, operator.mul, left, right, total, 1, 128, False)
