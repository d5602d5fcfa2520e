"""Integer tensors as sizes, where some of their elements only a run finds out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import SymbolicSizeError, UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape, Size, highest, product, typical
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Iota, part_at
from tensorkiln.ops.primitives.reindex import Reindex, reindex, reshape, with_shape

_MOST_SIZES = 64
_DEEPEST_FORMULA = 6
"""Enough for PyTorch's reordering of a Pad's amounts, and its `where(shape == -1, 1, shape)` before an Expand."""


def elements_of(vector: Value) -> list[Size | Value]:
    """Each element as a size where it is known, else as an int64 scalar."""
    if (known := vector.known_sizes) is not None:
        return list(known.ravel())
    elements = (ew.cast(x, I64) for x in scalars_of(vector))
    return [x if (known := x.known_sizes) is None else known.item() for x in elements]


def scalars_of(vector: Value) -> list[Value]:
    if not is_static(vector.shape) and all(typical(size) == highest(size) for size in vector.shape):
        # Such as `x[:1]`, which falls short only when `x` is empty.
        vector = with_shape(vector, tuple(map(highest, vector.shape)), f"the list of sizes {vector.type} is too short")
    count = vector.type.elements
    if not isinstance(count, int) or count > _MOST_SIZES:
        refusal = UnsupportedError if isinstance(count, int) else SymbolicSizeError
        raise refusal(f"a list of sizes must have a fixed length of at most {_MOST_SIZES}, unlike {vector.type}")
    return [_element(vector, place, _DEEPEST_FORMULA) for place in np.ndindex(static_shape(vector.shape))]


def _element(x: Value, place: Sequence[Size], depth: int) -> Value:
    """Worked out alone, since it may be known although its neighbours are not."""
    if depth and x.rank and is_static([*place, *(size for operand in x.operands for size in operand.shape)]):
        if isinstance(x.op, Reindex):
            return _element(x.operands[0], x.op.source_of(place), depth - 1)
        if found := part_at(x, place):
            return _element(*found, depth - 1)
        if isinstance(x.op, ew.Elementwise):
            places = (
                [0 if size == 1 else at for at, size in zip(place, each.shape, strict=False)] for each in x.operands
            )
            return x.graph.add(x.op, *(_element(*pair, depth - 1) for pair in zip(x.operands, places, strict=True)))
    return reindex(x, (), lambda: place)


def measured_sizes(vector: Value, hint: str) -> Shape:
    return tuple(measured_size(element, hint) for element in elements_of(vector))


def measured_size(element: Size | Value, hint: str) -> Size:
    """It may be negative. One beyond any dimension, which stands for "to the end", is cut down to the largest."""
    if not isinstance(element, Value):
        return element
    held = ew.minimum(ew.maximum(element, -LARGEST_DIMENSION), LARGEST_DIMENSION)
    return element.graph.measure(held, hint, least=-LARGEST_DIMENSION)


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
