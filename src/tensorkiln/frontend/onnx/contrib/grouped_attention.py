"""GroupQueryAttention: a decoder's attention together with its rotary embedding and the upkeep of its cache.

The sequences of a batch have lengths of their own, which only a run knows. So positions are tensors, with a row for
each sequence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorkiln.core.dtypes import I8, I64, U8
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, maximum, minimum
from tensorkiln.frontend.onnx.registry import contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import norms, transformer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.grids import diagonals, positions
from tensorkiln.ops.composites.indexing import pick_along_axis, take
from tensorkiln.ops.composites.shaping import split, unsqueeze
from tensorkiln.ops.composites.transformer import bias_unless, merge_heads, repeat_heads, split_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat, pad
from tensorkiln.ops.primitives.reduce import softmax
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape, slice_axis

Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


class _Cache(NamedTuple):
    present: Value
    """For the next run."""
    attended: Value
    """The entries that this run's queries may see."""
    first: Value | None
    """The position of the first of those in each sequence, if that need not be 0."""


@contrib(
    "GroupQueryAttention",
    "Without `state=`, the cache is copied. A quantised one has 8-bit or 4-bit integers.",
)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Size,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    k_norm_epsilon: float | None = None,
    k_quant_type: Quantization = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: bool = False,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Quantization = "NONE",
) -> Sequence[Value]:
    graph = query.graph
    queries, keys, values = _heads(query, key, value, num_heads, kv_num_heads)
    queries = _normalized(queries, query_norm, q_norm_epsilon or qk_norm_epsilon)
    keys = _normalized(keys, key_norm, k_norm_epsilon or qk_norm_epsilon)
    (batch, _, length, size), added = queries.shape, keys.shape[2]

    def column(vector: Value) -> Value:
        return reshape(ew.cast(vector, I64), (batch, 1))

    # A first prompt may be padded on the right, which makes a sequence shorter than its queries.
    ends = ew.add(column(last_positions), 1)
    starts, cached = (
        ew.maximum(ew.subtract(ends, column(query_lengths) if query_lengths else graph.sizes(count)), 0)
        for count in (length, added)
    )
    places = ew.add(starts, positions(graph, length))

    if do_rotary:
        if not (cosines and sines):
            raise ModelError("do_rotary needs the tables of cosines and sines")
        if position_ids and not query_lengths:
            position_ids = _counted_on_in_a_first_prompt(position_ids, places, total_length)
        angles = [take(table, position_ids or places, 0) for table in (cosines, sines)]
        queries = transformer.rotate(queries, angles[0], angles[1], rotary_interleaved)
        key_cosines, key_sines = (slice_axis(each, 1, 0, added) for each in angles)
        keys = transformer.rotate(keys, key_cosines, key_sines, rotary_interleaved)

    if sliding_window_cache and (not past_key or local_window_size < 1):
        raise ModelError("sliding_window_cache needs a cache and a local_window_size")

    def update(past: Value | None, new: Value, kind: Quantization, step: Value | None) -> _Cache:
        encoding = _Encoding.of(kind, step, kv_cache_bit_width, past, kv_num_heads, size)
        encoded = encoding.encode(new)
        before = past or slice_axis(encoded, 2, 0, 0)
        if sliding_window_cache:
            cache = _slid(before, encoded, cached, ends, local_window_size)
        else:
            present = transformer.appended(before, encoded, cached, maximum(before.shape[2], total_length))
            cache = _Cache(present, slice_axis(present, 2, 0, total_length), None)
        return cache._replace(attended=encoding.decode(cache.attended))

    present_key, keys, first = update(past_key, keys, k_quant_type, key_scale)
    present_value, values, _ = update(past_value, values, v_quant_type, value_scale)

    # A sink is one more key, whose logit is given and whose value is zero. A smooth softmax has a sink of 0.
    sink = head_sink or (graph.constant([0] * num_heads, queries.dtype) if smooth_softmax == 1 else None)
    count, extra = keys.shape[2], int(sink is not None)
    keys, values = (
        repeat_heads(pad(x, ((0, 0), (0, 0), (0, extra), (0, 0))), num_heads, num_heads // kv_num_heads)
        for x in (keys, values)
    )
    columns = positions(graph, count + extra, 3, 4)
    key_places = ew.add(unsqueeze(first, [1, 2]), columns) if first else columns
    places, ends = unsqueeze(places, [1, 3]), unsqueeze(ends, [1, 3])
    is_visible = _visible(key_places, places, ends, causal, local_window_size)
    if causal and not (first or query_lengths):
        # No sequence is longer than the total. That hides nothing more, but the shapes say it, so it can bound loops.
        latest = graph.sizes(maximum(total_length - length, 0))
        is_visible = ew.bit_and(is_visible, ew.less_equal(diagonals(graph, length, count + extra), latest))
    biases = [_bias_at(attention_bias, key_places, total_length, first is not None)] if attention_bias else []
    scores = transformer.scores(queries, keys, biases, scale, softcap)
    logits = ew.add(scores, bias_unless(is_visible, -math.inf, queries))
    if sink:
        logits = ew.where(ew.less(columns, graph.sizes(count)), logits, reshape(sink, (num_heads, 1, 1)))
    weights = softmax(logits, 3)
    y = matmul(weights, values)
    if local_window_size >= 0:
        # The window of a query in the padding may hold no key. Then it has zeros, and not the NaNs of its softmax.
        sees_a_key = _visible(ew.minimum(places, ew.subtract(ends, 1)), places, ends, causal, local_window_size)
        y = ew.where(sees_a_key, y, 0)
    results = [merge_heads(y), present_key, present_value]
    if qk_output and not sliding_window_cache:
        results.append(slice_axis(ew.where(is_visible, scores, 0) if qk_output == 1 else weights, 3, 0, count))
    return results


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int) -> Sequence[Value]:
    """The queries, keys and values. A layer that borrows another's updated cache has keys and values of length 0."""
    if key_heads < 1 or heads % key_heads:
        raise ModelError(f"{heads} heads cannot share {key_heads} heads of keys")
    if not (key or value):
        counts = (heads, key_heads, key_heads)
        return split(split_heads(query, sum(counts)), 1, counts)
    if not (key and value):
        raise ModelError("it needs both keys and values")
    queries, keys, values = split_heads(query, heads), split_heads(key, key_heads), split_heads(value, key_heads)
    length, added = queries.shape[2], keys.shape[2]
    query.graph.require_equal(minimum(added, length - added), 0, "it needs a key for each query, or no keys")
    query.graph.require_equal(values.shape[2], added, "it needs a value for each key")
    return queries, keys, values


