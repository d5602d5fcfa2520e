"""Tensors whose elements follow from their positions."""

import math

from tensorkiln.core import symbolic
from tensorkiln.core.dtypes import I64, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Polynomial, Shape, Size, ceil_div
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.shaping import require_sizes
from tensorkiln.ops.primitives.elementwise import add, cast, less_equal, multiply, subtract, where
from tensorkiln.ops.primitives.movement import Iota
from tensorkiln.ops.primitives.reindex import reindex, reshape


def full(scalar: Value, shape: Shape) -> Value:
    require_sizes(scalar.graph, shape)
    return reindex(scalar, shape, lambda *_: ())


def positions(graph: Graph, length: Size, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2 and so on along one axis. The other axes have size 1."""
    return reshape(graph.add(Iota(length)), [length if other == axis else 1 for other in range(rank)])


def arange(graph: Graph, start: Size | float, stop: Size | float, step: float, dtype: DType) -> Value:
    if step == 0:
        raise ModelError("the step must not be zero")
    if isinstance(start, int | Polynomial) and isinstance(stop, int | Polynomial) and isinstance(step, int):
        length, first = ceil_div(stop - start if step > 0 else start - stop, abs(step)), graph.sizes(start, dtype)
    elif isinstance(start, float) and isinstance(stop, float):
        length, first = math.ceil((stop - start) / step), graph.constant(start, dtype)
    else:
        raise ModelError("the bounds and the step must have one type")
    counted = cast(positions(graph, symbolic.maximum(length, 0)), dtype)
    scaled = counted if step == 1 else multiply(counted, step)
    return scaled if start == 0 else add(scaled, first)


def diagonals(graph: Graph, rows: Size, columns: Size) -> Value:
    """How far each element of a matrix is above the main diagonal."""
    return subtract(positions(graph, columns, 1, 2), positions(graph, rows, 0, 2))


def triangle(x: Value, diagonal: Value | int, upper: bool) -> Value:
    """Zeros below a diagonal of each matrix, or above it."""
    rows, columns = x.shape[-2:]
    offsets = diagonals(x.graph, rows, columns)
    edge = cast(diagonal, I64) if isinstance(diagonal, Value) else diagonal
    return where(less_equal(edge, offsets) if upper else less_equal(offsets, edge), x, 0)
