"""Convolutions and matrix products, on floats, on levels, or on floats with quantised weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import I8, U8
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape, Size, ceil_div, maximum
from tensorkiln.frontend.tflite.operators.activations import activated, clamped
from tensorkiln.frontend.tflite.registry import Node, Operand, levels, on_levels, real, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.conv_transpose import conv_transpose
from tensorkiln.ops.composites.quantized.layers import Layer, Linear
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.composites.shaping import reshape_inferring
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import widened
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reindex import move_axis, reshape, transpose, with_shape
from tensorkiln.ops.primitives.window import Window, conv

Options: TypeAlias = Mapping[str, Any]


def window_over(space: Shape, size: Shape, options: Options) -> Window:
    """SAME padding gives a result for each stride that starts in the image, and puts an odd pixel at the end."""
    if not is_static(size):
        raise UnsupportedError(f"a window must have a fixed size, not {list(size)}")
    if options.get("padding") not in ("SAME", "VALID"):
        raise ModelError("its padding must be SAME or VALID")
    letters = "dhw"[-len(size) :]
    strides = tuple(options[f"stride_{letter}"] for letter in letters)
    dilations = tuple(options.get(f"dilation_{letter}_factor", 1) for letter in letters)
    window = Window(static_shape(size), strides, dilations, ((0, 0),) * len(size))
    if options["padding"] == "VALID":
        return window
    axes = zip(space, strides, window.reach, strict=True)
    totals = (maximum((ceil_div(length, stride) - 1) * stride + reach - length, 0) for length, stride, reach in axes)
    return replace(window, padding=tuple((total // 2, total - total // 2) for total in totals))


def require_rank(rank: int, *tensors: Operand) -> None:
    for x in map(levels, tensors):
        if x.rank != rank:
            raise ModelError(f"it needs a tensor of rank {rank}, not {x.type}")


def finished(sums: Value, bias: Operand | None, options: Options) -> Value:
    if bias is not None:
        vector = reshape(widened(real(bias)), (levels(bias).type.elements,))
        sums = ew.add(sums, with_shape(vector, sums.shape[-1:], f"the bias {vector.type} does not fit {sums.type}"))
    return activated(sums, options.get("fused_activation_function", "NONE"))


def _layer(
    node: Node, linear: Linear, x: Operand, weights: Operand, bias: Operand | None, output_axis: int, asymmetric: bool
) -> Value:
    """Quantised floats have a scale for each image."""
    if isinstance(x, Quantized) and isinstance(weights, Quantized):
        return Layer(linear, weights, output_axis).in_fixed_point(x, levels(bias) if bias else None, clamped(node))
    if isinstance(x, Quantized):
        raise UnsupportedError("its weights must be quantised, as its input is")
    if isinstance(weights, Quantized):
        joins_scales = not (asymmetric and node.operator.kind == "CONV_2D")
        sums = Layer(linear, as_signed(weights), output_axis).of_floats(x, range(1, x.rank), asymmetric, joins_scales)
    else:
        sums = linear(x, weights)
    return finished(sums, bias, node.operator.options)


def as_signed(weights: Quantized) -> Quantized:
    """Beside floats, the first converters wrote int8 weights under the type uint8."""
    if weights.levels.dtype != U8:
        return weights
    return Quantized(ew.bitcast(weights.levels, I8), replace(weights.encoding, dtype=I8, zeros=np.zeros((), np.int64)))


def _groups(x: Value, inputs: Size) -> int:
    channels = x.shape[-1]
    return channels // inputs if isinstance(channels, int) and isinstance(inputs, int) else 1


@on_levels("CONV_2D")
@translates("CONV_2D")
def convolution(x: Operand, filters: Operand, bias: Operand | None = None, *, node: Node) -> Value:
    require_rank(4, x, filters)
    window = window_over(levels(x).shape[1:-1], levels(filters).shape[1:-1], node.operator.options)
    groups = _groups(levels(x), levels(filters).shape[-1])
    has_channel_scales = isinstance(filters, Quantized) and len(np.unique(filters.encoding.scales)) > 1

    def linear(image: Value, weights: Value) -> Value:
        return conv(image, move_axis(weights, 3, 1), window, groups)

    return _layer(node, linear, x, filters, bias, 0, asymmetric=has_channel_scales or groups > 1)


@on_levels("DEPTHWISE_CONV_2D")
@translates("DEPTHWISE_CONV_2D")
def depthwise(x: Operand, filters: Operand, bias: Operand | None = None, *, node: Node) -> Value:
    require_rank(4, x, filters)
    window = window_over(levels(x).shape[1:-1], levels(filters).shape[1:-1], node.operator.options)
    channels = levels(x).shape[-1]
    groups = channels if isinstance(channels, int) else static_shape(levels(filters).shape[-1:])[0]

    def linear(image: Value, weights: Value) -> Value:
        return conv(image, move_axis(weights, 3, 0), window, groups)

    return _layer(node, linear, x, filters, bias, 3, asymmetric=True)


@translates("CONV_3D")
def convolution_3d(x: Value, filters: Value, bias: Value | None = None, *, node: Node) -> Value:
    require_rank(5, x, filters)
    window = window_over(x.shape[1:-1], filters.shape[:3], node.operator.options)
    return finished(conv(x, transpose(filters, (4, 3, 0, 1, 2)), window), bias, node.operator.options)


def transposed(x: Value, filters: Value, space: Shape, options: Options) -> Value:
    """The filters are `[inputs, outputs, *window]`. The padding is that of a convolution of the result."""
    window = window_over(space, filters.shape[2:], options)
    axes = zip(x.shape[1:-1], space, window.strides, window.reach, window.padding, strict=True)
    crops = tuple((start, (old - 1) * stride + reach - start - new) for old, new, stride, reach, (start, _) in axes)
    return conv_transpose(x, filters, None, replace(window, padding=crops))


@on_levels("TRANSPOSE_CONV")
@translates("TRANSPOSE_CONV")
def transposed_convolution(
    shape: Shape, filters: Operand, x: Operand, bias: Operand | None = None, *, node: Node
) -> Value:
    require_rank(4, x, filters)

    def linear(image: Value, weights: Value) -> Value:
        return transposed(image, move_axis(weights, 3, 0), shape[1:-1], node.operator.options)

    return _layer(node, linear, x, filters, bias, 0, asymmetric=True)


@translates("CONV_3D_TRANSPOSE")
def transposed_3d(shape: Shape, filters: Value, x: Value, bias: Value | None = None, *, node: Node) -> Value:
    require_rank(5, x, filters)
    options = node.operator.options
    return finished(transposed(x, transpose(filters, (4, 3, 0, 1, 2)), shape[1:-1], options), bias, options)


def _by_rows(x: Value, weights: Value) -> Value:
    return matmul(x, transpose(weights, (1, 0)))


def dense(x: Value, weights: Operand, asymmetric: bool) -> Value:
    """Floats times `[outputs, inputs]`. For weights with a scale for each block, `x` stays in floats."""
    require_rank(2, weights)
    if not isinstance(weights, Quantized) or weights.encoding.scales.shape[1:] not in ((), (1,)):
        return _by_rows(x, real(weights))
    return Layer(_by_rows, as_signed(weights), 0).of_floats(x, range(x.rank - 1, x.rank), asymmetric)


def dense_layer(weights: Quantized) -> Layer:
    require_rank(2, weights)
    return Layer(_by_rows, weights, 0)


@on_levels("FULLY_CONNECTED")
@translates("FULLY_CONNECTED", limits="The shuffled weights format is not implemented.")
def fully_connected(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    node: Node,
    weights_format: str = "DEFAULT",
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    if weights_format != "DEFAULT":
        raise UnsupportedError(f"the weights format {weights_format} is not implemented")
    require_rank(2, weights)
    rows = levels(x) if keep_num_dims else reshape_inferring(levels(x), (-1, levels(weights).shape[1]))
    if not isinstance(x, Quantized):
        return finished(dense(rows, weights, asymmetric_quantize_inputs), bias, node.operator.options)
    if not isinstance(weights, Quantized):
        raise UnsupportedError("its weights must be quantised, as its input is")
    layer = dense_layer(weights)
    rounding = layer.to_nearest if weights.levels.dtype.bytes == 1 else layer.in_fixed_point
    return rounding(x.with_levels(rows), levels(bias) if bias else None, clamped(node))


def _swapped(x: Value, is_swapped: bool) -> Value:
    if x.rank < 2:
        raise ModelError(f"{x.type} is not a matrix")
    return move_axis(x, x.rank - 1, x.rank - 2) if is_swapped else x


@on_levels("BATCH_MATMUL")
@translates("BATCH_MATMUL")
def batch_matmul(
    a: Operand,
    b: Operand,
    *,
    node: Node,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    left = _swapped(levels(a), adj_x)

    def linear(x: Value, y: Value) -> Value:
        return matmul(x, _swapped(y, adj_y))

    if not isinstance(b, Quantized):
        return linear(_swapped(real(a), adj_x), b)
    layer = Layer(linear, b, b.levels.rank - 1 - adj_y)
    if not isinstance(a, Quantized):
        return layer.of_floats(left, range(left.rank - 1, left.rank), asymmetric_quantize_inputs)
    if not node.result.read_encoding:
        return ew.cast(layer.sums(a.with_levels(left)), node.dtype)
    return layer.in_fixed_point(a.with_levels(left), None, node.encoding)
