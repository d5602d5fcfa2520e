"""The layers of hybrid decoders that carry a state of a fixed size, in place of a cache that grows."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Size, product
from tensorkiln.frontend.onnx.operators.layers import conv
from tensorkiln.frontend.onnx.registry import contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import activations, norms
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.linear_attention import linear_attention
from tensorkiln.ops.composites.transformer import default_scale, merge_heads, repeat_heads, split_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import move_axis, reshape, slice_axis, with_shape


@contrib("LinearAttention", "A token at a time. No state_window.")
def packed_linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> Sequence[Value]:
    """There is a state for each head of values. Those may share heads of keys, and share or be shared by queries."""
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    if (is_gated and not decay) or (is_delta and not beta):
        raise ModelError(f"the rule {update_rule!r} needs the input {'decay' if is_gated and not decay else 'beta'!r}")
    queries, values = split_heads(query, q_num_heads), split_heads(value, kv_num_heads)
    batch, _, _, size = queries.shape
    factor = scale or default_scale(queries)
    y, state = linear_attention(
        _spread(queries, max(q_num_heads, kv_num_heads)),
        _spread(split_heads(key, key.shape[2] // size), kv_num_heads),
        values,
        _state(past, (batch, kv_num_heads, size, values.shape[3]), query),
        split_heads(decay, kv_num_heads) if decay and is_gated else None,
        _spread(split_heads(beta, beta.shape[2]), kv_num_heads) if beta and is_delta else None,
    )
    return merge_heads(ew.multiply(y, factor)), state


def _spread(x: Value, heads: int) -> Value:
    x.graph.require_equal(heads % x.shape[1], 0, f"{heads} heads cannot share {x.shape[1]}")
    return repeat_heads(x, heads, heads // x.shape[1])


def _state(past: Value | None, shape: tuple[Size, ...], like: Value) -> Value:
    if past is None:
        return full(like.graph.constant(0, like.dtype), shape)
    return with_shape(past, shape, f"the past state must have the shape {list(shape)}")


@contrib("CausalConvWithState", "One spatial axis. No state_window, and none of the attributes for CUDA alone.")
def causal_conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: bool = False,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> Sequence[Value]:
    """The state is the end of the input so far, as much of it as the next position reads."""
    if dilation < 1 or filters.rank != 3 or x.rank < 3:
        raise ModelError(f"cannot convolve {x.type} with {filters.type} at a dilation of {dilation}")
    time, reach = 1 if channels_last else 2, (filters.shape[2] - 1) * dilation
    whole = concat([_state(past, (*x.shape[:time], reach, *x.shape[time + 1 :]), x), x], time)
    signal = move_axis(reshape(whole, (*whole.shape[:2], product(x.shape[2:]))), 2, 1) if channels_last else whole
    channels = static_shape(filters.shape)[0]
    y = conv(signal, filters, bias, dilations=(dilation,), group=channels)
    y = y if activation == "none" else activations.swish(y, 1)
    return reshape(move_axis(y, 1, 2), x.shape) if channels_last else y, slice_axis(whole, time, x.shape[time], reach)


@contrib("LinearAttentionGate")
def gates(decay: Value, decay_bias: Value, decay_scale: Value, rate: Value | None = None) -> Sequence[Value]:
    log_decay = ew.multiply(activations.softplus(ew.add(decay, decay_bias)), decay_scale)
    return [log_decay, ew.sigmoid(rate)] if rate else [log_decay]


@contrib("GatedRMSNorm")
def gated_rms_norm(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of as many elements as the scale has is normalised on its own."""
    (size,) = scale.shape
    heads = reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))
    normal = ew.multiply(ew.divide(heads, norms.root_mean_square(heads, [x.rank], epsilon)), scale)
    opened = ew.sigmoid(gate) if activation == "sigmoid" else activations.swish(gate, 1)
    return ew.multiply(reshape(normal, x.shape), opened)
