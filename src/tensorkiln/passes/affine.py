"""Folds per-channel scales and shifts, such as batch norms, into the weights and biases of linear layers."""

from __future__ import annotations

import numpy as np

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.indexing import static_shape
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import MatMul, matmul
from tensorkiln.ops.primitives.reindex import reindex, reshape
from tensorkiln.ops.primitives.window import Conv, Depthwise
from tensorkiln.passes.patterns import is_only_used_once, with_constant


def weights_of(value: Value) -> Array | None:
    """The weights, if this is a float linear layer whose weights are constant."""
    is_layer = isinstance(value.op, Conv | Depthwise) or (isinstance(value.op, MatMul) and value.operands[1].rank == 2)
    return value.operands[1].data if is_layer and value.dtype.is_float else None


def per_channel(constant: Array, value: Value) -> Array | None:
    """A number for each position on the value's last axis, if the constant varies along no other."""
    if constant.ndim and constant.size != constant.shape[-1]:
        return None
    return np.broadcast_to(constant.reshape(-1), static_shape(value.shape[-1:]))


def split_bias(value: Value) -> tuple[Value, Array | None]:
    """A value as something plus a constant, if it is that."""
    return with_constant(value, ew.add) or (value, None)


def out_of_range(dtype: DType, weights: Array, bias: Array | None) -> Declined | None:
    """Constants that a rewrite has multiplied together may leave the range that each node of the model stayed in."""
    limits = np.finfo(dtype.numpy)
    peak = np.maximum(weights.max(initial=0), -weights.min(initial=0))
    if not peak <= limits.max or (bias is not None and not (np.abs(bias) <= limits.max).all()):
        return Declined("the combined weights or bias would not be finite")
    return Declined("the combined weights would underflow") if peak < limits.smallest_normal else None


def pointwise_conv_to_matmul(value: Value) -> Value | None:
    """With the channels last, a 1x1 convolution is a matrix product on the pixels that it visits."""
    op = value.op
    if not isinstance(op, Conv) or max(op.window.size) > 1 or op.window.is_padded or value.operands[1].shape[0] != 1:
        return None
    x, filters = value.operands
    strides = (1, *op.window.strides, 1)
    visited = reindex(
        x, (*value.shape[:-1], x.shape[-1]), lambda *i: [at * n for at, n in zip(i, strides, strict=True)]
    )
    return matmul(visited, reshape(filters, filters.shape[-2:]))


def fold_scale_into_weights(value: Value) -> Value | Declined | None:
    if not (scaled := with_constant(value, ew.multiply)):
        return None
    biased, scale = scaled
    layer, bias = split_bias(biased)
    if (weights := weights_of(layer)) is None:
        return None
    if (factors := per_channel(scale, value)) is None:
        return Declined("the scale is not one constant for each output channel")
    if not (is_only_used_once(layer) and is_only_used_once(biased)):
        return Declined("the layer's result is also used without the scale")
    if not is_only_used_once(layer.operands[1]):
        return Declined("the weights are shared with another layer")
    if isinstance(layer.op, Conv):
        factors = factors.reshape(weights.shape[0], *[1] * (weights.ndim - 2), -1)
    with np.errstate(all="ignore"):
        weights, bias = weights * factors, None if bias is None else bias * scale
    if declined := out_of_range(value.dtype, weights, bias):
        return declined
    result = value.graph.add(layer.op, layer.operands[0], value.graph.constant(weights))
    return result if bias is None else ew.add(result, value.graph.constant(bias))


def merge_biases(value: Value) -> Value | None:
    inner, second = split_bias(value)
    layer, first = split_bias(inner)
    if first is None or second is None or weights_of(layer) is None or not is_only_used_once(inner):
        return None
    if per_channel(first, value) is None or per_channel(second, value) is None:
        return None
    with np.errstate(all="ignore"):
        total = first + second
    return ew.add(layer, value.graph.constant(total)) if np.isfinite(total).all() else None


def drop_unit_factor(value: Value) -> Value | None:
    for op in (ew.multiply, ew.divide):
        if (found := with_constant(value, op)) and found[1].size == 1 and found[1].item() == 1:
            return found[0]
    return None
