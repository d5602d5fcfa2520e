"""Determinants, inverses and solutions of small dense systems, by elimination. The leading axes are a batch.

Each step clears one column with a few elementwise kernels over the whole matrix, which suits many small matrices
rather than a large one.
"""

from collections.abc import Callable
from typing import NamedTuple

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import diagonals, positions, triangle
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.shaping import split, squeeze, unsqueeze
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import control
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_shapes, broadcast_to, reindex, respell, slice_axis

_MOST_UNROLLED_STEPS = 32
"""Unrolled steps fold for constants and run on a GPU, but each has kernels of its own. More become a loop."""


class Solution(NamedTuple):
    result: Value
    failed_at: Value
    """For each matrix, the first step that found no usable pivot, counted from 1 as in LAPACK. Otherwise 0."""


def pivots(x: Value) -> Value:
    """For each matrix, a vector whose product is its determinant."""
    x = _square(x)
    return _diagonal(_stepwise(_eliminate, x, x.shape[-1]))


def determinant(x: Value) -> Value:
    return squeeze(reduce(Reducer.PRODUCT, pivots(x), [x.rank - 2]), [x.rank - 2])


def solve(a: Value, b: Value) -> Solution:
    """The matrix `x` with `a @ x == b`. The batches broadcast."""
    a = _square(a)
    order, batch = a.shape[-1], broadcast_shapes(a.graph, a.shape[:-2], b.shape[:-2])
    system = concat([broadcast_to(part, (*batch, *part.shape[-2:])) for part in (a, b)], len(batch) + 1)
    cleared, scaled = split(_stepwise(_eliminate, system, order), len(batch) + 1, (order, b.shape[-1]))
    divisors = _diagonal(cleared)
    return Solution(ew.divide(scaled, unsqueeze(divisors, [divisors.rank])), _first(ew.equal(divisors, 0)))


def invert(x: Value) -> Solution:
    order = _square(x).shape[-1]
    return solve(x, ew.cast(ew.equal(diagonals(x.graph, order, order), 0), x.dtype))


def cholesky(x: Value) -> Solution:
    """The lower triangle `l` with `l @ l.T == x`. Only the lower triangle of `x` is read."""
    x = _square(x)
    factor = triangle(_stepwise(_factor_column, x, x.shape[-1]), 0, upper=False)
    return Solution(factor, _first(ew.bit_not(ew.less(0, _diagonal(factor)))))


def _square(x: Value) -> Value:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"it needs matrices of floats, not {x.type}")
    x.graph.require_equal(x.shape[-2], x.shape[-1], f"the matrices must be square, unlike {x.type}")
    return respell(x, (*x.shape[:-1], x.shape[-2]))


def _stepwise(step: Callable[[Value, Value], Value], x: Value, count: Size) -> Value:
    """`step` gets the matrices and the number of a column."""
    graph = x.graph
    if not isinstance(count, int) or count > _MOST_UNROLLED_STEPS:
        return control.loop(graph, [x], lambda at, state: control.Pass([step(state[0], at)]), graph.sizes(count))[0]
    for at in range(count):
        x = step(x, graph.constant(at, I64))
    return x


def _eliminate(x: Value, at: Value) -> Value:
    """A step of Gauss-Jordan elimination with partial pivoting. Of the columns so far, only the diagonal is kept up."""
    down, across = x.rank - 2, x.rank - 1
    row, column = (positions(x.graph, x.shape[axis], axis, x.rank) for axis in (down, across))
    best = position_of(Reducer.MAX, ew.where(ew.less(row, at), -1, ew.absolute(_line(x, at, across))), down)
    source = ew.where(ew.equal(row, at), best, ew.where(ew.equal(row, best), at, row))
    x = pick_along_axis(x, squeeze(broadcast_to(source, (*x.shape[:-1], 1)), [across]), down)
    # Negating one of two swapped rows keeps the determinant, as well as the solution.
    x = ew.where(ew.less(row, source), ew.negate(x), x)
    pivot_row = _line(x, at, down)
    pivot = _line(pivot_row, at, across)
    # Below a pivot of zero there are only zeros, and nothing to eliminate.
    factors = ew.divide(_line(x, at, across), ew.where(ew.equal(pivot, 0), 1, pivot))
    is_done = ew.bit_or(ew.equal(row, at), ew.less_equal(column, at))
    return ew.where(is_done, x, ew.subtract(x, ew.multiply(factors, pivot_row)))


def _factor_column(x: Value, at: Value) -> Value:
    """Finishes one column of a Cholesky factor, and takes its outer product off the columns after it."""
    down, across = x.rank - 2, x.rank - 1
    column, entries = positions(x.graph, x.shape[across], across, x.rank), _line(x, at, across)
    finished = ew.divide(entries, ew.sqrt(_line(entries, at, down)))
    rest = ew.subtract(x, ew.multiply(finished, unsqueeze(squeeze(finished, [across]), [down])))
    return ew.where(ew.less(column, at), x, ew.where(ew.equal(column, at), finished, rest))


def _line(x: Value, at: Value, axis: int) -> Value:
    """One row or column, whose axis stays."""
    if at.scalar is not None:
        return slice_axis(x, axis, int(at.scalar), 1)
    return unsqueeze(x.graph.add(Gather(axis), x, at), [axis])


def _diagonal(x: Value) -> Value:
    return reindex(x, x.shape[:-1], lambda *i: (*i, i[-1]))


def _first(flags: Value) -> Value:
    """The first true position on the last axis, counted from 1, or 0."""
    graph, axis, length = flags.graph, flags.rank - 1, flags.shape[-1]
    places = ew.where(flags, positions(graph, length, axis, flags.rank), graph.sizes(length))
    first = squeeze(reduce(Reducer.MIN, places, [axis]), [axis])
    return ew.where(ew.less(first, graph.sizes(length)), ew.add(first, 1), 0)
