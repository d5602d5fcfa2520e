"""The operators that pick or place elements by what other tensors hold."""

import numpy as np

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, highest, minimum, product
from tensorkiln.frontend.tflite.operators.layers import as_signed, require_rank
from tensorkiln.frontend.tflite.registry import Node, Operand, levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import grids, indexing, selection, shaping
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import scatter
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.primitive import normalize_axes, normalize_axis
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_to, move_axis, reshape, slice_axis, transpose, with_shape

_MOST_SIZES = 16
_SEGMENTS: dict[str, tuple[scatter.Combination, Reducer]] = {
    "UNSORTED_SEGMENT_MAX": ("max", Reducer.MAX),
    "UNSORTED_SEGMENT_MIN": ("min", Reducer.MIN),
    "UNSORTED_SEGMENT_PROD": ("mul", Reducer.PRODUCT),
    "UNSORTED_SEGMENT_SUM": ("add", Reducer.SUM),
}


@translates("SELECT", "SELECT_V2", moves=True)
def select(condition: Value, yes: Value, no: Value, *, node: Node) -> Value:
    if node.operator.kind == "SELECT" and condition.rank == 1 and yes.rank > 1:
        condition = shaping.along_axis(condition, yes, 0)
    return ew.where(condition, yes, no)


@translates("WHERE")
def where(x: Value) -> Value:
    return transpose(selection.nonzero(x), (1, 0))


@translates("GATHER", moves=True)
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis, shared = normalize_axis(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    if not shared:
        return indexing.take(x, indices, axis)
    if not 0 < shared <= min(axis, indices.rank):
        raise ModelError(f"{x.type} and {indices.type} cannot share {batch_dims} axes before axis {axis}")
    picked = indexing.take_by_coordinates(
        move_axis(x, axis, shared), shaping.unsqueeze(indices, [indices.rank]), shared
    )
    between = indices.rank + axis - shared
    order = *range(shared), *range(indices.rank, between), *range(shared, indices.rank), *range(between, picked.rank)
    return transpose(picked, order)


@translates("GATHER_ND", moves=True)
def gather_nd(x: Value, indices: Value) -> Value:
    return indexing.take_by_coordinates(x, indices)


@translates("EMBEDDING_LOOKUP", moves=True)
def embedding_lookup(indices: Value, table: Operand, *, node: Node) -> Value:
    """Only the rows that are picked are dequantised."""
    if not (isinstance(table, Quantized) and node.dtype.is_float):
        return convert(indexing.take(levels(table), indices, 0), node.dtype)
    table = as_signed(table)
    scales = node.graph.constant(table.encoding.scales)
    scales = indexing.take(scales, indices, 0) if scales.rank else scales
    return ew.multiply(ew.cast(indexing.take(table.levels, indices, 0), scales.dtype), scales)


@translates("ONE_HOT", moves=True)
def one_hot(indices: Value, classes: Size, on: Value, off: Value, *, axis: int = 0) -> Value:
    chosen = indexing.one_hot(indices, classes, normalize_axis(axis, indices.rank + 1), wrap=False)
    return ew.where(chosen, reshape(on, ()), reshape(off, ()))


@translates("REVERSE_SEQUENCE", moves=True)
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return indexing.reverse_prefixes(x, lengths, *normalize_axes((batch_dim, seq_dim), x.rank))


@translates("SCATTER_ND", moves=True)
def scatter_nd(indices: Value, updates: Value, shape: Shape) -> Value:
    return scatter.put_by_coordinates(
        grids.full(updates.graph.constant(0, updates.dtype), shape), indices, updates, "add"
    )


@translates("SPARSE_TO_DENSE", moves=True)
def sparse_to_dense(indices: Value, shape: Shape, elements: Value, default: Value) -> Value:
    rows = indices if indices.rank == 2 else reshape(indices, (indices.type.elements, 1))
    return scatter.put_by_coordinates(
        grids.full(reshape(default, ()), shape), rows, broadcast_to(elements, rows.shape[:1])
    )


@translates("DYNAMIC_UPDATE_SLICE", moves=True)
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """A start that would put the update over an edge is moved back."""
    require_rank(x.rank, update)
    graph, inside = x.graph, x.graph.constant(True)
    for axis, start in enumerate(shaping.unstack(ew.cast(starts, I64), 0, x.rank)):
        size, length = x.shape[axis], update.shape[axis]
        graph.require(size - length, f"the update {update.type} is larger than {x.type}")
        if size != length:
            at = ew.subtract(grids.positions(graph, size), clip(start, 0, graph.sizes(size - length)))
            is_covered = ew.bit_and(ew.less_equal(0, at), ew.less(at, graph.sizes(length)))
            inside = ew.bit_and(inside, shaping.along_axis(is_covered, x, axis))
            update = graph.add(Gather(axis), update, at) if length != 1 else update
    return ew.where(inside, update, x)


@translates(*_SEGMENTS)
def unsorted_segments(x: Value, segments: Value, count: Size, *, node: Node) -> Value:
    """The slices of a negative segment are dropped."""
    how, reducer = _SEGMENTS[node.operator.kind]
    if how == "mul" and (products := _products_of_sizes(x, segments, count)):
        return products
    start = reducer.identity(x.dtype).value
    if x.dtype.is_float:
        start = min(max(start, np.finfo(x.dtype.numpy).min), np.finfo(x.dtype.numpy).max)
    rows = shaping.unsqueeze(ew.maximum(ew.add(segments, 1), 0), [segments.rank])
    totals = grids.full(x.graph.constant(start, x.dtype), (count + 1, *x.shape[segments.rank :]))
    return slice_axis(scatter.put_by_coordinates(totals, rows, x, how), 0, 1, count)


def _products_of_sizes(x: Value, segments: Value, count: Size) -> Value | None:
    """The converter spells an einsum's shapes so, and they should stay formulas."""
    sizes, groups = x.known_sizes, segments.data
    if sizes is None or groups is None or x.shape != segments.shape or count not in range(1, _MOST_SIZES):
        return None
    return x.graph.sizes([product(sizes[groups == n].tolist()) for n in range(highest(count))], x.dtype)


@translates("SEGMENT_SUM")
def segment_sum(x: Value, segments: Value) -> Value:
    require_rank(1, segments)
    count = x.graph.measure(ew.maximum(ew.add(reduce(Reducer.MAX, ew.cast(segments, I64), [0]), 1), 0), "segments")
    totals = grids.full(x.graph.constant(0, x.dtype), (count, *x.shape[1:]))
    return scatter.put_by_coordinates(totals, shaping.unsqueeze(segments, [1]), x, "add")


@translates("MATRIX_DIAG", moves=True)
def matrix_diag(x: Value) -> Value:
    return matrix_set_diag(grids.full(x.graph.constant(0, x.dtype), (*x.shape, x.shape[-1])), x)


@translates("MATRIX_SET_DIAG", moves=True)
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    *batch, rows, columns = x.shape
    diagonal = with_shape(diagonal, (*batch, minimum(rows, columns)), f"{diagonal.type} is no diagonal of {x.type}")
    by_row = x.graph.add(Gather(len(batch)), diagonal, grids.positions(x.graph, rows, 0, 2))
    return ew.where(ew.equal(grids.diagonals(x.graph, rows, columns), 0), by_row, x)
