"""`precision="half"` on a CPU: a layer multiplies scaled blocks of int16, where the cost model finds that faster."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensorkiln.core.dtypes import F32, I32
from tensorkiln.core.indexing import static_shape
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined, Rule
from tensorkiln.graph.types import Op, TensorType
from tensorkiln.kernel.block_scaling import Blocks
from tensorkiln.ops.primitives.attention import Attention, RoundableAttention
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledConv, ScaledMatMul, rounded_weights
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool

Estimate: TypeAlias = Callable[[Op, TensorType, TensorType | None], float]
"""The cycles of the best kernel for an operator, given the types of its input and of its weights."""

_FEWEST_TERMS = 16
"""Shorter sums gain nothing, and are often of positions, such as a rotary embedding's, that need all their digits."""
_WORTHWHILE = 0.9


def scaled_rules(estimate: Estimate) -> tuple[Rule, ...]:
    def multiply_in_half(value: Value) -> Value | Declined | None:
        if value.dtype != F32 or not isinstance(value.op, MatMul | Conv) or value.operands[1].data is None:
            return None
        x, weights = value.operands
        if weights.shape[0] != 1 if isinstance(value.op, Conv) else weights.rank != 2:
            return Declined("it has several matrices of weights, so it stays in float32")
        *taps, depth, outputs = static_shape(weights.shape)
        if depth < _FEWEST_TERMS:
            return Declined(f"its rows have under {_FEWEST_TERMS} elements, so it stays in float32")
        op, blocks = ScaledConv(value.op.window) if isinstance(value.op, Conv) else ScaledMatMul(), Blocks.of(depth)
        layer = estimate(
            op, RoundRows().infer(x.type), TensorType(I32, (*taps, blocks.count, blocks.words + 1, outputs))
        )
        readers = [user for user in x.users if isinstance(user.op, MatMul | Conv)]
        is_rounded = any(isinstance(user.op, RoundRows) for user in x.users)
        rounding = 0 if is_rounded else estimate(RoundRows(), x.type, None) / len(readers)
        if _feeds_only_a_window(value) or layer + rounding > _WORTHWHILE * estimate(value.op, x.type, weights.type):
            return Declined("it is estimated to be as fast in float32")
        assert weights.data is not None
        if (words := rounded_weights(weights.data)) is None:
            return Declined("its weights are too large, too small or not finite, so it stays in float32")
        return value.graph.add(op, value.graph.add(RoundRows(), x), value.graph.weights(words))

    return multiply_in_half, attend_in_half


def attend_in_half(value: Value) -> Value | None:
    """It has no weights whose form would have to be settled now, so its kernel's candidates decide."""
    op = value.op
    if type(op) is not Attention or value.dtype != F32:
        return None
    depth = value.operands[0].shape[-1]
    if not isinstance(depth, int) or depth < _FEWEST_TERMS or 0 in value.operands[1].shape:
        return None
    return value.graph.add(RoundableAttention(op.adjustments, op.zeroes_nan), *value.operands)


def _feeds_only_a_window(value: Value) -> bool:
    """In float32 such a layer is computed band by band, and its result never leaves the cache."""
    layer = value
    while len(value.users) == 1 and isinstance((user := next(iter(value.users))).op, Elementwise):
        value = user
    return isinstance(layer.op, MatMul) and all(isinstance(user.op, Depthwise | Pool) for user in value.users)
