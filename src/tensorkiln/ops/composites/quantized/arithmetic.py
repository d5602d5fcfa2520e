"""Sums, products and means of quantised tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.core.dtypes import F32, I8, I16, I32, I64
from tensorkiln.core.symbolic import product as product_of_sizes
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized import fixed_point
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, parameter, rescale, shift_left, shift_right
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.quantization import unsigned
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.rescaling import WEIGHTED_SUM

_NEIGHBOURS = sorted(itertools.product((-1, 0, 1), repeat=2), key=np.count_nonzero)


def _on_one_scale(x: Quantized, scale: float, fraction_bits: int) -> Value:
    by = Multiplier.between(scale, x.scale)
    return rescale(x.steps(), replace(by, left=by.left + fraction_bits), x.encoding.reach)


def add(a: Quantized, b: Quantized, out: Encoding, combine: ew.Elementwise = ew.add) -> Value:
    """It may also subtract."""
    are_bytes = all(each.dtype.bytes == 1 for each in (a.encoding, b.encoding, out))
    if not (are_bytes and (plane := _plane_of_sums(a.encoding, b.encoding, out, combine))):
        return _add_in_three_steps(a, b, out, combine)
    p, q, offset, shift = (parameter(a.levels.graph, number) for number in plane)
    return out.narrowed(shift_right(ew.add(WEIGHTED_SUM(unsigned(a.levels), unsigned(b.levels), p, q), offset), shift))


def _add_in_three_steps(a: Quantized, b: Quantized, out: Encoding, combine: ew.Elementwise) -> Value:
    """The definition: both go to twice the larger scale, with as many fractional bits as int32 has room for."""
    common, bits = 2 * float(max(a.scale, b.scale)), 15 if out.dtype == I16 else 20
    total = combine(_on_one_scale(a, common, bits), _on_one_scale(b, common, bits))
    largest = max(a.encoding.reach, b.encoding.reach) << bits
    return out.rescaled(total, Multiplier.of(common / (float(out.scale) * 2**bits)), largest)


def _plane_of_sums(a: Encoding, b: Encoding, out: Encoding, combine: ew.Elementwise) -> tuple[int, ...] | None:
    """`p, q, r, n` such that `(p * x + q * y + r) >> n`, clamped, is the definition's result for every two uint8.

    It takes a fifth of the instructions. Near the ratios of the scales there are usually such weights.
    """
    graph, (x, y) = Graph(), np.indices((256, 256)).reshape(2, -1)
    left, right = (Quantized(graph.constant(at + e.dtype.limits[0], e.dtype), e) for at, e in ((x, a), (y, b)))
    results = unsigned(_add_in_three_steps(left, right, out, combine)).data
    assert results is not None
    ratios = np.array([a.scale, b.scale if combine is ew.add else -b.scale], np.float64) / float(out.scale)
    shift = 31 - int(255 * np.abs(ratios).sum() + 257).bit_length()
    if shift < 10:  # The weights' own rounding could then carry a sum past int32.
        return None
    floors, (low, high) = results.astype(np.int64) << shift, (limit - out.dtype.limits[0] for limit in out.limits)
    above, below = results > low, results < high
    nearest = np.rint(ratios * 2**shift).astype(np.int64)
    for p, q in (nearest + steps for steps in _NEIGHBOURS):
        room = floors - p * x - q * y
        least, most = room[above].max(initial=I32.limits[0]), room[below].min(initial=I32.limits[1]) + (1 << shift) - 1
        if least <= most and above.any():
            return int(p), int(q), int(least), shift
    return None


def add_by_shifts(a: Quantized, b: Quantized, out: Encoding, combine: ew.Elementwise) -> Value:
    """`add`, where the scales are powers of two and the result's is the largest."""
    shifts = (round(np.log2(out.scale / x.scale)) for x in (a, b))
    return out.from_steps(combine(*map(fixed_point.rounding_shift, (a.steps(), b.steps()), shifts)))


def squared_difference(a: Quantized, b: Quantized, out: Encoding) -> Value:
    common, bits = 2 * float(max(a.scale, b.scale)), 0 if out.dtype == I16 else 7
    difference = ew.subtract(_on_one_scale(a, common, bits), _on_one_scale(b, common, bits))
    by = Multiplier.of(common * common / (float(out.scale) * 4**bits))
    return out.rescaled(ew.multiply(difference, difference), by, fixed_point.ALMOST_ONE)


def multiply(a: Quantized, b: Quantized, out: Encoding) -> Value:
    by = Multiplier.between(out.scale, a.scale, b.scale)
    return out.rescaled(ew.multiply(a.steps(), b.steps()), by, a.encoding.reach * b.encoding.reach)


def divide(a: Quantized, b: Quantized, out: Encoding) -> Value:
    """The dividend is shifted up as far as it goes, and multiplied by the reciprocal."""
    by, divisor = Multiplier.between(float(b.scale) * float(out.scale), a.scale), b.steps()
    dividend = ew.where(ew.less(divisor, 0), ew.negate(a.steps()), a.steps())
    inverse, length = fixed_point.reciprocal(ew.absolute(divisor))
    headroom = ew.subtract(31, fixed_point.bit_length(ew.maximum(dividend, ew.bit_not(dividend))))
    quotient = fixed_point.product(shift_left(dividend, headroom), inverse)
    exponent = ew.subtract(int(by.exponent) + 1, ew.add(length, headroom))
    return out.from_steps(
        fixed_point.rescale_by_values(quotient, a.levels.graph.constant(by.significand, I32), exponent)
    )


def comparable(a: Quantized, b: Quantized) -> tuple[Value, Value]:
    """Integers in the order of the real numbers, as far as 8 fractional bits tell them apart."""
    return _on_one_scale(a, 1, 8), _on_one_scale(b, 1, 8)


def total(x: Quantized, axes: Sequence[int], out: Encoding, is_mean: bool) -> Value:
    """A mean divides the multiplier by the count, after it has shifted in as many bits as that takes out."""
    sums, by = reduce(Reducer.SUM, x.steps(), axes), Multiplier.between(out.scale, x.scale)
    graph = sums.graph
    count = graph.sizes(product_of_sizes(x.levels.shape[axis] for axis in axes) if is_mean else 1, I32)
    shift = clip(ew.subtract(fixed_point.bit_length(count), 1), 0, 31 + int(by.exponent))
    significand = ew.divide(shift_left(graph.constant(by.significand, I64), shift), ew.cast(ew.maximum(count, 1), I64))
    return out.from_steps(fixed_point.rescale_by_values(sums, significand, ew.subtract(int(by.exponent), shift)))


def unit_length(x: Quantized, out: Encoding) -> Value:
    """Along the last axis. A step of the result is 1/128."""
    steps = x.steps()
    significand, exponent = fixed_point.inverse_root(reduce(Reducer.SUM, ew.multiply(steps, steps), [steps.rank - 1]))
    if out.dtype == I8:
        return out.saturated(fixed_point.rescale_by_values(steps, significand, ew.add(exponent, 7)))
    return out.saturated(ew.add(fixed_point.rescale_by_values(shift_left(steps, 7), significand, exponent), 128))


def rescaled_in_float(x: Quantized, out: Encoding) -> Value:
    """How a concatenation brings its parts to one scale."""
    if x.encoding.matches(out):
        return x.levels
    ratio = float(x.scale * (1 / out.scale))
    return out.rounded(ew.add(ew.multiply(ew.cast(x.levels, F32), ratio), -x.encoding.zero * ratio))
