"""Averages of neighbouring levels. The result has the encoding of the input, whose channels are last."""

import math

from tensorkiln.core.dtypes import I32, I64
from tensorkiln.core.symbolic import Size, maximum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.quantized.fixed_point import rounding_shift, shift_right
from tensorkiln.ops.composites.quantized.tensors import Encoding
from tensorkiln.ops.composites.shaping import along_axis
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.quantization import without_zero_point
from tensorkiln.ops.primitives.window import Window, pool

_POSITION_BITS = 10
"""The fractional bits of a position between two pixels."""


def average_pool(levels: Value, window: Window, out: Encoding) -> Value:
    """The padding does not count, and ties go away from the level 0."""
    sums, graph = pool(Reducer.SUM, without_zero_point(levels, None), window), levels.graph
    count = graph.constant(math.prod(window.size), I32)
    if window.is_padded:
        count = pool(Reducer.SUM, full(graph.constant(1, I32), (1, *levels.shape[1:-1], 1)), window)
    half = shift_right(count, 1)
    return out.saturated(ew.divide(ew.add(sums, ew.where(ew.less(0, sums), half, ew.negate(half))), count))


def bilinear(levels: Value, lengths: tuple[Size, Size], align_corners: bool, half_pixel: bool, out: Encoding) -> Value:
    graph, one = levels.graph, 1 << _POSITION_BITS
    x = ew.cast(without_zero_point(levels, None), I32 if levels.dtype.bytes == 1 else I64)
    for axis, new in enumerate(lengths, 1):
        old, span = (x.shape[axis] - 1, maximum(new - 1, 1)) if align_corners else (x.shape[axis], maximum(new, 1))
        step = (one * old + span // 2) // span
        at = ew.multiply(positions(graph, new), graph.sizes(step))
        at = ew.maximum(ew.add(at, graph.sizes(step // 2 - one // 2)), 0) if half_pixel else at
        before = shift_right(at, _POSITION_BITS)
        near, far = (graph.add(Gather(axis), x, place) for place in (before, ew.add(before, 1)))
        share = along_axis(ew.cast(ew.bit_and(at, one - 1), x.dtype), near, axis)
        x = ew.add(ew.multiply(near, one), ew.multiply(ew.subtract(far, near), share))
    return out.saturated(rounding_shift(x, 2 * _POSITION_BITS))
