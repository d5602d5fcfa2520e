"""The operators that combine or order elements along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.core.dtypes import BOOL, U8
from tensorkiln.core.symbolic import Size, product
from tensorkiln.frontend.torch.registry import Ints, Node, axes_of, axis_of, translates
from tensorkiln.frontend.torch.scalars import as_value
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import statistics
from tensorkiln.ops.composites.arithmetic import power
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.shaping import squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import mean, reduce, softmax
from tensorkiln.ops.primitives.reindex import reshape, slice_axis, with_rank
from tensorkiln.ops.primitives.scan import precise_running_sum, scan
from tensorkiln.ops.primitives.sort import sort_order


def _reduction(function: Callable[[Value, Ints], Value], *names: str) -> None:
    @translates(*names)
    def translate(x: Value, dims: Ints | int | None = None, keepdim: bool = False, *, node: Node) -> Value:
        result = function(node.promoted(x), axes_of(x, dims))
        return result if keepdim else squeeze(result, axes_of(x, dims))


def _along_rows(function: Callable[[Value, int], Value], *names: str) -> None:
    @translates(*names)
    def translate(x: Value, dim: int, wider: object = None, *, node: Node) -> Value:
        return reshape(function(with_rank(node.promoted(x), 1), axis_of(x, dim)), x.shape)


def _of_truths(reducer: Reducer, name: str) -> None:
    @translates(name, f"{name}.dim", f"{name}.dims")
    def translate(x: Value, dims: Ints | int | None = None, keepdim: bool = False) -> Value:
        axes = () if dims == [] else axes_of(x, dims)
        result = reduce(reducer, ew.cast(x, BOOL), axes)
        return result if keepdim else squeeze(result, axes)


_reduction(partial(reduce, Reducer.SUM), "sum", "sum.dim_IntList")
_reduction(partial(reduce, Reducer.PRODUCT), "prod", "prod.dim_int")
_reduction(partial(reduce, Reducer.MAX), "amax", "max")
_reduction(partial(reduce, Reducer.MIN), "amin", "min")
_reduction(mean, "mean", "mean.dim")
_reduction(statistics.log_sum_exp, "logsumexp")
_of_truths(Reducer.MAX, "any")
_of_truths(Reducer.MIN, "all")
_along_rows(softmax, "softmax.int", "_softmax")
_along_rows(statistics.log_softmax, "log_softmax.int", "_log_softmax")
_along_rows(precise_running_sum, "cumsum")
_along_rows(partial(scan, Reducer.PRODUCT), "cumprod")


def position_of(extreme: Reducer, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None or not x.rank:
        found = statistics.position_of(extreme, reshape(x, (x.type.elements,)), 0)
        return reshape(found, (1,) * x.rank if keepdim else ())
    found = statistics.position_of(extreme, x, axis_of(x, dim))
    return found if keepdim else squeeze(found, axes_of(x, dim))


def extreme_and_position(extreme: Reducer, x: Value, dim: int, keepdim: bool) -> Sequence[Value]:
    found = position_of(extreme, x, dim, keepdim)
    return reshape(reduce(extreme, x, axes_of(x, dim)), found.shape), found


translates("argmax")(partial(position_of, Reducer.MAX))
translates("argmin")(partial(position_of, Reducer.MIN))
translates("max.dim")(partial(extreme_and_position, Reducer.MAX))
translates("min.dim")(partial(extreme_and_position, Reducer.MIN))


@translates("var_mean.correction")
def variance_and_mean(x: Value, dims: Ints | None, *, correction: float | None, keepdim: bool) -> Sequence[Value]:
    axes = axes_of(x, dims)
    center, count = mean(x, axes), as_value(x.graph, product(x.shape[axis] for axis in axes), x.dtype)
    freedom = count if correction == 0 else ew.maximum(ew.subtract(count, 1 if correction is None else correction), 0)
    variance = ew.divide(reduce(Reducer.SUM, power(ew.subtract(x, center), 2), axes), freedom)
    return [result if keepdim else squeeze(result, axes) for result in (variance, center)]


@translates("var.correction")
def variance(x: Value, dims: Ints | None, *, correction: float | None, keepdim: bool) -> Value:
    return variance_and_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@translates("linalg_vector_norm")
def vector_norm(x: Value, order: float, dims: Ints | None, keepdim: bool, *, node: Node) -> Value:
    x, axes = node.promoted(x), axes_of(x, dims)
    if math.isinf(order):
        norm = reduce(Reducer.MAX if order > 0 else Reducer.MIN, ew.absolute(x), axes)
    elif order == 0:
        norm = reduce(Reducer.SUM, ew.cast(ew.cast(x, BOOL), x.dtype), axes)
    else:
        norm = power(reduce(Reducer.SUM, power(ew.absolute(x) if order % 2 else x, order), axes), 1 / order)
    return norm if keepdim else squeeze(norm, axes)


@translates("_cdist_forward")
def distances(a: Value, b: Value, order: float, method: int | None, *, node: Node) -> Value:
    differences = ew.subtract(unsqueeze(a, [a.rank - 1]), unsqueeze(b, [b.rank - 2]))
    return vector_norm(differences, order, [-1], False, node=node)


@translates("topk")
def top_k(x: Value, count: Size | None, dim: int, largest: bool, is_sorted: bool = True) -> Sequence[Value]:
    if not x.rank:
        return [reshape(result, ()) for result in top_k(with_rank(x, 1), 1, 0, largest)]
    order = sort_order(x, axis_of(x, dim), count, descending=largest)
    return pick_along_axis(x, order, axis_of(x, dim)), order


@translates("sort")
def sort(x: Value, dim: int, descending: bool) -> Sequence[Value]:
    return top_k(x, None, dim, descending)


@translates("sort.stable")
def stable_sort(x: Value, *, stable: bool | None, dim: int, descending: bool) -> Sequence[Value]:
    return top_k(x, None, dim, descending)


@translates("kthvalue")
def kth_smallest(x: Value, rank: Size, dim: int, keepdim: bool) -> Sequence[Value]:
    axis, rows = axis_of(x, dim), with_rank(x, 1)
    x.graph.require(rank - 1, f"the rank of an element counts from 1, so it cannot be {rank}")
    return _picked(x, slice_axis(sort_order(rows, axis, rank), axis, rank - 1, 1), dim, keepdim)


@translates("median.dim")
def median_and_position(x: Value, dim: int, keepdim: bool) -> Sequence[Value]:
    """The lower of two middle elements, or the first NaN."""
    axis, rows = axis_of(x, dim), with_rank(x, 1)
    _, middle = kth_smallest(rows, (rows.shape[axis] + 1) // 2, axis, True)
    if x.dtype.is_float:
        has_nan = reduce(Reducer.MAX, ew.is_nan(rows), [axis])
        middle = ew.where(has_nan, statistics.position_of(Reducer.MAX, ew.cast(ew.is_nan(rows), U8), axis), middle)
    return _picked(x, middle, dim, keepdim)


def _picked(x: Value, position: Value, dim: int, keepdim: bool) -> Sequence[Value]:
    results = pick_along_axis(with_rank(x, 1), position, axis_of(x, dim)), position
    return [result if keepdim and x.rank else squeeze(result, [axis_of(x, dim)]) for result in results]


translates("median")(lambda x: median_and_position(reshape(x, (x.type.elements,)), 0, False)[0])


def running_extreme(extreme: Reducer, x: Value, dim: int) -> Sequence[Value]:
    """With the last position so far at which it stands."""
    axis, rows = axis_of(x, dim), with_rank(x, 1)
    extremes = scan(extreme, rows, axis)
    is_record = ew.bit_or(ew.equal(rows, extremes), ew.bit_not(ew.equal(rows, rows)))
    places = scan(Reducer.MAX, ew.where(is_record, positions(x.graph, rows.shape[axis], axis, rows.rank), 0), axis)
    return reshape(extremes, x.shape), reshape(places, x.shape)


translates("cummax")(partial(running_extreme, Reducer.MAX))
translates("cummin")(partial(running_extreme, Reducer.MIN))
