"""Writing elements by index. Negative indices count from the end, and one that is out of range fails the run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.algorithms.parallel import Field, replaced, running_totals, sorted_rows
from tensorkiln.core.dtypes import BOOL, F64, I32, I64, U64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, highest, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, compute, greater, lesser
from tensorkiln.kernel.expr import Expr, Index, constant, guard, lookup, not_equal
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.composites.arithmetic import modulo
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import checked, checked_along_axis, require_valid
from tensorkiln.ops.composites.shaping import along_axis, split
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.reindex import reshape, with_shape
from tensorkiln.ops.primitives.stepwise import Stepwise

Combination: TypeAlias = Literal["none", "add", "mul", "min", "max", "mean"]
_REDUCERS = {"add": Reducer.SUM, "mul": Reducer.PRODUCT, "min": Reducer.MIN, "max": Reducer.MAX}
_ON_BOOLEANS = {"add": "max", "mul": "min"}
_MOST_IN_ORDER = 32
"""A GPU's thread makes this many dependent writes in about the time that the launches of a sort would take."""


@dataclass(frozen=True)
class Scatter(Stepwise):
    """`x`, after `x[i, places[i, j, k], k] = updates[i, j, k]` for each `j` in order; that is for axis 1.

    The places broadcast to the updates. One that is outside the axis is moved to its nearer end.
    """

    axis: int
    reducer: Reducer | None
    """How an update is combined with what is there. None: it replaces that."""

    def __str__(self) -> str:
        return f"scatter{f'_{self.reducer.value}' if self.reducer else ''}<axis={self.axis}>"

    def infer(self, *operands: TensorType) -> TensorType:
        x, places, updates = operands
        if not places.dtype.is_integer or updates.dtype != x.dtype:
            raise ModelError(f"cannot scatter {updates} into {x} at {places}")
        return x

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, places, updates = operands
        result = np.array(x)
        if result.size:
            target: list[Array] = [*np.indices(updates.shape)]
            target[self.axis] = np.broadcast_to(places, updates.shape).astype(np.int64).clip(0, x.shape[self.axis] - 1)
            if self.reducer:
                UFUNCS[self.reducer].at(result, tuple(target), updates)
            else:
                result[tuple(at.ravel() for at in target)] = updates.ravel()
        return result

    def operations(self, *shapes: Shape) -> Size:
        return product(shapes[2]) if self.reducer else 0

    def algorithm(self, *operands: Tensor) -> Stage:
        x, places, updates = operands
        result, axes = compute("scattered", x.shape, lambda *i: x[i]), axes_of(updates.shape)
        target: list[Size | Expr] = [*axes[: self.axis], ew.read_broadcast(places, axes), *axes[self.axis + 1 :]]
        add_update(result, axes, target, self._adding(updates[axes]), independent=set(axes) - {axes[self.axis]})
        return result

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        """Sorts the updates by place. The last of those for one place then writes for all of them."""
        x, places, updates = operands
        axis, count = self.axis, updates.shape[self.axis]
        if highest(count) <= _MOST_IN_ORDER:
            return self.algorithm(*operands)
        targets, origins = _sorted_places(places, axis, count, x.shape[axis])

        def in_order(*i: Size) -> Expr:
            return lookup("origin", ew.read_broadcast(origins, i), count, lambda at: updates[replaced(i, axis, at)])

        terms = compute("ordered", updates.shape, in_order)
        totals = running_totals(self.reducer, terms, axis, targets) if self.reducer else terms
        result, axes = compute("scattered", x.shape, lambda *i: x[i]), axes_of(updates.shape)
        place, following = (ew.read_broadcast(targets, replaced(axes, axis, axes[axis] + n)) for n in (0, 1))
        is_last = guard([count - 2 - axes[axis]], not_equal(place, following), True)
        target: list[Size | Expr] = [*axes[:axis], place, *axes[axis + 1 :]]
        add_update(result, axes, target, self._adding(totals[axes]), axes, {axes[-1]: is_last})
        return result

    def _adding(self, update: Expr) -> Callable[[Expr], Expr]:
        return lambda present: self.reducer.combine(present, update) if self.reducer else update


def _sorted_places(places: Tensor, axis: int, count: Size, length: Size) -> tuple[Stage, Stage]:
    """In ascending order along the axis: the places, moved into `length`, and the position that each came from."""
    outer = (*places.shape[:axis], *places.shape[axis + 1 :])

    def key(*i: Size) -> Expr:
        place = ew.read_broadcast(places, (*i[:axis], i[-1], *i[axis:-1])).cast(I64)
        return greater(lesser(place, Index(length - 1)), constant(I64, 0)).cast(I32)

    entries = sorted_rows(compute("keys", (*outer, count), key), count)

    def field(wanted: Field) -> Stage:
        shape = (*outer[:axis], count, *outer[axis:])
        return compute("places", shape, lambda *i: entries[*i[:axis], *i[axis + 1 :], wanted.value, i[axis]])

    return field(Field.KEY), field(Field.ORIGIN)


