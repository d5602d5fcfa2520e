"""The operators that PyTorch 2's export quantisation puts around the layers, as ONNX's QDQ format does.

They become the same primitives, so the passes find the same integer layers between them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensorkiln.core.dtypes import F32, F64, I8, U8, DType
from tensorkiln.frontend.torch.registry import Node, axis_of, translates
from tensorkiln.frontend.torch.scalars import Operand, as_tensor
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.shaping import along_axis
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import quantization
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, reshape
from tensorkiln.ops.primitives.window import Pool

_LEAST_PEAK = 1e-5
"""PyTorch's, which keeps the scale of a row of zeros positive."""


def _translates(*names: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return translates(*(f"quantized_decomposed::{name}" for name in names))


def _scalar(node: Node, x: Operand) -> Value:
    return reshape(as_tensor(node.graph, x), ())


def _as_byte(zero: Value, dtype: DType) -> Value | None:
    """The zero point in the type of the quantised tensor, which the primitives need, if it is one of that type."""
    if dtype not in (I8, U8):
        return None
    byte = ew.cast(zero, dtype)
    if zero.dtype == dtype:
        return zero
    if zero.data is not None:
        return byte if (zero.data.astype(dtype.numpy) == zero.data).all() else None
    if zero.rank or zero.dtype.is_float:
        return None
    zero.graph.add_check(ew.equal(ew.cast(byte, zero.dtype), zero), f"a zero point does not fit {dtype.value}")
    return byte


def _quantized(node: Node, x: Value, scale: Value, zero: Value, low: Operand, high: Operand) -> Value:
    """PyTorch multiplies by the scale's reciprocal, which decides ties otherwise than a division."""
    dtype, byte = node.result_type, _as_byte(zero, node.result_type)
    is_whole_range = all(isinstance(bound, int) for bound in (low, high)) and (low, high) == dtype.limits
    if byte and is_whole_range and _was_decoded_with(x, ew.cast(scale, F32)):
        return quantization.quantize(x, ew.cast(scale, F32), byte, dtype)
    levels, offset = ew.multiply(x, ew.cast(ew.divide(1, scale), x.dtype)), ew.cast(zero, x.dtype)
    bounds = _scalar(node, low), _scalar(node, high)
    if not byte:
        return _clipped(ew.add(ew.round_even(levels), offset), *bounds, dtype)
    if not is_whole_range:
        levels = clip(levels, *(ew.subtract(ew.cast(bound, x.dtype), offset) for bound in bounds))
    return quantization.quantize(levels, node.graph.constant(1, x.dtype), byte, dtype)


def _clipped(levels: Value, low: Value, high: Value, dtype: DType) -> Value:
    # float32 does not hold the ends of int32.
    wide = F64 if dtype.bits >= F32.bits else levels.dtype
    return convert(clip(*(ew.cast(each, wide) for each in (levels, low, high))), dtype)


def _was_decoded_with(x: Value, scale: Value) -> bool:
    """Then there are no ties, and a pass can cancel the pair if it sees the scale."""
    while isinstance(x.op, Reindex) or (isinstance(x.op, Pool) and x.op.reducer is not Reducer.SUM):
        x = x.operands[0]
    return x.op is quantization.DEQUANTIZE and x.operands[2] is scale


def _dequantized(node: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    scale, byte = node.promoted(scale), zero and _as_byte(zero, x.dtype)
    if zero and not byte:
        return ew.multiply(ew.subtract(node.promoted(x), node.promoted(zero)), scale)
    return quantization.dequantize(x, scale, byte)


@_translates("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_tensor.tensor2")
def quantize(
    x: Value, scale: Operand, zero: Operand, low: Operand, high: Operand, dtype: object, *, node: Node
) -> Value:
    return _quantized(node, x, ew.cast(_scalar(node, scale), F64), _scalar(node, zero), low, high)


@_translates("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_tensor.tensor2")
def dequantize(x: Value, scale: Operand, zero: Operand, *limits: object, out_dtype: object, node: Node) -> Value:
    return _dequantized(node, x, _scalar(node, scale), _scalar(node, zero))


@_translates("quantize_per_channel")
def quantize_channels(
    x: Value, scales: Value, zeros: Value, dim: int, low: int, high: int, dtype: object, *, node: Node
) -> Value:
    scales, zeros = (along_axis(each, x, axis_of(x, dim)) for each in (scales, zeros))
    return _quantized(node, ew.cast(x, F64) if scales.dtype == F64 else x, scales, zeros, low, high)


@_translates("dequantize_per_channel")
def dequantize_channels(
    x: Value, scales: Value, zeros: Value | None, dim: int, *limits: object, out_dtype: object, node: Node
) -> Value:
    axis = axis_of(x, dim)
    return _dequantized(node, x, along_axis(scales, x, axis), zeros and along_axis(zeros, x, axis))


@_translates("quantize_per_token")
def quantize_rows(x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: object, *, node: Node) -> Value:
    """Here the zero point is added before the rounding."""
    x = ew.cast(x, F64) if scales.dtype == F64 else x
    levels = ew.add(ew.multiply(x, ew.divide(1, ew.cast(scales, x.dtype))), ew.cast(zeros, x.dtype))
    return _clipped(ew.round_even(levels), _scalar(node, low), _scalar(node, high), node.result_type)


@_translates("dequantize_per_token")
def dequantize_rows(x: Value, scales: Value, zeros: Value, *limits: object, node: Node) -> Value:
    return _dequantized(node, x, scales, zeros)


def _for_each_element(parameter: Value, x: Value, group: int) -> Value:
    """From one for each group along the rows of a matrix."""
    group = x.shape[1] if isinstance(x.shape[1], int) and x.shape[1] < group else group
    return quantization.spread_over_blocks(reshape(parameter, (x.shape[0], x.shape[1] // group)), x, 1, group)


@_translates("quantize_per_channel_group")
def quantize_groups(
    x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: object, group: int, *, node: Node
) -> object:
    return quantize_rows(
        x, *(_for_each_element(each, x, group) for each in (scales, zeros)), low, high, dtype, node=node
    )


@_translates("dequantize_per_channel_group")
def dequantize_groups(x: Value, scales: Value, zeros: Value | None, *rest: Any, node: Node) -> Value:
    *_, group, _ = rest
    zeros = zeros and (_as_byte(zeros, x.dtype) or zeros)
    return _dequantized(node, x, _for_each_element(scales, x, group), zeros and _for_each_element(zeros, x, group))


def _range_with_zero(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    return ew.minimum(reduce(Reducer.MIN, x, axes), 0), ew.maximum(reduce(Reducer.MAX, x, axes), 0)


@_translates("choose_qparams.tensor")
def choose_parameters(x: Value, low: int, high: int, least_scale: float, dtype: object) -> Sequence[Value]:
    smallest, largest = (reshape(end, (1,)) for end in _range_with_zero(x, range(x.rank)))
    scale = ew.maximum(ew.divide(ew.subtract(largest, smallest), high - low), least_scale)
    return scale, clip(ew.subtract(low, ew.round_even(ew.divide(smallest, scale))), low, high)


@_translates("choose_qparams_symmetric.tensor")
def choose_symmetric_parameters(
    x: Value, low: int, high: int, least_scale: float, dtype: torch.dtype
) -> Sequence[Value]:
    peak = reshape(reduce(Reducer.MAX, ew.absolute(x), range(x.rank)), (1,))
    middle = 128 if dtype == torch.uint8 else 0
    return ew.maximum(ew.divide(peak, (high - low) / 2), least_scale), x.graph.constant([middle])


@_translates("choose_qparams_per_token")
def choose_symmetric_parameters_of_rows(x: Value, dtype: object) -> Sequence[Value]:
    peaks = ew.maximum(reduce(Reducer.MAX, ew.absolute(x), [x.rank - 1]), _LEAST_PEAK)
    return ew.divide(peaks, I8.limits[1]), full(x.graph.constant(0, x.dtype), peaks.shape)


@_translates("choose_qparams_per_token_asymmetric")
def choose_parameters_of_rows(x: Value, dtype: object) -> Sequence[Value]:
    """Always for int8. The zero point is measured from the end of the range that is nearer to zero."""
    (smallest, largest), (low, high) = _range_with_zero(x, [x.rank - 1]), I8.limits
    scale = ew.maximum(ew.divide(ew.subtract(largest, smallest), high - low), float(np.finfo(np.float32).eps))
    below, above = ew.divide(smallest, scale), ew.divide(largest, scale)
    is_mostly_positive = ew.less(0, ew.add(ew.add(below, low), ew.add(above, high)))
    zero = ew.where(is_mostly_positive, ew.subtract(low, below), ew.subtract(high, above))
    return scale, ew.round_even(clip(zero, low, high))
