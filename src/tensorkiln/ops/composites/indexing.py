"""Picking elements by index. Negative indices count from the end, and one that is out of range fails the run."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.core.dtypes import I64, Array, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, product, symbols_of
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer, axes_of
from tensorkiln.ops.analysis.limits import are_positions
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.shaping import along_axis, from_either_end, require_sizes, split, unsqueeze
from tensorkiln.ops.primitives.elementwise import (
    add,
    bit_and,
    bitcast,
    cast,
    equal,
    less,
    less_equal,
    multiply,
    subtract,
    where,
)
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, broadcast_to, reindex, reshape
from tensorkiln.ops.primitives.search import Search

_MOST_SLOTS_A_KEY = 8
"""Keys that lie this close together index a table directly."""


def take(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take`. Indices that follow a formula become an index map, which costs nothing to run."""
    if not indices.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {indices.type}")
    formula = _formula_for(indices, x.shape[axis])
    if formula is None:
        return x.graph.add(Gather(axis), x, checked(indices, x.shape[axis]))
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda *i: (*i[:axis], formula(i[axis:end]), *i[end:]))


def _formula_for(indices: Value, length: Size) -> Callable[[Sequence[Size]], Size] | None:
    """The index at each position, if there is only one, or they are evenly spaced or a view of such."""
    if indices.type.elements == 1 and (known := indices.known_sizes) is not None:
        _require_inside(indices, known.item(), known.item(), length)
        return lambda _: from_either_end(known.item(), length)
    view = indices.op if isinstance(indices.op, Reindex) else None
    data = (indices.operands[0] if view else indices).data
    if data is None or data.size < 2:
        return None
    flat = data.ravel().astype(np.int64)
    first, step, low, high = int(flat[0]), int(flat[1]) - int(flat[0]), int(flat.min()), int(flat.max())
    # A view may leave out the indices that are out of range, so those are judged at run time.
    is_doubtful = view is not None and not (isinstance(length, int) and -length <= low and high < length)
    if low < 0 <= high or is_doubtful or (np.diff(flat) != step).any():
        return None
    _require_inside(indices, low, high, length)
    start = from_either_end(first, length)
    return lambda at: start + step * flatten(view.source_of(at) if view else at, data.shape)


def _require_inside(indices: Value, low: Size, high: Size, length: Size) -> None:
    indices.graph.require(length + low, f"index {low} is out of range for an axis of size {length}")
    indices.graph.require(length - 1 - high, f"index {high} is out of range for an axis of size {length}")


def _wrapped(indices: Value, length: Size) -> Value:
    return where(less(indices, 0), add(indices, indices.graph.sizes(length)), indices)


def checked(indices: Value, length: Size) -> Value:
    """The indices counted from the start, with a check that all are on the axis."""
    if indices.data is None and are_positions(indices, length):
        return indices
    wrapped = _wrapped(cast(indices, I64), length)
    if indices.data is not None and indices.data.size:
        _require_inside(indices, int(indices.data.min()), int(indices.data.max()), length)
        return wrapped if indices.data.min() < 0 else indices
    require_valid(wrapped, length, f"an index is out of range for an axis of size {length}")
    return wrapped


def require_valid(indices: Value, length: Size, message: str) -> None:
    """Make a run fail unless every one of these int64 indices is from 0 up to `length`."""
    inside = bit_and(less_equal(0, indices), less(indices, indices.graph.sizes(length)))
    indices.graph.add_check(reduce(Reducer.MIN, inside, range(inside.rank)), message)


def pick(x: Value, coordinates: Sequence[Value]) -> Value:
    """`x[*coordinates]`, for valid coordinates that broadcast with each other."""
    row = cast(coordinates[0], I64)
    for coordinate, size in zip(coordinates[1:], x.shape[1:], strict=False):
        row = add(multiply(row, x.graph.sizes(size)), cast(coordinate, I64))
    rows = reshape(x, (product(x.shape[: len(coordinates)]), *x.shape[len(coordinates) :]))
    return x.graph.add(Gather(0), rows, row)


