"""The operators that combine elements along axes."""

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.core.symbolic import product
from tensorkiln.frontend.onnx.registry import Ints, register, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import statistics
from tensorkiln.ops.composites.linear_systems import determinant
from tensorkiln.ops.composites.shaping import squeeze
from tensorkiln.ops.primitives.elementwise import log, multiply
from tensorkiln.ops.primitives.primitive import normalize_axes, normalize_axis
from tensorkiln.ops.primitives.reduce import mean, reduce, softmax
from tensorkiln.ops.primitives.reindex import reshape
from tensorkiln.ops.primitives.scan import scan


def _reduction(name: str, function: Callable[[Value, Sequence[int]], Value]) -> None:
    def translate(x: Value, axes: Ints = (), *, keepdims: bool = True, noop_with_empty_axes: bool = False) -> Value:
        chosen = normalize_axes(dict.fromkeys(axes), x.rank) if axes or noop_with_empty_axes else range(x.rank)
        return function(x, chosen) if keepdims else squeeze(function(x, chosen), chosen)

    register(name, translate)


def _search(name: str, reducer: Reducer) -> None:
    def translate(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        axis = normalize_axis(axis, x.rank)
        found = statistics.position_of(reducer, x, axis, last=select_last_index)
        return found if keepdims else squeeze(found, [axis])

    register(name, translate)


def _row_wise(name: str, function: Callable[[Value, int], Value]) -> None:
    def over_trailing_axes(x: Value, *, axis: int = 1) -> Value:
        axis = normalize_axis(axis, x.rank)
        return reshape(function(reshape(x, (*x.shape[:axis], product(x.shape[axis:]))), axis), x.shape)

    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, normalize_axis(axis, x.rank))

    register(name, over_trailing_axes)
    register(name, over_one_axis, 13)


_reduction("ReduceSum", partial(reduce, Reducer.SUM))
_reduction("ReduceProd", partial(reduce, Reducer.PRODUCT))
_reduction("ReduceMax", partial(reduce, Reducer.MAX))
_reduction("ReduceMin", partial(reduce, Reducer.MIN))
_reduction("ReduceMean", mean)
_reduction("ReduceL1", partial(statistics.p_norm, p=1))
_reduction("ReduceL2", partial(statistics.p_norm, p=2))
_reduction("ReduceSumSquare", lambda x, axes: reduce(Reducer.SUM, multiply(x, x), axes))
_reduction("ReduceLogSum", lambda x, axes: log(reduce(Reducer.SUM, x, axes)))
_reduction("ReduceLogSumExp", statistics.log_sum_exp)

_search("ArgMax", Reducer.MAX)
_search("ArgMin", Reducer.MIN)

_row_wise("Softmax", softmax)
_row_wise("LogSoftmax", statistics.log_softmax)
_row_wise("Hardmax", statistics.hardmax)


@translates("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.rank))


@translates("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce(Reducer.MAX, x, range(2, x.rank))


@translates("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return statistics.p_norm(x, range(2, x.rank), p)


@translates("CumSum", 11)
def cumulative_sum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return scan(Reducer.SUM, x, normalize_axis(axis, x.rank), exclusive, reverse)


@translates("CumProd", 26)
def cumulative_product(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return scan(Reducer.PRODUCT, x, normalize_axis(axis, x.rank), exclusive, reverse)


@translates("Det", 11)
def det(x: Value) -> Value:
    return determinant(x)
