"""The operators that put elements into bins or runs, and count them."""

from collections.abc import Sequence

import torch

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import F64, I64
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size, maximum, product
from tensorkiln.frontend.torch.operators.indexing import embedding
from tensorkiln.frontend.torch.registry import Node, axis_of, translates
from tensorkiln.frontend.torch.scalars import as_value
from tensorkiln.frontend.torch.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import selection
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick, require_valid, take_along_axis
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_to, reindex, reshape, slice_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.scatter import put
from tensorkiln.ops.primitives.search import Search
from tensorkiln.ops.primitives.sort import sort_keys


def _flat(x: Value) -> Value:
    return reshape(x, (x.type.elements,))


def _totals(bins: Value, count: Size, weights: Value) -> Value:
    """`bins` is a vector of valid positions."""
    return put(full(bins.graph.constant(0, weights.dtype), (count,)), bins, broadcast_to(weights, bins.shape), 0, "add")


def _counts(bins: Value, count: Size) -> Value:
    return _totals(bins, count, bins.graph.constant(1, I64))


def _owners(starts: Value, length: Size) -> Value:
    """For each of `length` positions, how many of the starts, which are not negative, come no later."""
    inside = ew.minimum(ew.cast(starts, I64), starts.graph.sizes(length))
    return scan(Reducer.SUM, slice_axis(_counts(inside, length + 1), 0, 0, length), 0)


@translates("searchsorted.Tensor")
def search(
    edges: Value, x: Value, *, out_int32: bool, right: bool, side: str | None, sorter: Value | None = None, node: Node
) -> Value:
    first, second = (each.meta["val"] for each in node.source.args[:2])  # type: ignore[union-attr]
    common = element_type(torch.result_type(first, second)).wide
    edges = take_along_axis(edges, sorter, edges.rank - 1) if sorter else edges
    rows = product(edges.shape[:-1])
    # Keys put NaNs last, as the sort that ordered the edges did.
    table, values = (sort_keys(ew.cast(each, common)) for each in (edges, x))
    values = reshape(values, (rows, x.shape[-1] if edges.rank > 1 else x.type.elements))
    counts = x.graph.add(Search(right or side == "right"), reshape(table, (rows, edges.shape[-1])), values)
    counts = reshape(counts, x.shape)
    # PyTorch puts a NaN after the NaNs among the edges too.
    return ew.where(ew.is_nan(x), x.graph.sizes(edges.shape[-1]), counts) if x.dtype.is_float else counts


@translates("bucketize.Tensor")
def bucketize(x: Value, edges: Value, *, out_int32: bool, right: bool, node: Node) -> Value:
    return search(edges, x, out_int32=out_int32, right=right, side=None, node=node)


@translates("histc")
def histogram(x: Value, bins: int, low: float, high: float) -> Value:
    x = _flat(x)
    first, last = (as_value(x.graph, end, x.dtype) for end in (low, high))
    if low == high:
        first, last = reduce(Reducer.MIN, x, [0]), reduce(Reducer.MAX, x, [0])
        margin = ew.cast(ew.equal(first, last), x.dtype)
        first, last = ew.subtract(first, margin), ew.add(last, margin)
    is_inside = ew.bit_and(ew.less_equal(first, x), ew.less_equal(x, last))
    share = ew.divide(ew.multiply(ew.subtract(x, first), bins), ew.subtract(last, first))
    places = ew.minimum(ew.maximum(ew.cast(ew.where(is_inside, share, 0), I64), 0), bins - 1)
    return _totals(places, bins, ew.cast(is_inside, I64))


@translates("bincount")
def count_bins(x: Value, weights: Value | None, least: Size) -> Value:
    x = ew.cast(x, I64)
    require_valid(x, LARGEST_DIMENSION, "bincount takes no negative numbers")
    needed = ew.add(ew.minimum(ew.maximum(reshape(reduce(Reducer.MAX, x, [0]), ()), -1), LARGEST_DIMENSION - 1), 1)
    count, places = maximum(x.graph.measure(needed, "bins"), least), ew.minimum(ew.maximum(x, 0), LARGEST_DIMENSION - 1)
    return _totals(places, count, ew.cast(weights, F64)) if weights else _counts(places, count)


@translates("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, *, output_size: Size | None) -> Value:
    graph, repeats = repeats.graph, ew.cast(repeats, I64)
    require_valid(repeats, LARGEST_DIMENSION, "a number of repeats is negative")
    repeats = ew.maximum(repeats, 0)
    total = reshape(reduce(Reducer.SUM, repeats, [0]), ())
    if output_size is None:
        output_size = graph.measure(total, "length")
    else:
        graph.add_check(ew.equal(total, graph.sizes(output_size)), f"the repeats must add up to {output_size}")
    return _owners(scan(Reducer.SUM, repeats, 0), output_size)


@translates("_unique2")
def unique(x: Value, *wanted: bool) -> Sequence[Value]:
    found = selection.unique(_flat(x), 0, ascending=True)
    return found.slices, reshape(found.inverse, x.shape), found.counts


@translates("unique_dim")
def unique_slices(x: Value, dim: int, *wanted: bool) -> Sequence[Value]:
    found = selection.unique(x, axis_of(x, dim), ascending=True)
    return found.slices, found.inverse, found.counts


@translates("unique_consecutive")
def runs(x: Value, gives_inverse: bool, gives_counts: bool, dim: int | None) -> Sequence[Value]:
    if dim is not None and x.rank > 1:
        raise UnsupportedError("runs of slices are not implemented")
    flat = _flat(x)
    previous = reindex(flat, flat.shape, lambda at: (maximum(at - 1, 0),))
    is_first = ew.bit_or(ew.bit_not(ew.equal(flat, previous)), ew.equal(positions(x.graph, flat.shape[0]), 0))
    firsts = selection.flat_nonzero(is_first, "runs")
    inverse = ew.subtract(scan(Reducer.SUM, ew.cast(is_first, I64), 0), 1)
    return pick(flat, [firsts]), reshape(inverse, x.shape), _counts(inverse, firsts.shape[0])


@translates("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    indices: Value,
    starts: Value,
    scales_gradients: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    includes_end: bool,
    padding: int,
) -> Sequence[Value]:
    """`mode` is 0 for the sum of each bag, 1 for its mean and 2 for its maximum. An empty bag gives zeros."""
    graph, length, count = table.graph, indices.shape[0], starts.shape[0] - includes_end
    require_valid(ew.cast(starts, I64), length + 1, "the start of a bag is out of range")
    rows = embedding(table, indices)
    rows = ew.multiply(rows, unsqueeze(weights, [1])) if weights else rows
    # The bags count from 1, and a spare one at each end takes the rows that belong to none.
    bags = ew.where(ew.equal(indices, padding), 0, _owners(ew.maximum(starts, 0), length))
    empty = full(graph.constant(rows.dtype.limits[0] if mode == 2 else 0, rows.dtype), (count + 2, rows.shape[1]))
    totals = put(empty, broadcast_to(unsqueeze(bags, [1]), rows.shape), rows, 0, "max" if mode == 2 else "add")
    sizes = ew.cast(unsqueeze(_counts(bags, count + 2), [1]), rows.dtype)
    totals = ew.where(ew.equal(sizes, 0), 0, ew.divide(totals, sizes) if mode == 1 else totals) if mode else totals
    return [slice_axis(totals, 0, 1, count)]
