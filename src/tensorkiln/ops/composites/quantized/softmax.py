"""The softmax of quantised rows, in integers."""

import numpy as np

from tensorkiln.core.dtypes import I16, I32
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized import fixed_point
from tensorkiln.ops.composites.quantized.activations import entries, interpolated, piecewise_table
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, rescale, rounding_shift, shift_left, shift_right
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce

_SUM_BITS = 12
"""The integer bits of the sum of a row's exponentials."""
_LONGEST_DISTANCE = 10.0
"""In int16, anything farther below the row's peak counts as this far."""


def softmax(x: Quantized, beta: float, out: Encoding) -> Value:
    steps = x.steps()
    last = steps.rank - 1
    distances = ew.subtract(reduce(Reducer.MAX, steps, [last]), steps)
    if x.levels.dtype == I16:
        return out.saturated(_of_int16(distances, float(x.scale * np.float32(beta))))
    weights = entries(_exponentials(distances, beta * float(x.scale)), distances)
    inverse, length = fixed_point.reciprocal(reduce(Reducer.SUM, rounding_shift(weights, _SUM_BITS), [last]))
    shares = rounding_shift(fixed_point.product(weights, inverse), ew.add(length, _SUM_BITS - 1 - out.dtype.bits))
    return out.saturated(ew.add(shares, out.dtype.limits[0]))


def _exponentials(distances: Value, scale: float) -> Value:
    """As Q0, for each distance that a byte can have from the peak. One that Q5 cannot hold gives zero."""
    fraction, exponent = np.frexp(min(scale * 2**26, fixed_point.ALMOST_ONE))
    by = Multiplier.normal(Multiplier.of(fraction).significand, exponent)
    every = distances.graph.constant(-np.arange(256), I32)
    is_near = ew.less_equal(-((31 << 26) >> int(by.left)), every)
    return ew.where(is_near, fixed_point.exp_of_negative(rescale(ew.where(is_near, every, 0), by), 5), 0)


def _of_int16(distances: Value, scale: float) -> Value:
    """Both the exponential and `1 / (1 + x)` are piecewise linear."""
    graph, (low, high) = distances.graph, I16.limits
    start, zero, one, two = (np.array(number) for number in (-_LONGEST_DISTANCE, 0.0, 1.0, 2.0))
    exponential = piecewise_table(graph, ew.exp, start, zero, two)
    inverse = piecewise_table(graph, lambda x: ew.divide(1, ew.add(x, 1)), zero, one, two)

    by = Multiplier.of(scale / (_LONGEST_DISTANCE / (high - low)))
    weights = interpolated(exponential, clip(rescale(ew.negate(distances), by, high - low, high), low, high))
    sums = reduce(Reducer.SUM, weights, [weights.rank - 1])
    length = fixed_point.bit_length(sums)
    normalized = rounding_shift(shift_left(sums, ew.subtract(31, length)), 14)
    factors = interpolated(inverse, clip(ew.subtract(normalized, 3 << 15), low, high))
    return shift_right(ew.add(shift_right(ew.multiply(weights, factors), ew.subtract(length, 2)), 1), 1)
