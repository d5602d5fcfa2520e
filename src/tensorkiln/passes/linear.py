"""Algebra across linear layers. Each rewrite holds in exact arithmetic, and so changes the rounding."""

from __future__ import annotations

import itertools

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import product, symbols_of, typical
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.kernel.algorithm import Reducer, axes_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import MatMul, matmul
from tensorkiln.ops.primitives.movement import Concat, concat
from tensorkiln.ops.primitives.reduce import Reduce
from tensorkiln.ops.primitives.reindex import Reindex, reindex, reshape, transpose
from tensorkiln.ops.primitives.window import Conv, Window
from tensorkiln.passes.affine import out_of_range, per_channel, split_bias, weights_of
from tensorkiln.passes.patterns import is_only_used_once

_MOST_NODES_MERGED = 12
_WORTHWHILE = 0.9
"""A merged layer must need less than this share of the products."""
_FEWEST_SPARED = 16
"""Channels. With fewer, adding the two parts would cost what splitting them saves."""
_MOST_ADDED_WEIGHT_BYTES = 256 << 10


def _linear_parts(value: Value) -> tuple[Value, ...]:
    """The operands of which a value is a linear function, channel by channel."""
    x, bias = split_bias(value)
    if bias is not None:
        return (x,) if per_channel(bias, value) is not None else ()
    if isinstance(value.op, MatMul) and weights_of(value) is not None:
        return value.operands[:1]
    is_sum = value.op is ew.add and all(operand.shape == value.shape for operand in value.operands)
    is_join = value.op == Concat(value.rank - 1) and is_static([operand.shape[-1] for operand in value.operands])
    return value.operands if is_sum or is_join else ()


def _nodes_to_merge(value: Value, budget: int) -> list[Value]:
    """The nodes, used by nothing else, on the ways from a value back to pointwise layers."""
    if not budget or not is_only_used_once(value) or not (parts := _linear_parts(value)):
        return []
    if isinstance(value.op, MatMul):
        return [value, *_joins(parts[0])]
    behind = [node for part in dict.fromkeys(parts) for node in _nodes_to_merge(part, budget - 1)]
    return [value, *behind] if behind else []


def _joins(value: Value) -> list[Value]:
    """Splitting a concatenation shows the parts that other terms share."""
    return [value] if isinstance(value.op, Concat) and is_only_used_once(value) and _linear_parts(value) else []


@np.errstate(all="ignore")
def merge_pointwise_layers(value: Value) -> Value | Declined | None:
    """Pointwise layers with only sums and concatenations between them are one layer."""
    weights = weights_of(value) if isinstance(value.op, MatMul) else None
    if weights is None or not (nodes := _nodes_to_merge(value.operands[0], _MOST_NODES_MERGED)):
        return None
    sources = {part for node in nodes for part in _linear_parts(node)} - set(nodes)
    before = weights.size + sum(node.operands[1].type.elements for node in nodes if isinstance(node.op, MatMul))
    if sum(static_shape([x.shape[-1] for x in sources])) * weights.shape[1] > _WORTHWHILE * static_shape([before])[0]:
        return Declined("one merged layer would need as many products as the separate ones")

    matrices: dict[Value, Array] = {value.operands[0]: weights.astype(np.float64)}
    total_bias = np.zeros(weights.shape[1])
    for node in nodes:
        matrix, parts = matrices.pop(node), _linear_parts(node)
        if (own := weights_of(node)) is not None:
            shares = [own @ matrix]
        elif isinstance(node.op, Concat):
            shares = np.split(matrix, np.cumsum(static_shape([part.shape[-1] for part in parts]))[:-1])
        else:
            shares = [matrix] * len(parts)
            if (bias := split_bias(node)[1]) is not None:
                total_bias += per_channel(bias, node) @ matrix
        for part, share in zip(parts, shares, strict=True):
            matrices[part] = matrices.get(part, 0) + share
    stacked = np.concatenate(list(matrices.values()))
    if declined := out_of_range(value.dtype, stacked, total_bias):
        return declined
    merged = matmul(concat(list(matrices), value.rank - 1), value.graph.constant(stacked, value.dtype))
    return ew.add(merged, value.graph.constant(total_bias, value.dtype))


def sum_before_layer(value: Value) -> Value | None:
    """A global pool of a pointwise layer is that layer on the pooled input. Another reader may then merge with it."""
    op = value.op
    if not isinstance(op, Reduce) or op.reducer != Reducer.SUM or value.rank - 1 in op.axes:
        return None
    (biased,) = value.operands
    layer, bias = split_bias(biased)
    if not isinstance(layer.op, MatMul) or (weights := weights_of(layer)) is None:
        return None
    others = [user for user in biased.users if user is not value]
    is_freed = not others or (len(others) == 1 and _would_merge(weights, others[0]))
    if not is_freed or (bias is not None and (per_channel(bias, biased) is None or not is_only_used_once(layer))):
        return None
    graph, x = value.graph, layer.operands[0]
    count = ew.cast(graph.sizes(product(x.shape[axis] for axis in op.axes)), value.dtype)
    total = matmul(graph.add(op, x), layer.operands[1])
    return total if bias is None else ew.add(total, ew.multiply(graph.constant(bias), count))


def _would_merge(first: Array, reader: Value) -> bool:
    second = weights_of(reader) if isinstance(reader.op, MatMul) else None
    return second is not None and len(first) * second.shape[1] <= _WORTHWHILE * (first.size + second.size)


