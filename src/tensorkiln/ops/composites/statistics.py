"""Compositions of reductions. As with those, the reduced axes stay, with size 1."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.core.dtypes import F32, F64, I64
from tensorkiln.core.errors import ModelError
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.arithmetic import power
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import ArgReduce, LogSoftmax, reduce


def magnitude_to_the(x: Value, p: int) -> Value:
    if p < 1:
        raise ModelError(f"p must be at least 1, not {p}")
    return power(ew.absolute(x) if p % 2 else x, p)


def p_norm(x: Value, axes: Sequence[int], p: int) -> Value:
    real = x if x.dtype.is_float or p == 1 else ew.cast(x, F64)
    return ew.cast(power(reduce(Reducer.SUM, magnitude_to_the(real, p), axes), 1 / p), x.dtype)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = reduce(Reducer.MAX_NUMBER, x, axes)
    # Taking off an infinite peak would leave NaN where the answer is that infinity.
    shift = ew.where(ew.less(ew.absolute(peak), np.inf), peak, 0) if x.dtype.is_float else peak
    return ew.add(ew.log(reduce(Reducer.SUM, ew.exp(ew.subtract(x, shift)), axes)), shift)


def log_softmax(x: Value, axis: int) -> Value:
    if axis == x.rank - 1 and x.dtype == F32:
        return x.graph.add(LogSoftmax(), x)
    shifted = ew.subtract(x, reduce(Reducer.MAX_NUMBER, x, [axis]))
    return ew.subtract(shifted, ew.log(reduce(Reducer.SUM, ew.exp(shifted), [axis])))


def position_of(extreme: Reducer, x: Value, axis: int, last: bool = False) -> Value:
    """Where the maximum or the minimum first occurs, or last. As in NumPy, NaN beats every number."""
    x.graph.require(x.shape[axis] - 1, f"axis {axis} of {x.type} must not be empty")
    if x.shape[axis] == 1:
        return full(x.graph.constant(0, I64), x.shape)
    return x.graph.add(ArgReduce(extreme, (axis,), last), x)


def hardmax(x: Value, axis: int) -> Value:
    at = positions(x.graph, x.shape[axis], axis, x.rank)
    return ew.cast(ew.equal(at, position_of(Reducer.MAX, x, axis)), x.dtype)
