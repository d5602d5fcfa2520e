"""Quantised layers: a float layer between dequantisations becomes an integer one, with the scales after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import F32, I32, U8, Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.traversal import postorder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.integer import LARGEST_SMALL_PAIR, IntegerConv, IntegerMatMul, packed, pair_sums
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Concat, Pad
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.quantization import (
    CENTER,
    DEQUANTIZE,
    QUANTIZE,
    TO_SIGNED,
    TO_UNSIGNED,
    Decoding,
    unsigned,
)
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, apply_map
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool, pool
from tensorkiln.passes.patterns import with_constant

_EXACT_IN_FLOAT = 1 << 24
_SHORTEST_BLOCK = 16
"""With shorter blocks, the scales would take more memory than the weights."""


class Weights(NamedTuple):
    """Each has the shape of the layer's operand. The scales are None for an integer layer."""

    integers: Array
    zeros: Array
    scales: Array | None

    def moved(self, move: Callable[[Array], Array]) -> Weights:
        return Weights(move(self.integers), move(self.zeros), None if self.scales is None else move(self.scales))


def _behind_views(value: Value) -> tuple[Value, list[Reindex]]:
    views: list[Reindex] = []
    while isinstance(value.op, Reindex):
        views.insert(0, value.op)
        value = value.operands[0]
    return value, views


def _rearranges(value: Value) -> bool:
    """Whether it is a view of its operand, or that among zeros, as the filters of a transposed convolution are."""
    return isinstance(value.op, Reindex) or (isinstance(value.op, Pad) and value.operands[1].scalar == 0)


def _is_fixed(value: Value) -> bool:
    """Whether it is a constant but for decodings and views, such as one that repeats a block's scale."""
    is_plain = (_rearranges(value) or isinstance(value.op, Decoding)) and not value.symbols
    return value.data is not None or (is_plain and all(map(_is_fixed, value.operands)))


def _elements(value: Value) -> Array:
    return np.asarray(value.op.evaluate(Dimensions({}), *map(_elements, value.operands)))


def _undecoded(value: Value) -> Weights | None:
    """The parts of a fixed value that is a rearranged decoding."""
    if isinstance(op := value.op, Decoding):
        integers, zeros, *scales = np.broadcast_arrays(*map(_elements, value.operands))
        return Weights(integers, zeros, scales[0] if op is DEQUANTIZE else None) if integers.size else None
    if not _rearranges(value) or not (inner := _undecoded(value.operands[0])):
        return None
    if isinstance(op, Reindex):
        return inner.moved(partial(op.evaluate, Dimensions({})))
    assert isinstance(op, Pad)
    # An added zero takes the scale and the zero point of its neighbour, and is that zero point.
    widths = [static_shape(pair) for pair in op.padding]
    padded = inner.moved(lambda array: np.pad(array, widths, "edge"))
    is_given = np.pad(np.ones(inner.integers.shape, bool), widths)
    return padded._replace(integers=np.where(is_given, padded.integers, padded.zeros))


def _weights_of(layer: Value) -> Weights | None:
    is_layer = isinstance(layer.op, Conv | Depthwise) or (isinstance(layer.op, MatMul) and layer.operands[1].rank == 2)
    return _undecoded(layer.operands[1]) if is_layer and _is_fixed(layer.operands[1]) else None


def _per_output(array: Array, op: object) -> Array | None:
    """A number for each output channel, if the array varies along no other axis."""
    kept = array[
        tuple(slice(None) if axis == 0 and isinstance(op, Conv) else slice(1) for axis in range(array.ndim - 1))
    ]
    return kept.ravel() if (array == kept).all() else None


