"""ONNX Runtime's mixtures of experts, with float weights or with integers of a few bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorkiln.core.dtypes import F32, U8, Array
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, product
from tensorkiln.frontend.inputs import not_known
from tensorkiln.frontend.onnx.contrib.block_quantized import unpacked_bits, unpacked_rows
from tensorkiln.frontend.onnx.registry import contrib, with_attributes_of
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import activations
from tensorkiln.ops.composites.experts import expert_layer, mix_experts
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.shaping import split
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.integer import packed
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.reduce import reduce, softmax
from tensorkiln.ops.primitives.reindex import reshape, slice_axis, transpose, with_shape
from tensorkiln.ops.primitives.sort import sort_order

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": activations.relu,
    "relu2": lambda x: ew.multiply(activations.relu(x), activations.relu(x)),
    "gelu": ew.gelu_tanh,
    "silu": lambda x: activations.swish(x, 1),
    "identity": lambda x: x,
}


class _Layer(NamedTuple):
    weights: Value
    """`[experts, inputs, outputs]`."""
    bias: Value | None


@dataclass(frozen=True, kw_only=True)
class _Mixture:
    """The attributes that the two operators share."""

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"] = "relu"
    k: int = 1
    normalize_routing_weights: bool = False
    swiglu_fusion: Literal[0, 1, 2] = 0
    swiglu_limit: float | None = None
    swiglu_limit_after_activation: bool = False
    use_sparse_mixer: Literal[0] = 0

    def choose(self, logits: Value) -> Value:
        """Each token's experts. Of equal ones, ONNX Runtime takes the last."""
        if self.k < 1:
            raise ModelError(f"k must be positive, not {self.k}")
        last = logits.shape[1] - 1
        order = sort_order(slice_axis(logits, 1, last, last + 1, -1), 1, self.k, descending=True)
        return ew.subtract(logits.graph.sizes(last), order)

    def apply(self, x: Value, chosen: Value, shares: Value, first: _Layer, last: _Layer, third: _Layer | None) -> Value:
        experts = first.weights.shape[0]
        for weights, bias in filter(None, (first, last, third)):
            x.graph.require_equal(weights.shape[0], experts, f"each layer must have {experts} experts")
            if bias:
                shape = (experts, weights.shape[2])
                x.graph.require_shape(bias.shape, shape, f"a bias of {bias.type} must have the shape {list(shape)}")

        def network(blocks: Value, expert_of_block: Value) -> Value:
            linear = expert_layer(blocks, expert_of_block, *third) if third else None
            hidden = self._activated(expert_layer(blocks, expert_of_block, *first), linear)
            return expert_layer(hidden, expert_of_block, *last)

        tokens = reshape(x, (chosen.shape[0], x.shape[-1]))
        return reshape(mix_experts(tokens, chosen, shares, experts, network), x.shape)

    def _activated(self, gate: Value, linear: Value | None) -> Value:
        if self.activation_type in _ACTIVATIONS:
            y = _ACTIVATIONS[self.activation_type](gate)
            return ew.multiply(y, linear) if linear else y
        if (linear is None) == (self.swiglu_fusion == 0):
            raise ModelError(f"{self.activation_type} needs either swiglu_fusion or a third layer")
        if linear is None:
            half = gate.shape[2] // 2
            interleaved = [slice_axis(gate, 2, start, half, 2) for start in (0, 1)]
            gate, linear = interleaved if self.swiglu_fusion == 1 else split(gate, 2, (half, half))
        if self.activation_type == "geglu":
            return ew.multiply(ew.gelu_tanh(gate), linear)
        limit, alpha = self.swiglu_limit, self.activation_alpha
        if self.swiglu_limit_after_activation:
            opened = activations.clip(activations.swish(gate, alpha), None, limit)
        else:
            opened = activations.swish(activations.clip(gate, None, limit), alpha)
        bounded = linear if limit is None else activations.clip(linear, -limit, limit)
        return ew.multiply(opened, ew.add(bounded, self.activation_beta))


def _by_token(x: Value, scores: Value, experts: Size) -> Value:
    shape = (product(x.shape[:-1]), experts)
    return with_shape(scores, shape, f"the router must give {list(shape)} scores, one for each token and expert")


