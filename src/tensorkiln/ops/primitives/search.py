"""Binary search in sorted rows."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import I64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, highest, index, minimum, product
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import Expr, Index, constant, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.stepwise import Stepwise

_ADDRESS_BITS = 48
"""A product of dimensions has a higher bound than this, but a row that long would not fit in memory."""


@dataclass(frozen=True)
class Search(Stepwise):
    """For each of `[rows, m]` values, how many entries of its row of an ascending `[rows, n]` table are below it."""

    counts_equal: bool
    """Those that equal it count too."""

    def infer(self, *operands: TensorType) -> TensorType:
        table, values = operands
        if table.dtype != values.dtype:
            raise ModelError(f"cannot search {table} for {values}")
        return TensorType(I64, values.shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        found = [
            row.searchsorted(x, "right" if self.counts_equal else "left") for row, x in zip(*operands, strict=True)
        ]
        return np.array(found, np.int64).reshape(operands[1].shape)

    def operations(self, *shapes: Shape) -> Size:
        return product(shapes[1]) * _bit_length(shapes[0][1])

    def algorithm(self, *operands: Tensor) -> Stage:
        """Finds the bits of each count from the highest down, for all values in step, so no load waits for another."""
        table, values = operands
        length, bits = table.shape[1], _bit_length(table.shape[1])
        counts, (row, at), step = compute("counts", values.shape, _zero), axes_of(values.shape), index("step", bits)

        def refined(count: Expr) -> Expr:
            more = count + (constant(I64, 1) << Index(bits - 1 - step))
            entry = lookup("probe", more - 1, length, lambda place: table[row, place])
            is_below = entry <= values[row, at] if self.counts_equal else entry < values[row, at]
            return select((more <= Index(length)) & is_below, more, count)

        add_update(counts, (row, step, at), (row, at), refined, (row, at))
        return counts


def _zero(*_: Size) -> Expr:
    return constant(I64, 0)


def _bit_length(size: Size) -> Size:
    return sum(minimum(size // 2**bit, 1) for bit in range(min(highest(size).bit_length(), _ADDRESS_BITS)))
