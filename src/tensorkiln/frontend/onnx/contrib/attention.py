"""ONNX Runtime's Attention, QAttention and MultiHeadAttention."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.onnx.contrib.fused import plus
from tensorkiln.frontend.onnx.contrib.quantized import integer_matmul_to_float
from tensorkiln.frontend.onnx.registry import Ints, contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import transformer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick, require_valid
from tensorkiln.ops.composites.shaping import split, unsqueeze, unstack
from tensorkiln.ops.composites.transformer import attend, bias_unless, merge_heads, split_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import softmax
from tensorkiln.ops.primitives.reindex import reshape, slice_axis, transpose
from tensorkiln.ops.primitives.scatter import put_runs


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


@contrib("Attention", "No rotary embedding, shared cache buffer or mask of rank 4.")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Sequence[Value]:
    """`past_length` counts only with a shared buffer, and `rotary_embedding_dim` only with `do_rotary`."""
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
    present = [concat([unsqueeze(keys, [0]), unsqueeze(values, [0])], 0)] if keys.shape == values.shape else []
    if past is not None:
        if not present:
            raise ModelError("a cache needs keys and values of one size")
        present = [concat([past, *present], 3)]
        keys, values = unstack(present[0], 0, 2)
    y = merge_heads(attend(queries, keys, values, _biases(queries, keys, mask, penalty, is_causal, bias), scale))
    return [y, *present]


@contrib("MultiHeadAttention", "A cache of a fixed capacity is copied in each run.")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Size | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Sequence[Value]:
    given = [part for part in (query, key, value) if part]
    if given[-1].rank == 5:
        packed = given.pop()
        unpacked = [transpose(part, (0, 2, 1, 3)) for part in unstack(packed, 3, 3 - len(given))]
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
    present = [keys, values]
    if past_key and past_value and past_length is not None:
        starts, total = full(query.graph.sizes(past_length), queries.shape[:1]), past_length + keys.shape[2]
        present = [put_runs(past, starts, new, 2, wrap=False) for past, new in ((past_key, keys), (past_value, values))]
        keys, values = (_along_beams(slice_axis(cache, 2, 0, total), beams, past_length) for cache in present)
    elif past_key and past_value:
        present = keys, values = [concat([past_key, keys], 2), concat([past_value, values], 2)]
    biases = _biases(queries, keys, mask, mask_filter_value, unidirectional, attention_bias)
    logits = transformer.scores(queries, keys, biases, scale)
    # ONNX Runtime hides a later key behind the lowest float, where the logits here have an infinity.
    reported = ew.maximum(logits, float(np.finfo(np.float32).min))
    return merge_heads(matmul(softmax(logits, 3), values)), *present, reported


def _along_beams(cache: Value, beams: Value | None, past_length: Size) -> Value:
    """In a beam search, `beams[n, beam, position]` is the beam of search `n` whose cache holds that past entry."""
    if beams is None:
        return cache
    graph, (batch, heads, length, _), (_, width, capacity) = cache.graph, cache.shape, beams.shape
    own, at = positions(graph, batch, 0, 3), positions(graph, length, 2, 3)
    is_past = ew.less(at, graph.sizes(past_length))
    sources = slice_axis(reshape(ew.cast(beams, I64), (batch, 1, capacity)), 2, 0, length)
    require_valid(ew.where(is_past, sources, 0), width, "cache_indirection names a beam that does not exist")
    first = ew.multiply(ew.divide(own, graph.sizes(width)), graph.sizes(width))
    return pick(cache, [ew.where(is_past, ew.add(first, sources), own), positions(graph, heads, 1, 3), at])
