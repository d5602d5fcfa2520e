"""Convolutions and matrix products with quantised weights. The passes put their sums on the integer kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, I8, I16, I32, I64, U8, Array
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.quantized import fixed_point
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, parameter, round_away, shift_left, shift_right
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.quantization import without_zero_point
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reshape

Linear: TypeAlias = Callable[[Value, Value], Value]
"""From the input and the weights to the sums, whose last axis has the output channels."""

_EXACT_IN_FLOAT = 1 << 24


@dataclass(frozen=True)
class Layer:
    linear: Linear
    weights: Quantized
    output_axis: int
    """Of the weights."""

    @property
    def scales(self) -> Array:
        """One, or one for each output channel."""
        scales = self.weights.encoding.scales
        if scales.size > 1 and scales.size != scales.shape[self.output_axis]:
            raise UnsupportedError("its weights must have one scale, or one for each output channel")
        return scales.ravel()

    @property
    def gain(self) -> Array:
        """For each output channel, the most that the magnitudes of its weights add up to."""
        levels, encoding = self.weights.levels, self.weights.encoding
        others = tuple(axis for axis in range(levels.rank) if axis != self.output_axis)
        if levels.data is not None:
            return np.asarray(np.abs(levels.data.astype(np.int32) - encoding.zeros.astype(np.int32)).sum(others, float))
        depths = [levels.shape[axis] for axis in others]
        return np.array(math.prod(size if isinstance(size, int) else math.inf for size in depths) * encoding.reach)

    def sums(self, x: Quantized) -> Value:
        """In int32 for bytes. Wider inputs give int64, and go through the kernels for bytes one byte at a time."""
        weights, is_constant = self.weights.steps(), self.weights.levels.data is not None
        if x.levels.dtype.bytes == 1 and is_constant:
            return self.linear(x.steps(), weights)
        wide = I32 if x.levels.dtype.bytes == 1 else I64
        if x.levels.dtype == I16 and is_constant and self.weights.levels.dtype == I8 and x.encoding.zero == 0:
            high, low = ew.cast(shift_right(x.levels, 8), I8), ew.cast(x.levels, U8)
            upper, lower = (ew.cast(self.linear(without_zero_point(y, None), weights), I64) for y in (high, low))
            return ew.add(shift_left(upper, 8), lower)
        exact = F32 if x.encoding.reach * self.gain.max() <= _EXACT_IN_FLOAT else wide
        return ew.cast(self.linear(ew.cast(x.steps(), exact), ew.cast(weights, exact)), wide)

    def in_fixed_point(self, x: Quantized, bias: Value | None, out: Encoding) -> Value:
        """With the two roundings of a convolution."""
        sums, largest = self.sums(x), x.encoding.reach * self.gain
        by = Multiplier.between(out.scale, x.scale, self.scales)
        if sums.dtype == I64 and (bias is None or bias.dtype == I64):
            return out.from_steps(fixed_point.rescale_wide(_with_bias(sums, bias), by))
        sums = ew.cast(sums, I32)
        if bias is None or bias.data is None:
            return out.rescaled(_with_bias(sums, bias), by, largest if bias is None else math.inf)
        # A channel that training left dead has a tiny scale, and so a bias near the end of int32.
        offsets = _as_channels(bias, sums).data
        assert offsets is not None
        ends = (sums.graph.constant(np.clip(offsets + side * largest, *I32.limits), I32) for side in (-1, 1))
        lowest, highest = (fixed_point.rescale(end, by).data for end in ends)
        is_live = np.asarray((lowest != highest) | (by.left > 0))
        offsets, by = offsets * is_live, replace(by, significand=by.significand * is_live, right=by.right * is_live)
        biased = ew.add(sums, sums.graph.constant(offsets, I32))
        return out.rescaled(biased, by, largest + np.abs(offsets.astype(float)), lowest * ~is_live)

    def to_nearest(self, x: Quantized, bias: Value | None, out: Encoding) -> Value:
        """With a single rounding, of the product with the ratio of the scales in float64."""
        offsets = 0.0 if bias is None else math.inf if bias.data is None else np.abs(bias.data.astype(float)).max()
        sums, real = self.sums(x), float(x.scale) * self.scales.astype(np.float64) / float(out.scale)
        largest = x.encoding.reach * self.gain.max() + offsets if sums.dtype == I64 else 1 << 31
        return out.from_steps(fixed_point.nearest_product(_with_bias(sums, bias), real, largest))

    def of_floats(self, x: Value, axes: range, asymmetric: bool, joins_scales: bool = True) -> Value:
        """Dynamic-range quantisation: each run rounds `x` to bytes, with a scale for each slice along these axes.

        The last bit of a result may decide a level in the next layer, so it matters whether the two scales are joined.
        """
        graph, weights = x.graph, self.weights.steps()
        levels, zero, scale = _rounded_to_bytes(x, axes, asymmetric)
        if zero.type.elements == 1:
            sums = self.linear(without_zero_point(levels, ew.cast(ew.add(reshape(zero, ()), 128), U8)), weights)
        else:
            shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            ones = without_zero_point(full(graph.constant(1, U8), tuple(shape)), None)
            sums = self.linear(without_zero_point(levels, graph.constant(128, U8)), weights)
            sums = ew.subtract(sums, ew.multiply(zero, self.linear(ones, weights)))
        sums, own = ew.cast(sums, F32), parameter(graph, self.scales, F32)
        return (
            ew.multiply(sums, ew.multiply(scale, own)) if joins_scales else ew.multiply(ew.multiply(sums, own), scale)
        )


def _rounded_to_bytes(x: Value, axes: range, asymmetric: bool) -> tuple[Value, Value, Value]:
    """The int8 levels as uint8, their zero points before that change, and their scales."""
    if asymmetric:
        low, high = ew.minimum(reduce(Reducer.MIN, x, axes), 0), ew.maximum(reduce(Reducer.MAX, x, axes), 0)
        scale = ew.where(ew.equal(low, high), 1, ew.divide(ew.subtract(high, low), 255))
        zero = round_away(clip(ew.subtract(-128, ew.divide(low, scale)), -128, 127))
        steps = ew.multiply(x, ew.divide(1, scale))
    else:
        peak = reduce(Reducer.MAX, ew.absolute(x), axes)
        peak = ew.where(ew.equal(peak, 0), 127, peak)
        scale, zero, steps = ew.divide(peak, 127), x.graph.constant(0, I32), ew.multiply(x, ew.divide(127, peak))
    return ew.cast(clip(ew.add(round_away(clip(steps, -255, 255)), ew.add(zero, 128)), 0, 255), U8), zero, scale


def _as_channels(bias: Value, sums: Value) -> Value:
    if bias.type.elements != sums.shape[-1] or not bias.dtype.is_integer:
        raise ModelError(f"the bias must be {sums.shape[-1]} integers, not {bias.type}")
    return ew.cast(reshape(bias, sums.shape[-1:]), sums.dtype)


def _with_bias(sums: Value, bias: Value | None) -> Value:
    return sums if bias is None else ew.add(sums, _as_channels(bias, sums))
