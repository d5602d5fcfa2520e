"""Pooling layers over channels-last tensors. With `partial`, a last window may stick out of the padded image."""

import math
from dataclasses import replace

from tensorkiln.core.symbolic import maximum, minimum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.arithmetic import power
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.statistics import magnitude_to_the
from tensorkiln.ops.composites.unpooling import places_of_maxima
from tensorkiln.ops.primitives import window
from tensorkiln.ops.primitives.elementwise import divide
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.window import Window


def _with_partial_windows(x: Value, sliding: Window) -> Window:
    """Another `stride - 1` of padding rounds the count up, and at most `reach - 1` starts no window in the padding."""
    padding = []
    for size, (before, after), stride, reach in zip(
        x.shape[1:-1], sliding.padding, sliding.strides, sliding.reach, strict=True
    ):
        after = minimum(after + stride - 1, reach - 1)
        unreached = (before + size + after - reach) % stride
        padding.append((before, maximum(after - unreached, 0) if isinstance(unreached, int) else after))
    return replace(sliding, padding=tuple(padding))


def pool(reducer: Reducer, x: Value, sliding: Window, partial: bool = False) -> Value:
    return window.pool(reducer, x, _with_partial_windows(x, sliding) if partial else sliding)


def max_pool_indices(x: Value, sliding: Window, partial: bool, column_major: bool) -> Value:
    return places_of_maxima(x, _with_partial_windows(x, sliding) if partial else sliding, column_major)


def average_pool(x: Value, sliding: Window, partial: bool = False, count_padding: bool = False) -> Value:
    """What a partial window covers beyond the padding never counts."""
    actual = _with_partial_windows(x, sliding) if partial else sliding
    total = window.pool(Reducer.SUM, x, actual)
    counted = sliding.padding if count_padding else ((0, 0),) * len(sliding.size)
    pairs = list(zip(actual.padding, counted, strict=True))
    counted = tuple((before, minimum(after, reached)) for (_, reached), (before, after) in pairs)
    if counted == actual.padding:
        return divide(total, math.prod(sliding.size))
    ones = pad(full(x.graph.constant(1, x.dtype), (1, *x.shape[1:-1], 1)), [(0, 0), *counted, (0, 0)], 1)
    rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(actual.padding, counted, strict=True))
    return divide(total, window.pool(Reducer.SUM, ones, replace(actual, padding=rest)))


def lp_pool(x: Value, sliding: Window, partial: bool, p: int) -> Value:
    return power(pool(Reducer.SUM, magnitude_to_the(x, p), sliding, partial), 1 / p)
