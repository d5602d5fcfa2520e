"""A layer's weights in int8, symmetric for each output channel, and its bias in int32."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.ordering import describe
from tensorkiln.ops.primitives.integer import pair_sums
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.ranges import SMALLEST_SCALE, STEPS, Grid

_LARGEST_WEIGHT = 127
_LARGEST_SUM = 2**29
"""Before rounding. That at most doubles a sum, and the bias's correction adds as much again: all within an int32."""


@dataclass(frozen=True)
class IntegerWeights:
    weights: Array
    scales: Array
    bias: Array | None
    bias_scales: Array


def quantize_weights(layer: Layer, grid: Grid, means: Array) -> IntegerWeights:
    """`grid` and `means` are those of the layer's input. No 8-bit input can overflow an int32 sum of the results."""
    bias = np.zeros(layer.channels) if layer.bias is None else layer.bias.astype(np.float64)
    with np.errstate(over="ignore"):
        scales = _scales(layer, bias / grid.scale).astype(np.float32)
        bias_scales = scales * np.float32(grid.scale)
    if not np.isfinite(bias_scales).all():
        raise ModelError(f"the weights, bias and inputs of {describe(layer.node)} are too large for float32 scales")
    steps = np.rint(layer.weights / layer.along_channels(scales)).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    if layer.bias is None and layer.node.op_type == "MatMul":  # It would take another node.
        return IntegerWeights(steps.astype(np.int8), scales, None, bias_scales)
    # Inputs seldom average zero, so the rounding of the weights shifts each channel. The bias takes that back.
    rounding = steps * layer.along_channels(scales) - layer.weights
    bias -= layer.response(rounding, means.clip(grid.low, grid.high))
    return IntegerWeights(steps.astype(np.int8), scales, np.rint(bias / bias_scales).astype(np.int32), bias_scales)


def _scales(layer: Layer, bias_in_steps: Array) -> Array:
    """No two neighbours add up to more than one weight may, so that x86's product of bytes cannot saturate."""
    weights = layer.by_channel(layer.weights)
    pairs = pair_sums(weights.T / 2).reshape(-1, layer.channels).max(axis=0, initial=0) * np.float64(2)
    sizes = np.abs(weights).reshape(layer.channels, -1)
    largest_sums = STEPS * sizes.sum(axis=1, dtype=np.float64) + np.abs(bias_in_steps)
    scales = np.maximum(np.maximum(sizes.max(axis=1), pairs) / _LARGEST_WEIGHT, largest_sums / _LARGEST_SUM)
    scales = np.resize(scales.reshape(-1, layer.scale_count).max(axis=0), layer.channels)
    # Any scale suits a channel of zeros, so it gets an ordinary one.
    return np.asarray(np.maximum(np.where(scales > 0, scales, scales.max() or 1), SMALLEST_SCALE))