@contrib("MoE", "Only the chosen experts are computed. No sparse mixer. On a GPU, only for a single token.")
@with_attributes_of(_Mixture)
def mixture(
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    last: Value,
    last_bias: Value | None = None,
    third: Value | None = None,
    third_bias: Value | None = None,
    **attributes: Any,
) -> Value:
    settings, experts, width = _Mixture(**attributes), first.shape[0], x.shape[-1]
    logits = _by_token(x, logits, experts)
    chosen = settings.choose(logits)
    if settings.normalize_routing_weights:
        shares = softmax(pick_along_axis(logits, chosen, 1), 1)
    else:
        shares = pick_along_axis(softmax(logits, 1), chosen, 1)

    def layer(weights: Value, bias: Value | None, inputs: Size) -> _Layer:
        """Older files declare the two last axes the other way round, with the elements in the same order."""
        rows = reshape(weights, (experts, product(weights.shape[1:]) // inputs, inputs))
        return _Layer(transpose(rows, (0, 2, 1)), bias)

    layers = layer(first, first_bias, width), layer(last, last_bias, product(last.shape[1:]) // width)
    return settings.apply(x, chosen, shares, *layers, layer(third, third_bias, width) if third else None)


@contrib(
    "QMoE",
    "As MoE, with constant integer weights of 2, 4 or 8 bits, not prepacked. As on ONNX Runtime's CPU, the "
    "shares of a token's experts add up to 1 unless router_weights gives them. The products are in float32.",
)
@with_attributes_of(_Mixture)
def quantized_mixture(
    x: Value,
    logits: Value,
    first: Value,
    first_scales: Value | None,
    first_bias: Value | None,
    last: Value,
    last_scales: Value | None = None,
    last_bias: Value | None = None,
    third: Value | None = None,
    third_scales: Value | None = None,
    third_bias: Value | None = None,
    first_zeros: Value | None = None,
    last_zeros: Value | None = None,
    third_zeros: Value | None = None,
    router_weights: Value | None = None,
    first_global_scale: Value | None = None,
    last_global_scale: Value | None = None,
    first_input_scale: Value | None = None,
    last_input_scale: Value | None = None,
    first_input_block_scales: Value | None = None,
    last_input_block_scales: Value | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc2_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc3_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    **attributes: Any,
) -> Value:
    """The inputs after `router_weights` count only for weights that are small floats."""
    settings, experts = _Mixture(**attributes), first.shape[0]
    logits = _by_token(x, logits, experts)
    chosen = settings.choose(logits)
    if router_weights:
        shares = pick_along_axis(_by_token(x, router_weights, experts), chosen, 1)
        if settings.normalize_routing_weights:
            total = reduce(Reducer.SUM, shares, [1])
            shares = ew.where(ew.equal(total, 0), 0, ew.divide(shares, total))
        shares = activations.relu(shares)  # ONNX Runtime skips an expert whose share is not positive.
    else:
        shares = softmax(pick_along_axis(logits, chosen, 1), 1)

    def layer(weights: Value, scales: Value | None, zeros: Value | None, bias: Value | None, bits: int) -> _Layer:
        if not scales:
            raise ModelError("integer weights need scales")
        return _Layer(_packed_weights(weights, scales, zeros, bits or expert_weight_bits, block_size), bias)

    return settings.apply(
        x,
        chosen,
        shares,
        layer(first, first_scales, first_zeros, first_bias, fc1_expert_weight_bits),
        layer(last, last_scales, last_zeros, last_bias, fc2_expert_weight_bits),
        layer(third, third_scales, third_zeros, third_bias, fc3_expert_weight_bits) if third else None,
    )


def _packed_weights(weights: Value, scales: Value, zeros: Value | None, bits: int, block_size: int) -> Value:
    """From bytes `[experts, outputs, inputs * bits / 8]`, with a scale for each output or for each block of its row."""
    for name, value in (("weights", weights), ("scales", scales), ("zero points", zeros)):
        if value and value.data is None:
            raise not_known(name, value)
    assert weights.data is not None and scales.data is not None
    if weights.dtype != U8 or weights.rank != 3 or scales.dtype != F32:
        raise ModelError(f"{weights.type} and {scales.type} are not the integers and the scales of some experts")
    experts, outputs, row_bytes = weights.data.shape
    inputs, middle, stored_bits = row_bytes * 8 // bits, 1 << bits - 1, max(bits, 4)
    block = block_size if block_size > 0 and scales.rank == 3 else inputs
    blocks = -(-inputs // block)
    if scales.shape[:2] != (experts, outputs) or scales.data.size != experts * outputs * blocks:
        raise ModelError(f"{scales.type} is not a scale for each block of {block} in the rows of {weights.type}")

    def by_input(array: Array) -> Array:
        return array.reshape(experts, outputs, blocks).transpose(0, 2, 1)

    # An expert at a time, since all of them unpacked might not fit in memory.
    words = [packed(unpacked_bits(matrix, bits).T.astype(np.int16) - middle, stored_bits) for matrix in weights.data]
    arrays = [np.stack(words), by_input(scales.data)]
    if zeros:
        rows, columns = (experts * outputs, blocks) if zeros.rank == 3 else (experts, outputs * blocks)
        arrays.append(by_input(unpacked_rows("zero points", zeros, bits, rows, columns).astype(np.float32) - middle))
    return weights.graph.add(Unpack(stored_bits, inputs, block), *map(weights.graph.constant, arrays))


@contrib("GatedAdd", "No gate_weight.")
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    """It adds the expert that all tokens share to the mixture of the others."""
    if gate_weight:
        raise UnsupportedError("gate_weight is not implemented")
    return ew.add(x, ew.multiply(y, gate))