def checked_along_axis(x: Value, indices: Value, axis: int, message: str) -> Value:
    """`checked`, for indices that must also be no larger than `x` on its other axes."""
    if indices.rank != x.rank or not indices.dtype.is_integer:
        raise ModelError(message)
    for other in set(range(x.rank)) - {axis}:
        x.graph.require(x.shape[other] - indices.shape[other], message)
    length = x.shape[axis]
    if indices.data is not None or are_positions(indices, length):
        return checked(indices, length)
    # These are as many as the elements, so the check and the wrapping each read them, and neither stores them.
    indices, message = cast(indices, I64), f"an index is out of range for an axis of size {length}"
    require_valid(subtract(indices, x.graph.sizes(-length)), 2 * length, message)
    return _wrapped(indices, length)


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """`result[i, j, k] = x[i, indices[i, j, k], k]`, for axis 1."""
    message = f"the indices {indices.type} do not fit {x.type}"
    rank, steady = indices.rank, _repeated_axes(indices) if indices.rank == x.rank else set()
    while rank > axis + 1 and rank - 1 in steady and indices.shape[rank - 1] == x.shape[rank - 1]:
        rank -= 1
    first = reindex(indices, (*indices.shape[:rank], *[1] * (indices.rank - rank)), lambda *i: i)
    return pick_along_axis(x, reshape(checked_along_axis(x, first, axis, message), indices.shape[:rank]), axis)


def _repeated_axes(x: Value) -> set[int]:
    """Those along which it is a broadcast."""
    if not isinstance(x.op, Reindex):
        return set()
    used = {symbol for at in x.op.indices for symbol in symbols_of(at)}
    return {number for number, axis in enumerate(axes_of(x.shape)) if axis not in used}


def pick_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """`take_along_axis`, for indices that are valid. If they lack the last axes, they pick whole slices."""
    coordinates = [positions(x.graph, size, other, indices.rank) for other, size in enumerate(indices.shape)]
    return pick(x, [*coordinates[:axis], indices, *coordinates[axis + 1 :]])


def take_by_coordinates(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The last axis of `indices` holds positions on the axes of `x` that follow the batch axes, which both share."""
    message = f"the indices {indices.type} with {batch_axes} batch axes do not fit {x.type}"
    if not 0 <= batch_axes < indices.rank or not indices.dtype.is_integer:
        raise ModelError(message)
    *outer, count = indices.shape
    if not isinstance(count, int) or not 1 <= count <= x.rank - batch_axes:
        raise ModelError(message)
    for axis in range(batch_axes):
        x.graph.require_equal(x.shape[axis], outer[axis], message)
    batch = [positions(x.graph, outer[axis], axis, len(outer)) for axis in range(batch_axes)]
    columns = [reshape(column, outer) for column in split(indices, len(outer), [1] * count)]
    return pick(x, [*batch, *map(checked, columns, x.shape[batch_axes:])])


def reverse_prefixes(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """Reverses the first `lengths[n]` steps of sequence `n`."""
    ends = along_axis(cast(lengths, I64), x, batch_axis)
    step = positions(x.graph, x.shape[time_axis], time_axis, x.rank)
    source = where(less(step, ends), subtract(subtract(ends, 1), step), step)
    return take_along_axis(x, broadcast_to(source, x.shape), time_axis)


def one_hot(indices: Value, classes: Size, axis: int, wrap: bool = True) -> Value:
    """Booleans along a new axis. An index that is out of range sets none of them."""
    require_sizes(indices.graph, [classes])
    chosen = _wrapped(cast(indices, I64), classes) if wrap else cast(indices, I64)
    return equal(unsqueeze(chosen, [axis]), positions(indices.graph, classes, axis, indices.rank + 1))


def look_up(x: Value, keys: Array, values: Array, default: float) -> Value:
    """For each element, the value of the first key that equals it. No key may be NaN."""
    if x.dtype.is_float:
        # As integers, keys are safe from the options that round weights. Only zero has two patterns of bits.
        bits = DType(f"int{x.dtype.bits}")
        x, keys = where(equal(x, 0), 0, bitcast(x, bits)), np.where(keys == 0, 0, keys.view(bits.numpy))
    graph, (distinct, first) = x.graph, np.unique(keys, return_index=True)
    if not len(distinct):
        return full(graph.constant(np.array(default, values.dtype)), x.shape)
    low, span = int(distinct[0]), int(distinct[-1]) - int(distinct[0]) + 1
    if x.dtype == I64 and span <= _MOST_SLOTS_A_KEY * len(distinct):
        # The table has the default at both ends. A difference that wraps around still falls outside the keys.
        table = np.full(span + 2, default, values.dtype)
        table[distinct - low + 1] = values[first]
        return pick(graph.constant(table), [add(subtract(x, low), 1)])
    row = reshape(x, (1, x.type.elements))
    place = reshape(graph.add(Search(counts_equal=False), graph.constant(distinct[None]), row), x.shape)
    is_found = equal(pick(graph.constant(distinct), [place]), x)
    return where(is_found, pick(graph.constant(values[first]), [place]), default)