def _normalized(x: Value, weight: Value | None, epsilon: float) -> Value:
    return ew.multiply(ew.divide(x, norms.root_mean_square(x, [3], epsilon)), weight) if weight else x


def _counted_on_in_a_first_prompt(position_ids: Value, places: Value, total_length: Size) -> Value:
    """ONNX Runtime reads only the first of a first prompt's positions."""
    graph, first = places.graph, slice_axis(slice_axis(position_ids, 0, 0, 1), 1, 0, 1)
    is_first_prompt = ew.equal(graph.sizes(places.shape[1]), graph.sizes(total_length))
    return ew.where(is_first_prompt, ew.add(first, places), position_ids)


def _visible(key_places: Value, places: Value, ends: Value, causal: bool, window: int) -> Value:
    """Which keys each query sees, if all are given along the axes of the scores."""
    is_visible = ew.less(key_places, ew.minimum(ew.add(places, 1), ends) if causal else ends)
    if window < 0:
        return is_visible
    if not causal:
        raise ModelError("a local window needs causal attention")
    return ew.bit_and(is_visible, ew.less(ew.subtract(places, window), key_places))


def _bias_at(bias: Value, key_places: Value, total_length: Size, has_slid: bool) -> Value:
    """The bias has a column for each position so far. The keys may include a sink, and may not start at the first."""
    bias.graph.require_shape(bias.shape[3:], (total_length,), "attention_bias needs a column for each position")
    if not has_slid:
        return pad(slice_axis(bias, 3, 0, total_length), ((0, 0),) * 3 + ((0, key_places.shape[3] - total_length),))
    rows = (key_places.shape[0], *bias.shape[1:3])
    inside = ew.minimum(key_places, bias.graph.sizes(total_length - 1))
    return pick_along_axis(
        broadcast_to(bias, (*rows, bias.shape[3])), broadcast_to(inside, (*rows, key_places.shape[3])), 3
    )


def _slid(past: Value, new: Value, cached: Value, ends: Value, window: int) -> _Cache:
    """A cache of a fixed capacity. When it is full, it drops as many of its oldest entries as leaves a whole window."""
    graph, capacity = past.graph, past.shape[2]
    graph.require(capacity - window, f"a cache of {capacity} entries cannot hold a window of {window}")
    stride = graph.sizes(capacity - window + 1)

    def dropped(count: Value) -> Value:
        excess = ew.maximum(ew.subtract(count, graph.sizes(capacity)), 0)
        return ew.multiply(ew.divide(ew.add(excess, ew.subtract(stride, 1)), stride), stride)

    first, length = dropped(cached), capacity + new.shape[2]
    whole = transformer.appended(past, new, ew.subtract(cached, first), length)
    kept = ew.add(unsqueeze(ew.subtract(dropped(ends), first), [1, 2]), positions(graph, capacity, 2, 4))
    entries = pick_along_axis(whole, broadcast_to(ew.minimum(kept, graph.sizes(length - 1)), past.shape), 2)
    return _Cache(ew.where(ew.less(kept, graph.sizes(length)), entries, 0), whole, first)


@dataclass(frozen=True)
class _Encoding:
    """How a cache holds keys or values: as they are, as int8, or as nibbles centred on 8, with the lower one first."""

    scale: Value | None
    bits: int

    @staticmethod
    def of(
        kind: Quantization, scale: Value | None, bits: int, past: Value | None, heads: int, size: Size
    ) -> "_Encoding":
        if kind == "NONE":
            return _Encoding(None, 0)
        if not (scale and bits):
            raise ModelError("a quantised cache needs its scales and kv_cache_bit_width")
        if past and past.dtype != (I8 if bits == 8 else U8):
            raise UnsupportedError("a quantised cache must be int8, or uint8 with 4 bits")
        return _Encoding(reshape(scale, () if kind == "PER_TENSOR" else (heads, 1, size)), bits)

    def encode(self, x: Value) -> Value:
        if self.scale is None:
            return x
        half = 1 << self.bits - 1
        levels = clip(ew.round_even(ew.divide(x, self.scale)), -half, half - 1)
        if self.bits == 8:
            return ew.cast(levels, I8)
        low, high = (slice_axis(ew.add(levels, half), 3, start, x.shape[3] // 2, 2) for start in (0, 1))
        return ew.cast(ew.add(low, ew.multiply(high, 16)), U8)

    def decode(self, x: Value) -> Value:
        if self.scale is None:
            return x
        if self.bits == 8:
            return ew.multiply(ew.cast(x, self.scale.dtype), self.scale)
        nibbles = concat([unsqueeze(part, [4]) for part in (ew.bit_and(x, 15), ew.divide(x, 16))], 4)
        levels = ew.cast(reshape(nibbles, (*x.shape[:3], 2 * x.shape[3])), self.scale.dtype)
        return ew.multiply(ew.subtract(levels, 8), self.scale)
