"""Picking the elements that meet a condition. How many there are is a size that only a run finds out."""

from typing import NamedTuple

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, I32, I64
from tensorkiln.core.errors import ModelError, SymbolicSizeError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size, at_most, maximum, product
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.analysis.limits import as_positions
from tensorkiln.ops.composites.arithmetic import remainder
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick, require_valid
from tensorkiln.ops.composites.shaping import split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape, slice_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.scatter import put
from tensorkiln.ops.primitives.sort import sort_keys, sort_order

WIDEST_UNIQUE_SLICE = 64
"""Slices are sorted once for each of their elements, and each sort is a kernel."""


def count_true(mask: Value) -> Value:
    """In each row."""
    return reduce(Reducer.SUM, ew.cast(mask, I64), [mask.rank - 1])


def true_positions(mask: Value, count: Size) -> Value:
    """Where each row is true, in order and then filled up with zeros. No row may be true in over `count` places."""
    graph, last = mask.graph, mask.rank - 1
    # The false ones all go to one spare place at the front.
    ones = ew.cast(mask, I32 if at_most(mask.shape[last], LARGEST_DIMENSION) else I64)
    places = ew.where(mask, scan(Reducer.SUM, ones, last), 0)
    own = reindex(positions(graph, mask.shape[last]), mask.shape, lambda *i: i[last:])
    found = put(full(graph.constant(0, I64), (*mask.shape[:last], count + 1)), places, own, last)
    return slice_axis(found, last, 1, count)


def flat_nonzero(x: Value, hint: str) -> Value:
    """As `numpy.flatnonzero`. The hint names the length of the result."""
    mask = reshape(ew.cast(x, BOOL), (x.type.elements,))
    return true_positions(mask, x.graph.measure(count_true(mask), hint, x.type.elements))


def coordinates_of(flat: Value, shape: Shape) -> list[Value]:
    """As `numpy.unravel_index`."""
    coordinates = []
    for size in shape[:0:-1]:
        coordinates.append(remainder(flat, flat.graph.sizes(size)))
        flat = ew.divide(flat, flat.graph.sizes(size))
    return [flat, *reversed(coordinates)][: len(shape)]


def nonzero(x: Value) -> Value:
    """A row for each axis, and a column for each element that is not zero."""
    flat = unsqueeze(flat_nonzero(x, "nonzero"), [0])
    rows = list(map(as_positions, coordinates_of(flat, x.shape), x.shape))
    return concat(rows, 0) if x.rank else slice_axis(flat, 0, 0, 0)


def compress(x: Value, axis: int, condition: Value) -> Value:
    """As `numpy.compress`: the condition may be shorter than the axis, and longer if the rest of it is false."""
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition must be a vector of booleans, not {condition.type}")
    chosen = flat_nonzero(condition, "compressed")
    if not at_most(condition.shape[0], x.shape[axis]):
        require_valid(chosen, x.shape[axis], f"the condition is true past the end of an axis of size {x.shape[axis]}")
    return x.graph.add(Gather(axis), x, chosen)


class Unique(NamedTuple):
    slices: Value
    firsts: Value
    """Where each of them first occurs."""
    inverse: Value
    """Which of them is at each position of the input."""
    counts: Value


def unique(x: Value, axis: int, ascending: bool) -> Unique:
    """The different slices along an axis, in lexicographic order or else in that of their first occurrences."""
    graph, length, width = x.graph, x.shape[axis], product((*x.shape[:axis], *x.shape[axis + 1 :]))
    if not isinstance(width, int) or not 1 <= width <= WIDEST_UNIQUE_SLICE:
        refusal = UnsupportedError if isinstance(width, int) else SymbolicSizeError
        raise refusal(f"a slice must have a fixed size from 1 to {WIDEST_UNIQUE_SLICE}, not {width}")
    keys = reshape(move_axis(sort_keys(x), axis, 0), (length, width))
    last, *others = (reshape(column, (length,)) for column in reversed(split(keys, 1, [1] * width)))
    # Each sort is stable, so the less significant columns break its ties.
    order = sort_order(last, 0)
    for column in others:
        order = pick(order, [sort_order(pick(column, [order]), 0)])

    rows = pick(keys, [order])
    above = reindex(rows, rows.shape, lambda row, column: (maximum(row - 1, 0), column))
    repeats = reshape(reduce(Reducer.MIN, ew.equal(rows, above), [1]), (length,))
    is_first = ew.bit_or(ew.bit_not(repeats), ew.equal(positions(graph, length), 0))
    firsts = pick(order, [flat_nonzero(is_first, "unique")])
    groups = ew.subtract(scan(Reducer.SUM, ew.cast(is_first, I64), 0), 1)
    inverse = put(groups, order, groups, 0)
    if not ascending:
        by_occurrence = sort_order(firsts, 0)
        renumbered = put(by_occurrence, by_occurrence, positions(graph, firsts.shape[0]), 0)
        firsts, inverse = pick(firsts, [by_occurrence]), pick(renumbered, [inverse])
    zeros, ones = full(graph.constant(0, I64), firsts.shape), full(graph.constant(1, I64), (length,))
    return Unique(graph.add(Gather(axis), x, firsts), firsts, inverse, put(zeros, inverse, ones, 0, "add"))