def use_integer_layer(layer: Value) -> Value | Declined | None:
    if not (weights := _weights_of(layer)):
        return None
    source, views = _behind_views(layer.operands[0])
    if source.op not in (CENTER, DEQUANTIZE):
        return None
    (x, zero, *scale), graph = source.operands, layer.graph
    if x.dtype != U8 or any(each.rank for each in (zero, *scale)):
        return Declined("the input must have 8 bits, with one scale and one zero point")
    scales = None if weights.scales is None else _per_output(weights.scales, layer.op)
    zeros = _per_output(weights.zeros, layer.op)
    if zeros is None or (scales is None) != (layer.dtype == I32):
        return Declined("the weights must have one scale and one zero point for each output channel")
    for view in views:
        x = apply_map(x, view)
    sums = (_depthwise if isinstance(layer.op, Depthwise) else _contraction)(layer, x, zero, weights, zeros)
    if isinstance(sums, Declined) or scales is None:
        return sums if isinstance(sums, Declined) else ew.cast(sums, I32)
    return ew.multiply(ew.cast(sums, F32), ew.multiply(scale[0], graph.constant(scales)))


def _depthwise(layer: Value, x: Value, zero: Value, weights: Weights, zeros: Array) -> Value | Declined:
    """A window has so few terms that float32 holds their sum exactly, and no instruction here beats its FMA."""
    filters = weights.integers.astype(np.float32) - zeros
    if 255 * np.abs(filters).reshape(-1, len(zeros)).sum(0).max() > _EXACT_IN_FLOAT:
        return Declined("the window's sums would not be exact in float32")
    return x.graph.add(layer.op, DEQUANTIZE(x, zero, x.graph.constant(1, F32)), x.graph.constant(filters))


def _contraction(layer: Value, x: Value, zero: Value, weights: Weights, zeros: Array) -> Value | Declined:
    graph, centered = x.graph, weights.integers.astype(np.int16) - weights.zeros
    fits = centered.min() >= -128 and centered.max() <= 127
    if not fits and isinstance(layer.op, Conv) and len(centered) > 1:
        return Declined("the grouped filters do not fit int8 once their zero point is taken off")
    depth = tuple(range(isinstance(layer.op, Conv), centered.ndim - 1))

    def largest_sum(integers: Array) -> int:
        return 255 * int(max(np.maximum(side, 0).sum(depth, np.int64).max() for side in (integers, -integers)))

    if weights.scales is not None and largest_sum(centered) > I32.limits[1]:
        return Declined("its sums could overflow int32")
    middle = 128 * (weights.integers.dtype == np.uint8)
    signed = centered if fits else weights.integers.astype(np.int16) - middle
    totals = graph.constant(signed.sum(depth, np.int32).ravel())
    operands = x, graph.constant(packed(signed, 8)), totals
    are_small = bool(pair_sums(signed).max(initial=0) <= LARGEST_SMALL_PAIR)
    if isinstance(layer.op, Conv):
        op = IntegerConv(layer.op.window, largest_sum(signed).bit_length() + 1, has_small_pairs=are_small)
        sums = graph.add(op, *operands, zero)
    else:
        sums = graph.add(IntegerMatMul(has_small_pairs=are_small), *operands)
    if zero.scalar != 0:
        sums = ew.subtract(sums, ew.multiply(ew.cast(zero, I32), totals))
    if fits:
        return sums
    rows = reduce(Reducer.SUM, CENTER(x, zero), [x.rank - 1])
    if isinstance(layer.op, Conv):
        rows = pool(Reducer.SUM, rows, layer.op.window)
    return ew.subtract(sums, ew.multiply(rows, graph.constant(zeros.astype(np.int32) - middle)))


