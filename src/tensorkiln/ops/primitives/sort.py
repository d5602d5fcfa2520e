"""Stable sorting and top-k. Every type and both directions come down to putting integer keys in ascending order."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tensorkiln.algorithms.parallel import Field, sorted_rows
from tensorkiln.core.dtypes import BOOL, I64, U8, U64, Array, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, ceil_div, highest, index, maximum, minimum, product, typical
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, compute, lesser
from tensorkiln.kernel.expr import Expr, Index, case, constant, equal, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.analysis.limits import as_positions
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reshape
from tensorkiln.ops.primitives.stepwise import Stepwise

_LONGEST_INSERTION = 32
"""If every key displaces all of these, inserting takes about as long as merging. Usually few keys displace any."""
_ADDRESS_BITS = 60
"""A product of dimensions has a higher bound than this, but a row that long would not fit in memory."""
_NARROWEST_BLOCK = 4
"""Blocks of this many keys halve the number that are merged."""


@dataclass(frozen=True)
class SortOrder(Stepwise):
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

    @property
    def inserts(self) -> bool:
        return highest(self.count) <= _LONGEST_INSERTION

    def operations(self, *shapes: Shape) -> Size:
        return product(shapes[0]) * (1 if self.inserts else _merge_levels(shapes[0][-1]))

    def algorithm(self, *operands: Tensor) -> Stage:
        return (_by_insertion if self.inserts else _by_merging)(operands[0], self.count)

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        entries, shape = sorted_rows(operands[0], self.count), (*operands[0].shape[:-1], self.count)
        return compute("order", shape, lambda *i: entries[*i[:-1], Field.ORIGIN.value, i[-1]].cast(I64))


def _by_insertion(keys: Tensor, count: Size) -> Stage:
    """Keeps the best so far in order. A key that does not beat the last of them costs one comparison."""
    *outer, length = keys.shape
    best = compute("best", (*outer, count), lambda *_: constant(I64, 0))
    row, candidate, step = axes_of(outer), index("candidate", length), index("step", count)

    def beats(slot: Size) -> Expr:
        is_vacant = Index(slot) >= Index(candidate)
        return is_vacant | (keys[*row, candidate] < lookup("held", best[*row, slot], length, lambda at: keys[*row, at]))

    slot = count - 1 - step  # From the back, so that an entry moves down before it is overwritten.
    above = maximum(slot - 1, 0)

    def inserted(present: Expr) -> Expr:
        moves_down = (Index(slot) > 0) & beats(above)
        return select(moves_down, best[*row, above], select(beats(slot), Index(candidate), present))

    add_update(best, (*row, candidate, step), (*row, slot), inserted, row, {candidate: beats(count - 1)})
    return best


class _Field(IntEnum):
    """What a merge writes for each element, in this order."""

    SOURCE = 0
    """Where it was before this merge. That also tells the next iteration how far each of the two runs is used up."""
    KEY = 1
    ORIGIN = 2


def _merge_levels(length: Size) -> Size:
    """The ceiling of the binary logarithm, which is the number of bits in the last position."""
    last = maximum(length - 1, 0)
    return sum(minimum(last // 2**bit, 1) for bit in range(min(highest(last).bit_length(), _ADDRESS_BITS)))


def _by_merging(keys: Tensor, count: Size) -> Stage:
    """Bottom-up merge sort. Each level merges pairs of sorted runs from one side of a buffer into the other."""
    *outer, length = keys.shape
    levels, row = _merge_levels(length), axes_of(outer)

    def unsorted(*i: Size) -> Expr:
        return case(i[-2], [Index(i[-1]), keys[*i[:-3], i[-1]].cast(I64), Index(i[-1])])

    runs = compute("runs", (*outer, 2, len(_Field), length), unsorted)
    level, place, field = axes_of({"level": levels, "place": length, "field": len(_Field)})
    old, new = level % 2, (level + 1) % 2

    def before(wanted: Size, position: Expr) -> Expr:
        return lookup("merged", position, length, lambda at: runs[*row, old, wanted, at])

    here, end, width = Index(place), Index(length), constant(I64, 1) << Index(level)
    start = here & -(width + width)
    middle, stop = lesser(start + width, end), lesser(start + width + width, end)
    # The heads of the two runs add up to `middle + here`, and the one that was taken last has moved on by one.
    taken = runs[*row, new, _Field.SOURCE.value, maximum(place - 1, 0)]
    left = select(equal(here, start), start, select(taken < middle, taken + 1, middle + here - (taken + 1)))
    right = middle + here - left
    left_is_next = (right >= stop) | (
        (left < middle) & (before(_Field.KEY.value, left) <= before(_Field.KEY.value, right))
    )
    moved = before(field, runs[*row, new, _Field.SOURCE.value, place])
    written = case(field, [select(left_is_next, left, right), moved, moved])
    add_update(runs, (*row, level, place, field), (*row, new, field, place), lambda _: written, row)
    return compute("order", (*outer, count), lambda *i: runs[*i[:-1], levels % 2, _Field.ORIGIN.value, i[-1]])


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
    keys = ew.bit_not(sort_keys(x)) if descending else sort_keys(x)
    return move_axis(as_positions(_lowest(move_axis(keys, axis, -1), count), x.shape[axis]), -1, axis)


def _lowest(keys: Value, count: Size) -> Value:
    """A `SortOrder` that merges few keys if few are wanted: those lie in the `count` blocks with the lowest minima.

    With blocks of `sqrt(n / count)` keys, the minima and the contenders are equally many, and fewest together.
    """
    graph, (*outer, length), last = keys.graph, keys.shape, keys.rank - 1
    width = math.isqrt(typical(length) // max(typical(count), 1))
    if SortOrder(count).inserts or width < _NARROWEST_BLOCK:
        return graph.add(SortOrder(count), keys)
    blocks = maximum(ceil_div(length, width), count)
    # The padding loses every tie, since it comes last.
    keys = pad(keys, [*[(0, 0)] * last, (0, blocks * width - length)], keys.dtype.limits[1])
    minima = reshape(reduce(Reducer.MIN, reshape(keys, (*outer, blocks, width)), [last + 1]), (*outer, blocks))
    chosen = graph.add(SortOrder(count), minima)
    chosen = pick_along_axis(chosen, graph.add(SortOrder(count), chosen), last)  # In order again, for the ties.
    contenders = ew.add(ew.multiply(unsqueeze(chosen, [last + 1]), width), positions(graph, width))
    contenders = reshape(contenders, (*outer, count * width))
    return pick_along_axis(contenders, graph.add(SortOrder(count), pick_along_axis(keys, contenders, last)), last)
