"""ONNX Runtime's attention operators, and its rotary embedding."""

import math
from collections.abc import Sequence
from typing import Literal

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, maximum
from tensorkiln.frontend.onnx.contrib.fused import plus
from tensorkiln.frontend.onnx.contrib.quantized import integer_matmul_to_float
from tensorkiln.frontend.onnx.registry import Ints, contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import transformer
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import split, squeeze, unsqueeze
from tensorkiln.ops.composites.transformer import attend, bias_unless, merge_heads, repeat_heads, split_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import reshape, slice_axis, transpose


def _visible_keys(mask: Value, batch: Size, length: Size) -> Value:
    """From a mask for each key, or for each query and key, or from each sequence's end and perhaps start."""
    if mask.rank in (2, 3):
        return unsqueeze(ew.less(0, mask), range(1, 5 - mask.rank))
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise UnsupportedError(f"a mask of {mask.type} is not implemented")
    bounds = split(ew.cast(mask, I64), 0, [batch] * (2 if mask.shape[0] == 2 * batch else 1))
    end, *start = (reshape(bound, (batch, 1, 1, 1)) for bound in bounds)
    at = positions(mask.graph, length, 3, 4)
    return ew.bit_and(ew.less(at, end), ew.less_equal(start[0], at)) if start else ew.less(at, end)


def _biases(
    queries: Value, keys: Value, mask: Value | None, penalty: float, is_causal: bool, bias: Value | None
) -> list[Value]:
    masking = mask and bias_unless(_visible_keys(mask, queries.shape[0], keys.shape[2]), penalty, queries)
    causal = transformer.causal_bias(queries, keys, keys.shape[2] - queries.shape[2]) if is_causal else None
    return [term for term in (masking, causal, bias) if term]


def _unstacked(x: Value, axis: int, count: int) -> list[Value]:
    return [squeeze(part, [axis]) for part in split(x, axis, [1] * count)]