def put(x: Value, places: Value, updates: Value, axis: int, how: Combination = "none") -> Value:
    """A `Scatter`, for places that are valid. A mean counts the element of `x` as one of its terms."""
    if how == "mean":
        return _put_mean(x, places, updates, axis)
    reducer = _REDUCERS.get(_ON_BOOLEANS.get(how, how) if x.dtype == BOOL else how)
    return x.graph.add(Scatter(axis, reducer), x, places, updates)


def _put_mean(x: Value, places: Value, updates: Value, axis: int) -> Value:
    if x.dtype == BOOL or x.dtype != updates.dtype:
        raise ModelError(f"cannot take a mean of {x.type} and {updates.type}")
    one = x.graph.constant(1, I64)
    counts = put(full(one, x.shape), places, full(one, updates.shape), axis, "add")
    if x.dtype.is_float:
        total = put(ew.cast(x, F64), places, ew.cast(updates, F64), axis, "add")
        return ew.cast(ew.divide(total, ew.cast(counts, F64)), x.dtype)
    return _mean_of_integers(x, updates, counts, lambda start, terms: put(start, places, terms, axis, "add"))


def _mean_of_integers(x: Value, updates: Value, counts: Value, add_up: Callable[[Value, Value], Value]) -> Value:
    """Rounded down. A sum of 64-bit integers may overflow, so their halves are added apart, and divided in turn."""
    half = 1 << 32
    if x.dtype.bytes < 8:
        return ew.cast(_floor_divide(add_up(ew.cast(x, I64), ew.cast(updates, I64)), counts), x.dtype)
    counts = ew.cast(counts, x.dtype)
    high = add_up(*(_floor_divide(each, x.graph.constant(half, x.dtype)) for each in (x, updates)))
    low = add_up(*(ew.cast(ew.bit_and(each, half - 1), U64) for each in (x, updates)))
    rest = ew.add(ew.multiply(ew.cast(modulo(high, counts), U64), half), low)
    low_part = ew.cast(ew.divide(rest, ew.cast(counts, U64)), x.dtype)
    return ew.add(ew.multiply(_floor_divide(high, counts), half), low_part)


def _floor_divide(a: Value, b: Value) -> Value:
    return ew.divide(ew.subtract(a, modulo(a, b)), b)


def put_along_axis(x: Value, indices: Value, updates: Value, axis: int, how: Combination = "none") -> Value:
    """The counterpart of `take_along_axis`."""
    message = f"the indices {indices.type} and the updates {updates.type} do not fit {x.type}"
    places = checked_along_axis(x, indices, axis, message)
    return put(x, places, with_shape(updates, indices.shape, message), axis, how)


def put_by_coordinates(x: Value, indices: Value, updates: Value, how: Combination = "none") -> Value:
    """The last axis of `indices` holds positions on the leading axes of `x`."""
    message = f"the indices {indices.type} and the updates {updates.type} do not fit {x.type}"
    if not indices.rank or not indices.dtype.is_integer:
        raise ModelError(message)
    *outer, depth = indices.shape
    if not isinstance(depth, int) or depth > x.rank:
        raise ModelError(message)
    count, width = product(outer), product(x.shape[depth:])
    rows = full(x.graph.constant(0, I64), (count, 1))
    for column, size in zip(split(reshape(indices, (count, depth)), 1, [1] * depth), x.shape, strict=False):
        rows = ew.add(ew.multiply(rows, x.graph.sizes(size)), checked(column, size))
    slices = reshape(with_shape(updates, (*outer, *x.shape[depth:]), message), (count, width))
    return reshape(put(reshape(x, (product(x.shape[:depth]), width)), rows, slices, 0, how), x.shape)


def put_runs(x: Value, starts: Value, updates: Value, axis: int, wrap: bool) -> Value:
    """Overwrites consecutive positions on an axis, from a start of its own for each position on the first axis."""
    graph, length = x.graph, x.shape[axis]
    message = f"the update {updates.type} does not fit axis {axis} of {x.type}"
    if axis == 0 or updates.rank != x.rank:
        raise ModelError(message)
    count = updates.shape[axis]
    graph.require(length - count, message)
    updates = with_shape(updates, (*x.shape[:axis], count, *x.shape[axis + 1 :]), message)
    first = along_axis(ew.cast(starts, I64), x, 0)
    if wrap:
        first = modulo(first, graph.sizes(length))
    else:
        require_valid(first, length - count + 1, f"the update would not be inside an axis of size {length}")
    places = ew.add(first, positions(graph, count, axis, x.rank))
    return put(x, modulo(places, graph.sizes(length)) if wrap else places, updates, axis)
