"""Normalisation layers, spelled out in the one form that the passes recognise. Channels are axis 1."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, product
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.arithmetic import power
from tensorkiln.ops.composites.shaping import along_axis
from tensorkiln.ops.composites.statistics import p_norm
from tensorkiln.ops.primitives.elementwise import add, cast, divide, equal, multiply, sqrt, subtract, where
from tensorkiln.ops.primitives.reduce import mean
from tensorkiln.ops.primitives.reindex import reindex, reshape
from tensorkiln.ops.primitives.window import Window, pool


class Standardized(NamedTuple):
    result: Value
    mean: Value
    deviation: Value


def root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return sqrt(add(mean(multiply(x, x), axes), epsilon))


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Standardized:
    center = mean(x, axes)
    centered = subtract(x, center)
    deviation = root_mean_square(centered, axes, epsilon)
    return Standardized(divide(centered, deviation), center, deviation)


def mean_variance_norm(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """`epsilon` is added to the deviation. ONNX defines the variance as E[x²] - E[x]², which would cancel."""
    centered = subtract(x, mean(x, axes))
    return divide(centered, add(root_mean_square(centered, axes, 0), epsilon))


def scale_channels(x: Value, scale: Value, shift: Value) -> Value:
    channels = min(1, x.rank - 1)
    return add(multiply(x, along_axis(scale, x, channels)), along_axis(shift, x, channels))


def batch_norm(x: Value, scale: Value, bias: Value, center: Value, variance: Value, epsilon: float) -> Value:
    scale, bias, center, variance = (cast(vector, x.dtype) for vector in (scale, bias, center, variance))
    factor = divide(scale, sqrt(add(variance, epsilon)))
    return scale_channels(x, factor, subtract(bias, multiply(center, factor)))


def group_norm(x: Value, groups: int, epsilon: float) -> Value:
    if groups < 1 or x.rank < 2:
        raise ModelError(f"cannot divide the channels of {x.type} into {groups} groups")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return reshape(standardize(grouped, [2], epsilon).result, x.shape)


def spread_over_groups(vector: Value, channels: Size) -> Value:
    """From an element for each group to one for each channel."""
    (groups,) = vector.shape
    return reshape(reindex(vector, (groups, channels // groups), lambda group, _: (group,)), (channels,))


def unit_length(x: Value, axis: int, p: int) -> Value:
    """A vector of zeros stays one."""
    length = p_norm(x, [axis], p)
    return divide(x, where(equal(length, 0), 1, length))


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    # To a window that slides along the channels, the pixels are the channels.
    squares = reshape(multiply(x, x), (*x.shape[:2], product(x.shape[2:])))
    nearby = pool(Reducer.SUM, squares, Window((size,), (1,), (1,), (((size - 1) // 2, size // 2),)))
    return multiply(x, power(add(multiply(reshape(nearby, x.shape), alpha / size), bias), -beta))