@contrib("Attention", "No rotary embedding, shared cache buffer or mask of rank 4.")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Sequence[Value]:
    widths, projected = qkv_hidden_sizes or [weights.shape[1] // 3] * 3, plus(matmul(x, weights), bias)
    parts = split(projected, 2, widths)
    return _self_attention(parts, num_heads, past, mask, mask_filter_value, unidirectional, attention_bias, scale)


@contrib("QAttention", "As Attention.")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Sequence[Value]:
    projected = integer_matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = split(projected, 2, [weights.shape[1] // 3] * 3)
    return _self_attention(parts, num_heads, past, mask, mask_filter_value, unidirectional, None, scale)


def _self_attention(
    parts: Sequence[Value],
    heads: int,
    past: Value | None,
    mask: Value | None,
    penalty: float,
    is_causal: bool,
    bias: Value | None,
    scale: float,
) -> Sequence[Value]:
    queries, keys, values = (split_heads(part, heads) for part in parts)
    if past is not None:
        keys, values = (concat(pair, 2) for pair in zip(_unstacked(past, 0, 2), (keys, values), strict=True))
    y = merge_heads(attend(queries, keys, values, _biases(queries, keys, mask, penalty, is_causal, bias), scale))
    return [y, concat([unsqueeze(keys, [0]), unsqueeze(values, [0])], 0)] if keys.shape == values.shape else [y]


@contrib("MultiHeadAttention", "No shared cache buffer, and no output of the scores.")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Sequence[Value]:
    if past_sequence_length is not None:
        raise UnsupportedError("a cache buffer that the past and the present share is not implemented")
    given = [part for part in (query, key, value) if part]
    if given[-1].rank == 5:
        packed = given.pop()
        unpacked = [transpose(part, (0, 2, 1, 3)) for part in _unstacked(packed, 3, 3 - len(given))]
        given += map(merge_heads, unpacked)
    if len(given) != 3 or (past_key is None) != (past_value is None):
        raise ModelError("it needs both keys and values")
    if bias is not None:
        # Keys and values of rank 4 come from a cache, where they have their bias already.
        width = given[0].shape[2]
        shares = split(bias, 0, (width, width, bias.shape[0] - 2 * width))
        given = [ew.add(part, share) if part.rank == 3 else part for part, share in zip(given, shares, strict=True)]
    queries, keys, values = (part if part.rank == 4 else split_heads(part, num_heads) for part in given)
    if unidirectional:
        query.graph.require_equal(
            queries.shape[2], keys.shape[2], "unidirectional attention needs a key for each query"
        )
    if past_key and past_value:
        keys, values = concat([past_key, keys], 2), concat([past_value, values], 2)
    biases = _biases(queries, keys, mask, mask_filter_value, unidirectional, attention_bias)
    return merge_heads(attend(queries, keys, values, biases, scale)), keys, values


def _rotated(x: Value, places: Value, cosines: Value, sines: Value, interleaved: bool) -> Value:
    return transformer.rotate(x, take(cosines, places, 0), take(sines, places, 0), interleaved)


@contrib("RotaryEmbedding", "No packed batches.")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if scale != 1:
        raise UnsupportedError("a scale other than 1 is not implemented")
    if rotary_embedding_dim:
        pairs = rotary_embedding_dim // 2
        cosines, sines = (split(table, 1, (pairs, table.shape[1] - pairs))[0] for table in (cosines, sines))
    count = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cosines.shape[1])
    heads = x if x.rank == 4 else split_heads(x, count)
    if position_ids.rank < 2:
        position_ids = ew.add(reshape(position_ids, (1, 1)), positions(x.graph, heads.shape[2]))
    y = _rotated(heads, position_ids, cosines, sines, interleaved)
    return y if x.rank == 4 else merge_heads(y)


@contrib("GroupQueryAttention", "Causal. The cache is copied in each run. No head sinks, norms or quantised cache.")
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
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
) -> Sequence[Value]:
    graph, (batch, length, _) = query.graph, query.shape
    if head_sink or key_scale or value_scale or query_norm or key_norm or query_lengths:
        raise UnsupportedError("head sinks, cache scales, norms and padded chunks are not implemented")
    if num_heads % kv_num_heads:
        raise ModelError(f"{num_heads} heads cannot share {kv_num_heads} heads of keys")
    if key and value:
        queries, keys, values = split_heads(query, num_heads), *(split_heads(x, kv_num_heads) for x in (key, value))
    else:
        counts = (num_heads, kv_num_heads, kv_num_heads)
        queries, keys, values = split(split_heads(query, sum(counts)), 1, counts)

    # A first prompt may be padded on the right, which makes a sequence shorter than its queries.
    ends = ew.add(reshape(ew.cast(last_positions, I64), (batch, 1)), 1)
    filled = ew.maximum(ew.subtract(ends, graph.sizes(length)), 0)
    places = ew.add(filled, positions(graph, length))
    if do_rotary:
        if not (cosines and sines):
            raise ModelError("do_rotary needs the tables of cosines and sines")
        if position_ids:
            # A first prompt counts on from the first of them.
            first = slice_axis(slice_axis(position_ids, 0, 0, 1), 1, 0, 1)
            is_first_prompt = ew.equal(graph.sizes(length), graph.sizes(total_length))
            position_ids = ew.where(is_first_prompt, ew.add(first, places), position_ids)
        queries, keys = (
            _rotated(x, position_ids or places, cosines, sines, rotary_interleaved) for x in (queries, keys)
        )
    caches = [past or slice_axis(new, 2, 0, 0) for past, new in ((past_key, keys), (past_value, values))]
    capacity = maximum(caches[0].shape[2], total_length)
    present = [transformer.appended(*pair, filled, capacity) for pair in zip(caches, (keys, values), strict=True)]

    age = ew.subtract(unsqueeze(places, [1, 3]), positions(graph, total_length))
    is_visible = ew.less_equal(0, age)
    if local_window_size >= 0:
        is_visible = ew.bit_and(is_visible, ew.less(age, local_window_size))
    biases = [term for term in (attention_bias, bias_unless(is_visible, -math.inf, queries)) if term]
    group = num_heads // kv_num_heads
    keys, values = (repeat_heads(slice_axis(x, 2, 0, total_length), x.shape[1] * group, group) for x in present)
    return merge_heads(attend(queries, keys, values, biases, scale, softcap)), *present
