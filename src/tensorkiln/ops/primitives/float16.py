"""Layers on scaled float16, which is how an ARM CPU does `precision="half"`. See kernel/float16_scaling.py."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, U16, Array
from tensorkiln.core.indexing import flatten, static_shape
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Tensor, Times, axes_of
from tensorkiln.kernel.expr import constant
from tensorkiln.kernel.float16_scaling import HEADROOM, LANES, PEAK_EXPONENT, Runs, scale_of
from tensorkiln.kernel.instructions import widened
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledConv, ScaledLayer, ScaledMatMul

_ONE = constant(U16, np.float16(1).view(np.uint16).item())
_SAFE_PEAKS = 1e-25, 1e30
"""Of a column of weights. Within these, its scale is a normal number."""


def float16_weights(weights: Array) -> tuple[Array, Array] | None:
    """`[..., depth, outputs]` as the bits of `[..., runs, chains, terms, outputs]` and those of the outputs' scales.

    None if they are too extreme for that.
    """
    *taps, depth, outputs = weights.shape
    runs, peaks, (least, most) = Runs.of(depth), np.abs(weights).reshape(-1, outputs).max(0), _SAFE_PEAKS
    if not ((peaks == 0) | ((least <= peaks) & (peaks <= most))).all():
        return None
    powers = _powers(peaks)
    bits = (weights * powers).astype(np.float16).view(np.uint16)
    # A weight that vanished would make a NaN of an infinite input, so it becomes the smallest number of its sign.
    bits |= (bits << 1 == 0) & (weights != 0)
    padded = np.pad(bits, [*[(0, 0)] * len(taps), (0, runs.depth - depth), (0, 0)])
    return padded.reshape(*taps, *runs, LANES, outputs), (HEADROOM / powers).view(np.int32)


def _powers(peaks: Array) -> Array:
    return np.asarray(np.ldexp(np.float32(1), np.minimum(PEAK_EXPONENT - np.frexp(peaks)[1], 127)))


@dataclass(frozen=True)
class Float16Rows(RoundRows):
    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(U16, (*x.shape[:-1], Runs.of(*static_shape(x.shape[-1:])).depth + LANES))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,) = operands
        *rows, depth = x.shape
        powers = _powers(np.fmin(np.abs(x).max(-1, keepdims=True), np.finfo(np.float32).max))
        zeros = np.zeros((*rows, Runs.of(depth).depth - depth), np.uint16)
        scales = np.repeat(1 / HEADROOM / powers, LANES // 2, -1)
        return np.concatenate([(x * powers).astype(np.float16).view(np.uint16), zeros, scales.view(np.uint16)], -1)


class Float16Layer(ScaledLayer):
    """Its operands are the result of `Float16Rows`, and those of `float16_weights`.

    Its algorithm leaves the outputs' scales to the epilogue. It also takes rows and weights that are float32 again.
    """

    def _factors(self, *operands: Array) -> tuple[Array, Array]:
        x, weights, scales = operands
        row_scales = np.ascontiguousarray(x[..., -2:]).view(np.float32).astype(np.float64)
        columns = weights.view(np.float16).reshape(*weights.shape[:-4], -1, weights.shape[-1])
        return x[..., :-LANES].view(np.float16) * row_scales, columns * scales.view(np.float32).astype(np.float64)

    def _products(self, x: Tensor, row: Shape, weights: Tensor, tap: Shape, column: Size, times: Times) -> Reduction:
        *_, runs, chains, terms, _ = weights.shape
        axes = axes_of({"run": runs, "chain": chains, "term": terms})
        product = times(x[*row, flatten(axes, (runs, chains, terms))], weights[*tap, *axes, column])
        if x.dtype == F32:
            return Reduction(Reducer.SUM, axes, product)
        # Each use of the instruction is a level of sums, and the outer one only adds.
        return Reduction(Reducer.SUM, axes, widened(times(_ONE, product)) * scale_of(x, row))


@dataclass(frozen=True)
class Float16MatMul(Float16Layer, ScaledMatMul):
    pass


@dataclass(frozen=True)
class Float16Conv(Float16Layer, ScaledConv):
    pass
