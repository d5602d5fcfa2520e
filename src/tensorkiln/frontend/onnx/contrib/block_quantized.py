"""ONNX Runtime's operators on weights of a few bits, with a scale for each block of them."""

import math
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import U8
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.indexing import static_shape
from tensorkiln.frontend.onnx.arguments import not_known
from tensorkiln.frontend.onnx.contrib.fused import plus
from tensorkiln.frontend.onnx.contrib.quantized import Zero
from tensorkiln.frontend.onnx.registry import contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import quantization
from tensorkiln.ops.primitives.conversions import held_as, widened
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import reshape, transpose

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW_ZERO = (-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036)
_NF4_ABOVE_ZERO = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_LEVELS = np.array([[*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], [*_NF4_BELOW_ZERO, 0, *_NF4_ABOVE_ZERO]], np.float32)
"""What each code stands for, in the formats FP4 and NF4 of bitsandbytes."""


@contrib("MatMulNBits", "Constant weights, and no g_idx. The products are in float32 at every accuracy_level.")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Zero = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Value:
    if g_idx is not None:
        raise UnsupportedError("g_idx is not implemented")
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    blocks = -(-K // block_size)
    integers = _unpacked("b", b, bits, N, K)
    scale = quantization.spread_over_blocks(reshape(scales, (N, blocks)), integers, 1, block_size)
    if zeros is None:
        weights = quantization.dequantize(integers, scale, a.graph.constant(1 << bits - 1, U8))
    else:
        each = _unpacked("zeros", zeros, bits, N, blocks) if zeros.dtype == U8 else reshape(zeros, (N, blocks))
        zero = quantization.spread_over_blocks(each, integers, 1, block_size)
        weights = quantization.dequantize(integers if zero.dtype == U8 else ew.cast(integers, zero.dtype), scale, zero)
    return plus(matmul(a, transpose(weights, (1, 0))), bias)


@contrib("MatMulBnb4", "Constant weights, which the bundle holds as float32.")
def matmul_bnb4(
    a: Value,
    b: Value,
    largest: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: bool = False,
    transB: bool = True,
) -> Value:
    """The blocks run on from one row into the next, and a byte's highest bits come first."""
    if b.data is None:
        raise not_known("b", b)
    if b.dtype != U8 or b.data.size != (N * K + 1) // 2:
        raise ModelError(f"{b.type} does not hold {N} by {K} weights of 4 bits")
    codes = np.stack([b.data.ravel() >> 4, b.data.ravel() & 15], 1).ravel()[: N * K]
    levels = a.graph.constant(_LEVELS[quant_type][codes], largest.dtype)
    weights = reshape(ew.multiply(levels, quantization.spread_over_blocks(largest, levels, 0, block_size)), (N, K))
    return matmul(a, transpose(weights, (1, 0)) if transB else weights)


@contrib("GatherBlockQuantized", "A constant table. The bundle holds a byte for each of its elements.")
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Zero = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """A uint8 holds several integers along the last axis. The narrower types arrive with one in each element."""
    axis, blocked = normalize_axis(gather_axis, table.rank), normalize_axis(quantize_axis, table.rank)
    if table.dtype == U8:
        *outer, width = static_shape(table.shape)
        rows, count = math.prod(outer), width * 8 // bits
        table = reshape(_unpacked("table", table, bits, rows, count), (*outer, count))
        *others, columns = static_shape(scales.shape)
        zeros = zeros and reshape(_unpacked("zeros", zeros, bits, math.prod(others), columns), scales.shape)
        zeros = zeros or full(table.graph.constant(1 << bits - 1, U8), scales.shape)
    table, zeros = widened(table), zeros and widened(zeros)

    def picked(x: Value) -> Value:
        if axis == blocked:
            return take(quantization.spread_over_blocks(x, table, blocked, block_size), indices, axis)
        moved = blocked + (indices.rank - 1) * (blocked > axis)
        return quantization.spread_over_blocks(take(x, indices, axis), integers, moved, block_size)

    integers = take(table, indices, axis)
    wide = widened(scales)
    centered = ew.cast(integers, wide.dtype)
    centered = ew.subtract(centered, ew.cast(picked(zeros), wide.dtype)) if zeros else centered
    return held_as(ew.multiply(centered, picked(wide)), scales.dtype)


def _unpacked(name: str, value: Value, bits: int, rows: int, columns: int) -> Value:
    """Each row starts on a byte, and a byte's lowest bits come first."""
    if value.data is None:
        raise not_known(name, value)
    if value.dtype != U8 or value.data.size % rows or value.data.size // rows * 8 < columns * bits:
        raise ModelError(f"{value.type} does not hold {rows} rows of {columns} integers of {bits} bits")
    parts = (value.data.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)) & (1 << bits) - 1
    return value.graph.constant(parts.reshape(rows, -1)[:, :columns])