def keep_weights_packed(layer: Value) -> Value | None:
    """A float product with quantised weights reads those as they are: with few rows, it only waits for memory."""
    weights = _weights_of(layer) if isinstance(layer.op, MatMul) else None
    if weights is None or weights.scales is None:
        return None
    depth = len(weights.integers)
    changes = [np.flatnonzero((each[1:] != each[:-1]).any(1)) + 1 for each in (weights.scales, weights.zeros)]
    block = int(np.gcd.reduce(np.concatenate(changes))) or depth
    if block < _SHORTEST_BLOCK:
        return None
    low, high = int(weights.integers.min()), int(weights.integers.max())
    bits = 4 if high - low < 16 else 8
    half = 1 << bits - 1
    middle = 0 if -half <= low and high < half else half if low >= 0 and high < 2 * half else low + half
    zeros = weights.zeros[::block].astype(np.float32) - middle
    arrays = [packed(weights.integers.astype(np.int16) - middle, bits), weights.scales[::block]]
    arrays += [zeros] if zeros.any() else []
    unpacked = layer.graph.add(Unpack(bits, depth, block), *map(layer.graph.constant, arrays))
    return layer.graph.add(layer.op, layer.operands[0], unpacked)


def _layers_weighted_by(value: Value) -> Iterator[Value]:
    for user in value.users:
        if _rearranges(user):
            yield from _layers_weighted_by(user)
        elif isinstance(user.op, Conv | Depthwise | MatMul) and user.operands[1] is value:
            yield user


def decode_constants(value: Value) -> Value | None:
    return value.graph.constant(_elements(value)) if isinstance(value.op, Decoding) and _is_fixed(value) else None


def decode_all_but_weights(value: Value) -> Value | None:
    return None if not isinstance(value.op, Decoding) or any(_layers_weighted_by(value)) else decode_constants(value)


def pool_before_decoding(value: Value) -> Value | None:
    """The largest byte stands for the largest number. A window must hold some, since its padding would differ."""
    op, source = value.op, value.operands[0]
    if not (isinstance(op, Pool) and op.reducer in (Reducer.MAX, Reducer.MAX_NUMBER) and source.op is DEQUANTIZE):
        return None
    x, zero, scale = source.operands
    pads = zip(op.window.padding, op.window.size, strict=True)
    never_empty = max(op.window.dilations) == 1 and all(isinstance(p, int) and p < n for pair, n in pads for p in pair)
    if x.dtype != U8 or zero.rank or not (scale.scalar or 0) > 0 or not never_empty:
        return None
    return DEQUANTIZE(x.graph.add(replace(op, reducer=Reducer.MAX), x), zero, scale)


def cancel_requantization(value: Value) -> Value | None:
    source, views = _behind_views(value.operands[0])
    if value.op is not QUANTIZE or source.op is not DEQUANTIZE or source.operands[1:] != value.operands[1:]:
        return None
    x, zero, scale = source.operands
    if x.dtype != U8 or zero.rank or not 1e-30 < abs(scale.scalar or 0) < 1e30:
        return None
    for view in views:
        x = apply_map(x, view)
    return x


def merge_offsets(value: Value) -> Value | None:
    """An integer bias joins the offset that the input's zero point gave the sums."""
    inner, bias = with_constant(value, ew.add) or (value, None)
    sums, offset = with_constant(inner, ew.subtract) or (value, None)
    if bias is None or offset is None or not isinstance(sums.op, IntegerConv | IntegerMatMul):
        return None
    return ew.add(sums, value.graph.constant(bias - offset))


def move_unsigned_bytes(value: Value) -> Value | None:
    """Bytes that were computed as uint8 stay so while they are rearranged or pooled, and need no conversion."""
    source = value.operands[0]
    if value.op is not TO_UNSIGNED or not _was_unsigned(source):
        return None
    if source.op is TO_SIGNED:
        return source.operands[0]
    return value.graph.add(source.op, *map(unsigned, source.operands))


def _was_unsigned(value: Value) -> bool:
    def only_picks(x: Value) -> bool:
        return isinstance(x.op, Reindex | Pad | Concat) or (isinstance(x.op, Pool) and x.op.reducer is Reducer.MAX)

    return any(x.op is TO_SIGNED for x in postorder([value], lambda x: x.operands if only_picks(x) else ()))
