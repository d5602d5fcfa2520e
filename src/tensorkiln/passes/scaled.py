"""`precision="half"` on a CPU: a layer multiplies scaled int16 or float16, where the cost model finds that faster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.core.dtypes import F32, I32, U16, Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined, Rule
from tensorkiln.graph.types import Op, TensorType
from tensorkiln.kernel.block_scaling import UNIT, Blocks
from tensorkiln.kernel.float16_scaling import LANES, Runs
from tensorkiln.ops.composites.arithmetic import shift_left, shift_right
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Attention, RoundableAttention
from tensorkiln.ops.primitives.float16 import Float16Conv, Float16MatMul, Float16Rows, float16_weights
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.reindex import reshape, slice_axis
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledConv, ScaledMatMul, rounded_weights
from tensorkiln.ops.primitives.window import Conv

_FEWEST_TERMS = 16
"""Shorter sums gain nothing, and are often of positions, such as a rotary embedding's, that need all their digits."""
_WORTHWHILE = 0.9


class Estimate(Protocol):
    def __call__(self, op: Op, x: TensorType, /, *weights: TensorType) -> float:
        """The cycles of the best kernel for an operator, given the types of its input and of its weights."""


@dataclass(frozen=True)
class HalfFormat:
    rounding: RoundRows
    matmul: ScaledMatMul
    conv: type[ScaledConv]
    weight_types: Callable[[Sequence[int], int, int], tuple[TensorType, ...]]
    """From the taps, the depth and the outputs."""
    round_weights: Callable[[Array], tuple[Array, ...] | None]


def _int16_types(taps: Sequence[int], depth: int, outputs: int) -> tuple[TensorType, ...]:
    blocks = Blocks.of(depth)
    return (TensorType(I32, (*taps, blocks.count, blocks.words + 1, outputs)),)


def _int16_weights(weights: Array) -> tuple[Array, ...] | None:
    return None if (words := rounded_weights(weights)) is None else (words,)


def _float16_types(taps: Sequence[int], depth: int, outputs: int) -> tuple[TensorType, ...]:
    return TensorType(U16, (*taps, *Runs.of(depth), LANES, outputs)), TensorType(I32, (outputs,))


INT16 = HalfFormat(RoundRows(), ScaledMatMul(), ScaledConv, _int16_types, _int16_weights)
FLOAT16 = HalfFormat(Float16Rows(), Float16MatMul(), Float16Conv, _float16_types, float16_weights)


def scaled_rules(estimate: Estimate, half: HalfFormat) -> tuple[Rule, ...]:
    def multiply_in_half(value: Value) -> Value | Declined | None:
        if value.dtype != F32 or not isinstance(value.op, MatMul | Conv) or value.operands[1].data is None:
            return None
        x, weights = value.operands
        if weights.shape[0] != 1 if isinstance(value.op, Conv) else weights.rank != 2:
            return Declined("it has several matrices of weights, so it stays in float32")
        *taps, depth, outputs = static_shape(weights.shape)
        if depth < _FEWEST_TERMS:
            return Declined(f"its rows have under {_FEWEST_TERMS} elements, so it stays in float32")
        op = half.conv(value.op.window) if isinstance(value.op, Conv) else half.matmul
        layer = estimate(op, half.rounding.infer(x.type), *half.weight_types(taps, depth, outputs))
        readers = [user for user in x.users if isinstance(user.op, MatMul | Conv)]
        is_rounded = any(isinstance(user.op, RoundRows) for user in x.users)
        rounding = 0 if is_rounded else estimate(half.rounding, x.type) / len(readers)
        if layer + rounding > _WORTHWHILE * estimate(value.op, x.type, weights.type):
            return Declined("it is estimated to be as fast in float32")
        assert weights.data is not None
        if (arrays := half.round_weights(weights.data)) is None:
            return Declined("its weights are too large, too small or not finite, so it stays in float32")
        graph, stored = value.graph, [*map(value.graph.weights, arrays)]
        for lookup in [user for user in weights.users if user.op == Gather(1) and half is INT16]:
            graph.replace(lookup, _columns_of(stored[0], lookup.operands[1], depth))
        return graph.add(op, graph.add(half.rounding, x), *stored)

    return multiply_in_half, attend_in_half


def _columns_of(blocks: Value, positions: Value, depth: int) -> Value:
    """An embedding table that is tied to a layer is read from that layer's words, so that it is stored once."""
    picked, count = blocks.graph.add(Gather(2), blocks, positions), blocks.shape[1] - 1
    words, scales = slice_axis(picked, 1, 0, count), ew.bitcast(slice_axis(picked, 1, count, 1), F32)
    sixteen = blocks.graph.constant(16, I32)
    halves = [shift_right(half, sixteen) for half in (shift_left(words, sixteen), words)]
    terms = ew.multiply(ew.cast(concat(halves, 1), F32), ew.multiply(scales, 1 / UNIT))
    return slice_axis(reshape(terms, (product(terms.shape[:2]), *positions.shape)), 0, 0, depth)


def attend_in_half(value: Value) -> Value | None:
    """It has no weights whose form would have to be settled now, so its kernel's candidates decide."""
    op = value.op
    if type(op) is not Attention or value.dtype != F32:
        return None
    depth = value.operands[0].shape[-1]
    if not isinstance(depth, int) or depth < _FEWEST_TERMS or 0 in value.operands[1].shape:
        return None
    return value.graph.add(RoundableAttention(op.adjustments, op.zeroes_nan, op.window), *value.operands)
