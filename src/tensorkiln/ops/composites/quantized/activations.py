"""Functions of one quantised element. On bytes, all but the cheapest become a table of their 256 results."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, I8, I16, I32, U8, Array
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized import fixed_point
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, rescale, shift_left, shift_right
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.quantization import signed, unsigned

RealFunction: TypeAlias = Callable[[Value], Value]

_SEGMENTS = 512
"""Of a piecewise linear function on int16."""
_SIGMOID_STEPS = 24
"""In a unit of the table that the int16 sigmoid and tanh share."""


def entries(table: Value, positions: Value) -> Value:
    """A position outside the table reads its nearer end."""
    return table.graph.add(Gather(0), table, positions)


def tabulated(function: Callable[[Quantized], Value], x: Quantized) -> Value:
    if x.levels.dtype.bytes > 1:
        return function(x)
    low, high = x.levels.dtype.limits
    table = function(x.with_levels(x.levels.graph.constant(np.arange(low, high + 1), x.levels.dtype)))
    if table.dtype == I8:
        return signed(entries(unsigned(table), unsigned(x.levels)))
    return entries(table, unsigned(x.levels))


def real_function(function: RealFunction, x: Quantized, out: Encoding) -> Value:
    if x.levels.dtype != I16:
        return tabulated(lambda each: out.rounded(ew.multiply(function(each.real()), float(1 / out.scale))), x)
    start, end = (x.scale * np.float32(limit - x.encoding.zero) for limit in I16.limits)
    low, high = (out.scale * np.float32(limit - out.zero) for limit in I16.limits)
    table = piecewise_table(x.levels.graph, function, *map(np.array, (start, end, high - low)))
    return out.saturated(interpolated(table, ew.cast(x.levels, I32)))


def piecewise_table(graph: Graph, function: RealFunction, start: Array, end: Array, span: Array) -> Value:
    """For int16 levels from `start` to `end`, of results whose 65,536 levels cover `span`.

    Each knot is moved by half the error that the middle of its segment would have.
    """
    step = (end - start) / _SEGMENTS

    def levels(points: Array) -> Array:
        return np.asarray(np.asarray(function(graph.constant(points)).data) * (65536 / span))

    def nearest(numbers: Array) -> Array:
        return np.asarray(np.trunc(numbers.astype(np.float64) + np.copysign(0.5, numbers)), numbers.dtype)

    points = start + np.arange(_SEGMENTS + 1, dtype=step.dtype) * step
    knots, middles = levels(points), nearest(levels(points[:-1] + step / 2))
    errors = nearest((knots[1:] + nearest(knots[:-1])) / 2) - middles
    table = np.append(nearest(knots[:-1]) - nearest(errors / 2), nearest(levels(np.array([end]))))
    return graph.constant(np.nan_to_num(table).clip(*I16.limits), I16)


def interpolated(table: Value, levels: Value) -> Value:
    """The levels are int16 numbers in int32, and so is the result."""
    segment = ew.add(shift_right(levels, 7), _SEGMENTS // 2)
    base, following = (ew.cast(entries(table, at), I32) for at in (segment, ew.add(segment, 1)))
    rise = ew.multiply(ew.subtract(following, base), ew.bit_and(levels, 127))
    return ew.add(base, shift_right(ew.add(rise, 64), 7))


def clamp(x: Quantized, out: Encoding) -> Value:
    """To the bounds of `out`."""
    return out.rescaled(x.steps(), Multiplier.between(out.scale, x.scale), x.encoding.reach)


def absolute(x: Quantized, out: Encoding) -> Value:
    return out.rescaled(ew.absolute(x.steps()), Multiplier.between(out.scale, x.scale), x.encoding.reach)


def leaky_relu(x: Quantized, slope: float, out: Encoding) -> Value:
    steps, reach = x.steps(), x.encoding.reach
    below = rescale(steps, Multiplier.between(out.scale, x.scale, abs(slope)), reach)
    above = rescale(steps, Multiplier.between(out.scale, x.scale), reach)
    return out.from_steps(ew.where(ew.less(steps, 0), ew.negate(below) if slope < 0 else below, above))


def parametric_relu(x: Quantized, slopes: Quantized, out: Encoding) -> Value:
    steps, reach = x.steps(), x.encoding.reach
    by = Multiplier.between(out.scale, x.scale, slopes.scale)
    below = rescale(ew.multiply(steps, slopes.steps()), by, reach * slopes.encoding.reach)
    return out.from_steps(
        ew.where(ew.less(steps, 0), below, rescale(steps, Multiplier.between(out.scale, x.scale), reach))
    )


def hard_swish(x: Quantized, out: Encoding) -> Value:
    """In 16-bit fixed point, on 128 times the steps. The ramp from -3 to 3 is what saturates that range."""
    fine = x.scale / np.float32(128)
    to_result, to_ramp = Multiplier.of(fine / out.scale), Multiplier.of(fine / np.float32(3 / 32768))

    def times(steps: Value, by: Multiplier) -> Value:
        return fixed_point.product(steps, np.minimum((by.significand + (1 << 15)) >> 16, 0x7FFF) << 16)

    def formula(each: Quantized) -> Value:
        steps, left = shift_left(each.steps(), 7), int(to_ramp.left)
        ramp = times(fixed_point.saturating_shift(steps, max(left - 1, 0), I16), to_ramp)
        ramp = fixed_point.rounding_shift(fixed_point.saturating_shift(ramp, min(left, 1), I16), to_ramp.right)
        result = ew.divide(ew.multiply(shift_right(ew.add(ramp, 1 << 15), 1), times(steps, to_result)), 1 << 15)
        return out.from_steps(fixed_point.rounding_shift(result, to_result.right))

    return tabulated(formula, x) if x.levels.dtype in (I8, U8) else out.quantized(ew.hard_swish(x.real()))


def square_root(x: Quantized, out: Encoding) -> Value:
    """It rounds down."""

    def formula(each: Quantized) -> Value:
        steps = ew.divide(ew.sqrt(ew.maximum(each.real(), 0)), float(out.scale))
        return out.from_steps(ew.cast(ew.minimum(steps, out.reach), I32))

    return tabulated(formula, x)


def inverse_root(x: Quantized, out: Encoding) -> Value:
    """Zero, and anything less, gives the highest level."""
    if x.levels.dtype == I16:
        highest = float(I16.limits[1] * out.scale)
        return real_function(lambda v: ew.where(ew.less(0, v), ew.divide(1, ew.sqrt(v)), highest), x, out)
    by, bits = Multiplier.of(1 / float(np.sqrt(x.scale) * out.scale)), 20

    def formula(each: Quantized) -> Value:
        steps = each.steps()
        significand, exponent = fixed_point.inverse_root(steps)
        root = fixed_point.rescale_by_values(steps.graph.constant(1, I32), significand, ew.add(exponent, bits))
        scaled = rescale(root, Multiplier.normal(by.significand, by.exponent - bits))
        return out.from_steps(ew.where(ew.less(0, steps), scaled, out.reach))

    return tabulated(formula, x)


def logarithm(x: Quantized, out: Encoding) -> Value:
    """Zero, and anything less, gives the lowest level."""
    lowest = float(np.float32(out.dtype.limits[0] - out.zero) * out.scale)
    return real_function(lambda v: ew.where(ew.less(0, v), ew.log(v), lowest), x, out)


def sigmoid(x: Quantized, out: Encoding) -> Value:
    if x.levels.dtype != I16:
        return real_function(ew.sigmoid, x, out)
    return out.saturated(_sigmoid_of_int16(x.steps(), float(x.scale)))


def tanh(x: Quantized, out: Encoding) -> Value:
    if x.levels.dtype != I16:
        return real_function(ew.tanh, x, out)
    return out.saturated(_tanh_of_int16(x.steps(), float(x.scale)))


def _sigmoid_of_int16(steps: Value, scale: float) -> Value:
    """With 15 fractional bits."""
    is_negative, upper = _upper_sigmoid(steps, scale, 9, 0x7FFF << 10)
    return shift_right(ew.add(ew.where(is_negative, ew.subtract((1 << 25) - 1, upper), upper), 1 << 9), 10)


def _tanh_of_int16(steps: Value, scale: float) -> Value:
    """`2 * sigmoid(2 * x) - 1`, with 15 fractional bits."""
    is_negative, upper = _upper_sigmoid(steps, scale, 8, 0xFFFF << 8)
    centered = ew.subtract(upper, 1 << 23)
    return shift_right(ew.add(ew.where(is_negative, ew.bit_not(centered), centered), 1 << 7), 8)


def _upper_sigmoid(steps: Value, scale: float, bits: int, saturated: int) -> tuple[Value, Value]:
    """The sign, and the sigmoid of the magnitude with `16 + bits` fractional bits, `bits` of them interpolated."""
    factor, shift = scale * _SIGMOID_STEPS * 512, 0
    while factor <= I16.limits[1] / 2 and shift <= 30:
        factor, shift = 2 * factor, shift + 1
    scaled = shift_right(ew.add(ew.multiply(steps, min(int(factor), 1 << 15)), (1 << shift) >> 1), shift)
    table, size = steps.graph.constant(_sigmoid_table(), I32), ew.absolute(scaled)
    segment = shift_right(size, bits)
    base, following = entries(table, segment), entries(table, ew.add(segment, 1))
    between = ew.add(
        shift_left(base, bits), ew.multiply(ew.bit_and(size, (1 << bits) - 1), ew.subtract(following, base))
    )
    return ew.less(scaled, 0), ew.where(ew.less(segment, 255), between, saturated)


def _sigmoid_table() -> Array:
    """Each knot is moved by half the error that the middle of its segment would have. The last is almost one."""
    exact = 65536 / (1 + np.exp(-np.arange(0, 255.5, 0.5) / _SIGMOID_STEPS))
    knots, middles = exact[::2], exact[1::2]
    errors = (knots[:-1] + knots[1:]) / 2 - middles
    return np.append(np.round(knots[:-1] - errors / 2), 65535)


def fake_quantize(x: Value, low: float, high: float, bits: int, narrow: bool) -> Value:
    """Floats rounded to the levels of a range, which is first moved so that zero is one of them."""
    first, last = int(narrow), (1 << bits) - 1
    scale = (np.float32(high) - np.float32(low)) / np.float32(last - first)
    zero = min(max(math.floor(first - np.float32(low) / scale + 0.5), first), last)
    start, end = (float(np.float32(level - zero) * scale) for level in (first, last))
    steps = fixed_point.round_away(ew.multiply(ew.subtract(clip(x, start, end), start), float(1 / scale)))
    return ew.add(ew.multiply(ew.cast(steps, F32), float(scale)), start)
