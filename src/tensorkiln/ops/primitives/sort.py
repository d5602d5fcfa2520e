"""Stable sorting and top-k. Every type and both directions come down to putting integer keys in ascending order."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.algorithms import sorting
from tensorkiln.algorithms.parallel import Field, sorted_rows
from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, I64, U8, U64, Array, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, highest, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, compute
from tensorkiln.ops.analysis.limits import as_positions
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import move_axis, reshape, with_rank
from tensorkiln.ops.primitives.stepwise import RowByRow

_FEWEST_ROWS_ACROSS = 8
_MOST_STEPS_ACROSS = 2048
"""Keys times places, for rows in lanes. In a longer row, so few keys displace any that skipping the others wins."""


@dataclass(frozen=True)
class SortOrder(RowByRow):
    """The positions of the `count` lowest keys of each row, lowest first. Of equal keys, the earlier comes first."""

    count: Size

    @property
    def sizes(self) -> Shape:
        return (self.count,)

    def infer(self, *operands: TensorType) -> TensorType:
        (keys,) = operands
        if not keys.dtype.is_integer or keys.dtype == U64:
            raise ModelError(f"keys must be integers that fit int64, not {keys}")
        return TensorType(I64, (*keys.shape[:-1], self.count))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.argsort(operands[0], kind="stable")[..., : dimensions.size(self.count)]

    def operations(self, *shapes: Shape) -> Size:
        """At least: how many keys are sorted depends on the data."""
        return product(shapes[0])

    def row_axes(self, *operands: Tensor) -> int:
        return len(operands[0].shape) - 1

    def algorithm(self, *operands: Tensor) -> Stage:
        return self._result(operands[0], sorting.lowest(sorting.widened(operands[0]), self.count))

    def algorithm_across_rows(self, *operands: Tensor) -> Stage | None:
        (keys,), most = operands, highest(self.count)
        is_short = most <= sorting.LONGEST_INSERTION and highest(keys.shape[-1]) * most <= _MOST_STEPS_ACROSS
        if not is_short or highest(keys.shape[-2]) < _FEWEST_ROWS_ACROSS:
            return None
        return self._result(keys, sorting.by_insertion(sorting.Entries(sorting.widened(keys)), self.count, skips=False))

    def _result(self, keys: Tensor, order: sorting.Order) -> Stage:
        return compute("order", (*keys.shape[:-1], self.count), lambda *i: order(i[:-1], i[-1]).cast(I64))

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        entries, shape = sorted_rows(operands[0], self.count), (*operands[0].shape[:-1], self.count)
        return compute("order", shape, lambda *i: entries[*i[:-1], Field.ORIGIN.value, i[-1]].cast(I64))


def sort_keys(x: Value) -> Value:
    """Integers in the order of the elements. The two zeros are equal, and so are all NaNs, which come last."""
    if x.dtype == U64:
        return ew.bitcast(ew.bit_xor(x, 1 << 63), I64)
    if not x.dtype.is_float:
        return ew.cast(x, U8) if x.dtype == BOOL else x
    bits = ew.bitcast(x, DType(f"int{8 * x.dtype.bytes}"))
    greatest = bits.dtype.limits[1]
    magnitude = ew.bit_and(bits, greatest)
    return ew.where(ew.is_nan(x), greatest, ew.where(ew.less(bits, 0), ew.negate(magnitude), magnitude))


def sort_order(x: Value, axis: int, count: Size | None = None, descending: bool = False) -> Value:
    """As a stable `numpy.argsort`, of which only the first `count` positions may be wanted."""
    count = x.shape[axis] if count is None else count
    for margin in (count, x.shape[axis] - count):
        x.graph.require(margin, f"cannot take {count} elements from axis {axis} of {x.type}")
    x.graph.require(LARGEST_DIMENSION - x.shape[axis], f"cannot sort more than {LARGEST_DIMENSION} elements")
    keys = move_axis(ew.bit_not(sort_keys(x)) if descending else sort_keys(x), axis, -1)
    order = as_positions(x.graph.add(SortOrder(count), with_rank(keys, 2)), x.shape[axis])
    return move_axis(reshape(order, (*keys.shape[:-1], count)), -1, axis)