def multiply_before_enlarging(value: Value) -> Value | None:
    """A pointwise layer need not meet a repeated pixel again, even if only some of its channels are repeated."""
    if not isinstance(value.op, MatMul) or (weights := weights_of(value)) is None:
        return None
    x, graph = value.operands[0], value.graph
    parts = x.operands if _joins(x) else (x,)
    repeated = next((n for n, part in enumerate(parts) if _repeats_pixels(part)), None)
    if repeated is None or not is_only_used_once(value.operands[1]):
        return None
    shares = np.split(weights, np.cumsum(static_shape([part.shape[-1] for part in parts]))[:-1])
    enlarged, share = parts[repeated], shares.pop(repeated)
    if len(parts) > 1 and len(share) < _FEWEST_SPARED:
        return None
    view, small = enlarged.op, matmul(enlarged.operands[0], graph.constant(share))
    assert isinstance(view, Reindex)
    large = reindex(small, value.shape, lambda *i: (*view.source_of((*i[:-1], 0))[:-1], i[-1]))
    if not shares:
        return large
    rest = concat([part for n, part in enumerate(parts) if n != repeated], value.rank - 1)
    return ew.add(matmul(rest, graph.constant(np.concatenate(shares))), large)


def _repeats_pixels(value: Value) -> bool:
    """Whether it is a view with its operand's channels, and at least twice as many pixels."""
    if not isinstance(value.op, Reindex) or value.operands[0].rank < 2:
        return False
    (*pixel, last), channel, (small,) = value.op.indices, axes_of(value.shape)[-1], value.operands
    keeps_channels = last is channel and small.shape[-1] == value.shape[-1]
    is_larger = 0 < 2 * typical(small.type.elements) <= typical(value.type.elements)
    return keeps_channels and is_larger and not any(channel in symbols_of(at) for at in pixel)


@np.errstate(all="ignore")
def merge_into_convolution(value: Value) -> Value | Declined | None:
    """A pointwise layer that narrows a convolution's result is part of its filters."""
    if not isinstance(value.op, MatMul) or (weights := weights_of(value)) is None:
        return None
    biased = value.operands[0]
    layer, bias = split_bias(biased)
    filters = weights_of(layer) if isinstance(layer.op, Conv) else None
    if filters is None or len(filters) > 1 or weights.shape[1] > weights.shape[0]:
        return None
    shift = np.zeros(len(weights)) if bias is None else per_channel(bias, biased)
    if shift is None or not (is_only_used_once(layer) and is_only_used_once(biased)):
        return None
    graph, wide = value.graph, weights.astype(np.float64)
    filters, shift = filters @ wide, shift @ wide
    if declined := out_of_range(value.dtype, filters, shift):
        return declined
    merged = graph.add(layer.op, layer.operands[0], graph.constant(filters, value.dtype))
    return ew.add(merged, graph.constant(shift, value.dtype))


@np.errstate(all="ignore")
def convolve_before_enlarging(value: Value) -> Value | Declined | None:
    """A convolution of a nearest-neighbour enlargement is one of the small image, with filters for each sub-pixel."""
    op, (enlarged, *_) = value.op, value.operands
    if not isinstance(op, Conv) or (filters := weights_of(value)) is None or not (factors := _enlargement(enlarged)):
        return None
    window, (small,) = op.window, enlarged.operands
    if len(filters) > 1 or max(window.strides + window.dilations) > 1 or value.shape[:-1] != enlarged.shape[:-1]:
        return None
    offsets = static_shape([before for before, _ in window.padding])
    # Sub-pixel `phase` of a pixel sees, under `tap`, the pixel that is (phase + tap - offset) // factor further on.
    padding = [(-(-o // f), (f - 1 + n - 1 - o) // f) for o, f, n in zip(offsets, factors, window.size, strict=True)]
    size = tuple(before + 1 + after for before, after in padding)
    merged = np.zeros((1, *size, filters.shape[-2], *factors, filters.shape[-1]), filters.dtype)
    if merged.nbytes - filters.nbytes > _MOST_ADDED_WEIGHT_BYTES:
        return Declined("filters for each sub-pixel would be too large")
    for phase, tap in itertools.product(np.ndindex(factors), np.ndindex(window.size)):
        moves = zip(phase, tap, offsets, factors, padding, strict=True)
        merged[0, *((p + t - o) // f + before for p, t, o, f, (before, _) in moves), :, *phase] += filters[0, *tap]
    if declined := out_of_range(value.dtype, merged, None):
        return declined
    ones, rank = (1,) * len(size), len(size)
    weights = value.graph.constant(merged.reshape(1, *size, filters.shape[-2], -1))
    phases = value.graph.add(Conv(Window(size, ones, ones, tuple(padding))), small, weights)
    apart = reshape(phases, (*small.shape[:-1], *factors, filters.shape[-1]))
    interleaved = (axis for place in range(1, rank + 1) for axis in (place, rank + place))
    return reshape(transpose(apart, (0, *interleaved, 2 * rank + 1)), value.shape)


def _enlargement(value: Value) -> tuple[int, ...] | None:
    """The factor along each spatial axis, if the value repeats each pixel of its operand."""
    if not isinstance(value.op, Reindex) or value.operands[0].rank != value.rank:
        return None
    small = value.operands[0].shape
    factors = [large // size if size != 0 else 0 for large, size in zip(value.shape, small, strict=True)]
    if not is_static(factors) or (factors[0], factors[-1]) != (1, 1) or min(static_shape(factors)) < 1:
        return None
    axes = zip(value.op.indices, axes_of(value.shape), factors, small, strict=True)
    is_repeat = all(size * f == axis.high + 1 and (size == 1 or at == axis // f) for at, axis, f, size in axes)
    return static_shape(factors[1:-1]) if is_repeat and max(static_shape(factors)) > 1 else None
