"""ONNX Runtime's operators on weights of a few bits, with a scale for each block of them."""

import math
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import I64, U8, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import static_shape
from tensorkiln.frontend.inputs import not_known
from tensorkiln.frontend.onnx.contrib.fused import plus
from tensorkiln.frontend.onnx.contrib.quantized import Zero
from tensorkiln.frontend.onnx.registry import contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import quantization
from tensorkiln.ops.primitives.byte_blocks import RoundableMatMul
from tensorkiln.ops.primitives.conversions import held_as, widened
from tensorkiln.ops.primitives.matmul import MatMul, matmul
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape, slice_axis, transpose

_INT8_ACCURACY = 4
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW_ZERO = (-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036)
_NF4_ABOVE_ZERO = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_LEVELS = np.array([[*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], [*_NF4_BELOW_ZERO, 0, *_NF4_ABOVE_ZERO]], np.float32)
"""What each code stands for, in the formats FP4 and NF4 of bitsandbytes."""


@contrib(
    "MatMulNBits",
    "Constant weights, not prepacked. With g_idx, the bundle holds them as float32. "
    "With accuracy_level 4, a CPU rounds the activations to int8 in blocks of 32, unless strict_math is set.",
)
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
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`g_idx` gives the block of each of the K inputs. Empty weights stand for a layer that is left out."""
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    if 0 in b.shape:
        return plus(full(a.graph.constant(0, a.dtype), (*a.shape[:-1], N)), bias)
    blocks = -(-K // block_size)
    integers = _unpacked("b", b, bits, N, K)

    def spread(each: Value) -> Value:
        if g_idx:
            return take(each, slice_axis(g_idx, 0, 0, K), 1)
        return quantization.spread_over_blocks(each, integers, 1, block_size)

    scale = spread(reshape(scales, (N, blocks)))
    if zeros is None:
        weights = quantization.dequantize(integers, scale, a.graph.constant(1 << bits - 1, U8))
    else:
        zero = spread(_unpacked("zeros", zeros, bits, N, blocks) if zeros.dtype == U8 else reshape(zeros, (N, blocks)))
        weights = quantization.dequantize(integers if zero.dtype == U8 else ew.cast(integers, zero.dtype), scale, zero)
    op = RoundableMatMul() if accuracy_level == _INT8_ACCURACY else MatMul()
    return plus(matmul(a, transpose(weights, (1, 0)), op), bias)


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


@contrib(
    "GatherBlockQuantized",
    "A constant table. The bundle holds a byte for each of its elements. An index that is out of range gives zeros.",
)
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
    if table.dtype.is_float:
        # Its scales may be shared along the other axes, and along the whole of the blocked one.
        block_size = block_size or static_shape(table.shape)[blocked]
        scales = broadcast_to(scales, (*table.shape[:blocked], scales.shape[blocked], *table.shape[blocked + 1 :]))
    table, zeros = widened(table), zeros and widened(zeros)
    length, wanted = table.graph.sizes(table.shape[axis]), ew.cast(indices, I64)
    is_inside = ew.bit_and(ew.less_equal(ew.negate(length), wanted), ew.less(wanted, length))
    indices = ew.where(is_inside, wanted, 0)

    def picked(x: Value) -> Value:
        if axis == blocked:
            return take(quantization.spread_over_blocks(x, table, blocked, block_size), indices, axis)
        moved = blocked + (indices.rank - 1) * (blocked > axis)
        return quantization.spread_over_blocks(take(x, indices, axis), integers, moved, block_size)

    integers = take(table, indices, axis)
    wide = widened(scales)
    centered = ew.cast(integers, wide.dtype)
    centered = ew.subtract(centered, ew.cast(picked(zeros), wide.dtype)) if zeros else centered
    is_inside = reshape(is_inside, (*indices.shape, *[1] * (table.rank - axis - 1)))
    return held_as(ew.where(is_inside, ew.multiply(centered, picked(wide)), 0), scales.dtype)


def _unpacked(name: str, value: Value, bits: int, rows: int, columns: int) -> Value:
    return value.graph.constant(unpacked_rows(name, value, bits, rows, columns))


def unpacked_rows(name: str, value: Value, bits: int, rows: int, columns: int) -> Array:
    """Each row starts on a byte."""
    if value.data is None:
        raise not_known(name, value)
    if value.dtype != U8 or value.data.size % rows or value.data.size // rows * 8 < columns * bits:
        raise ModelError(f"{value.type} does not hold {rows} rows of {columns} integers of {bits} bits")
    return unpacked_bits(value.data.reshape(rows, -1), bits)[:, :columns]


def unpacked_bits(matrix: Array, bits: int) -> Array:
    """A byte for each integer in the rows of a matrix of bytes, whose lowest bits come first."""
    parts = (matrix[:, :, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (1 << bits) - 1
    return np.asarray(parts.reshape(len(matrix), -1))
