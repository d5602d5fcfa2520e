"""Quantised tensors, and the conversions to and from their levels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import F32, I8, I32, U8, Array, DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, parameter, rescale, round_away
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import quantization


@dataclass(frozen=True, eq=False)
class Encoding:
    """A level `q` of the type stands for `scale * (q - zero)`. The arrays broadcast with the tensor."""

    dtype: DType
    scales: Array
    zeros: Array
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The real numbers to which a result is clamped, by an activation."""

    @property
    def scale(self) -> np.float32:
        """It stays float32, because the precision in which a kernel combines its scales is part of its rounding."""
        return np.float32(self._only(self.scales))

    @property
    def zero(self) -> int:
        return int(self._only(self.zeros))

    @staticmethod
    def _only(numbers: Array) -> float:
        if numbers.size != 1:
            raise UnsupportedError("only its weights may have a scale for each channel")
        return float(numbers.item())

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest level of a result."""
        if self.bounds == Encoding.bounds:
            low, high = self.dtype.limits
        else:
            steps = (np.array(self.bounds, np.float32) / self.scale).astype(np.float64)
            low, high = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + self.zero, *self.dtype.limits)
        return int(low), int(high)

    @property
    def reach(self) -> int:
        """The farthest that a level can be from the zero point."""
        low, high = self.dtype.limits
        return int(max(high - self.zeros.min(), self.zeros.max() - low))

    def within(self, low: float, high: float) -> Encoding:
        return replace(self, bounds=(low, high))

    def matches(self, other: Encoding) -> bool:
        return np.array_equal(self.scales, other.scales) and np.array_equal(self.zeros, other.zeros)

    def narrowed(self, biased: Value) -> Value:
        """Wider integers, clamped and in the type. Those for int8 are given as 128 more."""
        inside = clip(biased, *(limit + _bias_of(self.dtype) for limit in self.limits))
        return quantization.signed(ew.cast(inside, U8)) if self.dtype == I8 else ew.cast(inside, self.dtype)

    def saturated(self, levels: Value) -> Value:
        """Wider integers, clamped and in the type."""
        return self.narrowed(ew.add(levels, _bias_of(self.dtype)) if self.dtype == I8 else levels)

    def from_steps(self, steps: Value) -> Value:
        """Integers that count from the zero point, as levels."""
        zeros = parameter(steps.graph, self.zeros + _bias_of(self.dtype), steps.dtype)
        return self.narrowed(steps if zeros.scalar == 0 else ew.add(steps, zeros))

    def rescaled(self, x: Value, by: Multiplier, largest: ArrayLike, plus: ArrayLike = 0) -> Value:
        """`from_steps` of `rescale`, in fewer operations."""
        zero = np.asarray(plus) + self.zero + _bias_of(self.dtype)
        return self.narrowed(rescale(x, by, largest, zero, clamps_negatives=self.limits[0] >= self.zero))

    def quantized(self, x: Value) -> Value:
        """Floats as the nearest levels, with ties away from zero."""
        return self.rounded(ew.divide(x, parameter(x.graph, self.scales, x.dtype)))

    def rounded(self, steps: Value) -> Value:
        """`from_steps`, of floats."""
        farthest = min(self.reach, 1 << 30)
        return self.from_steps(round_away(clip(steps, -farthest, farthest)))


def _bias_of(dtype: DType) -> int:
    """Kernels compute bytes as uint8."""
    return 128 * (dtype == I8)


@dataclass(frozen=True)
class Quantized:
    levels: Value
    encoding: Encoding

    @property
    def scale(self) -> np.float32:
        return self.encoding.scale

    @property
    def _zero(self) -> Value:
        return parameter(self.levels.graph, self.encoding.zeros, self.levels.dtype)

    def steps(self) -> Value:
        """From the zero point, in int32."""
        if self.levels.dtype.bytes > 1 and not self.encoding.zeros.any():
            return ew.cast(self.levels, I32)
        return quantization.without_zero_point(self.levels, self._zero)

    def real(self) -> Value:
        return quantization.dequantize(self.levels, parameter(self.levels.graph, self.encoding.scales, F32), self._zero)

    def with_levels(self, levels: Value) -> Quantized:
        return Quantized(levels, self.encoding)


def requantize(x: Quantized, out: Encoding) -> Value:
    is_same_zero = x.encoding.zero + _bias_of(x.levels.dtype) == out.zero + _bias_of(out.dtype)
    if x.levels.dtype.bytes == out.dtype.bytes == 1 and x.scale == out.scale and is_same_zero:
        unsigned = quantization.unsigned(x.levels)
        return quantization.signed(unsigned) if out.dtype == I8 else unsigned
    return out.rescaled(x.steps(), Multiplier.between(out.scale, x.scale), x.encoding.reach)
