"""Integer tensors as sizes, where some of their elements only a run finds out."""

from __future__ import annotations

from functools import reduce

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape, Size, product
from tensorkiln.graph.graph import Value
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.movement import Concat, Iota
from tensorkiln.ops.reindex import reshape, slice_axis

_MOST_SIZES = 64
_DEEPEST_FORMULA = 4
"""Enough for the `where(shape == -1, 1, shape)` that PyTorch puts before an Expand, on a concatenation."""


def elements_of(vector: Value) -> list[Size | Value]:
    """Each element as a size where it is known, else as an int64 scalar."""
    if (known := vector.known_sizes) is not None:
        return list(known.ravel())
    count = vector.type.elements
    if not isinstance(count, int) or count > _MOST_SIZES:
        raise UnsupportedError(
            f"a list of sizes must have a fixed length of at most {_MOST_SIZES}, unlike {vector.type}"
        )
    elements = (ew.cast(_element(reshape(vector, (count,)), at, _DEEPEST_FORMULA), I64) for at in range(count))
    return [x if (known := x.known_sizes) is None else known.item() for x in elements]


def _element(vector: Value, at: int, depth: int) -> Value:
    """Worked out alone, since it may be known although its neighbours are not."""
    if depth and isinstance(vector.op, Concat) and all(isinstance(x.shape[0], int) for x in vector.operands):
        parts = [(part, n) for part in vector.operands for n in range(*static_shape(part.shape))]
        return _element(*parts[at], depth - 1)
    if depth and isinstance(vector.op, ew.Elementwise) and is_static([n for x in vector.operands for n in x.shape]):
        operands = (_element(x, at if x.shape != (1,) else 0, depth - 1) if x.rank else x for x in vector.operands)
        return vector.graph.add(vector.op, *operands)
    return reshape(slice_axis(vector, 0, at, 1), ())


def measured_sizes(vector: Value, hint: str) -> Shape:
    """They may be negative. Those beyond any dimension, which stand for "to the end", are cut down to the largest."""

    def measure(element: Value) -> Size:
        held = ew.minimum(ew.maximum(element, -LARGEST_DIMENSION), LARGEST_DIMENSION)
        return vector.graph.measure(held, hint, least=-LARGEST_DIMENSION)

    return tuple(measure(x) if isinstance(x, Value) else x for x in elements_of(vector))


def measured_shape(x: Value, shape: Value, zero_copies: bool) -> Shape:
    """The sizes for a reshape of `x`. One that turns out -1 is inferred, and one that turns out 0 may keep the old."""
    graph, elements = x.graph, elements_of(shape)
    for axis, element in enumerate(elements[: x.rank] if zero_copies else ()):
        if isinstance(element, Value):
            elements[axis] = ew.where(ew.equal(element, 0), graph.sizes(x.shape[axis]), element)
        elif element == 0:
            elements[axis] = x.shape[axis]
    if not any(isinstance(element, Value) for element in elements):
        return tuple(element for element in elements if not isinstance(element, Value))
    values = (element if isinstance(element, Value) else graph.sizes(element) for element in elements)
    rest = ew.divide(graph.sizes(product(x.shape)), ew.negate(reduce(ew.multiply, values)))
    return tuple(
        graph.measure(ew.where(ew.equal(element, -1), rest, element), "size") if isinstance(element, Value) else element
        for element in elements
    )


def measured_range(start: Value, stop: Value, step: Value) -> Value:
    """`start`, `start + step` and so on, up to `stop`."""
    start, stop, step = (reshape(x, ()) for x in (start, stop, step))
    graph, distance = start.graph, ew.subtract(stop, start)
    if start.dtype.is_float:
        count = ew.cast(ew.minimum(ew.maximum(ew.ceil(ew.divide(distance, step)), 0), 2.0**32), I64)
    else:
        wide_step, wide = ew.cast(step, I64), ew.subtract(ew.cast(stop, I64), ew.cast(start, I64))
        almost = ew.subtract(wide_step, ew.minimum(ew.maximum(wide_step, -1), 1))
        count = ew.maximum(ew.divide(ew.add(wide, almost), wide_step), 0)
    graph.add_check(ew.bit_not(ew.equal(step, 0)), "the step of a range is zero")
    positions = ew.cast(graph.add(Iota(graph.measure(count, "length"))), start.dtype)
    return ew.add(start, ew.multiply(positions, step))
