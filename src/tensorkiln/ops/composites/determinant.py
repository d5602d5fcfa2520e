"""Determinants, by Gaussian elimination with partial pivoting. Each step leaves a matrix that is one smaller."""

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.shaping import split
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape

LARGEST_ORDER = 32
"""Each step is a few kernels of its own."""


def determinant(x: Value) -> Value:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"it needs matrices of floats, not {x.type}")
    *batch, order, width = x.shape
    if not isinstance(order, int) or not isinstance(width, int) or order > LARGEST_ORDER:
        raise UnsupportedError(f"the matrices must have a fixed size of at most {LARGEST_ORDER}, unlike {x.type}")
    if order != width:
        raise ModelError(f"the matrices must be square, unlike {x.type}")
    down, across = x.rank - 2, x.rank - 1
    result = full(x.graph.constant(1, x.dtype), (*batch, 1, 1))
    for size in range(order, 0, -1):
        largest = position_of(Reducer.MAX, ew.absolute(split(x, across, (1, size - 1))[0]), down)
        row = positions(x.graph, size, down, x.rank)
        swap = ew.where(ew.equal(row, 0), largest, ew.where(ew.equal(row, largest), 0, row))
        first, others = split(pick_along_axis(x, broadcast_to(swap, x.shape), down), down, (1, size - 1))
        (pivot, beside), (below, rest) = (split(part, across, (1, size - 1)) for part in (first, others))
        result = ew.multiply(result, ew.where(ew.equal(largest, 0), pivot, ew.negate(pivot)))
        # Below a pivot of zero there are only zeros, and nothing to eliminate.
        x = ew.subtract(rest, ew.multiply(ew.divide(below, ew.where(ew.equal(pivot, 0), 1, pivot)), beside))
    return reshape(result, batch)
