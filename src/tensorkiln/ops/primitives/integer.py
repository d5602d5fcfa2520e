"""Layers on bytes. Their sums are exact, so every target gives the same bits.

Activations are uint8. The weights are int8, four consecutive inputs to an int32, which is how the dot product
instructions take them; the last word is filled with zeros. The third operand is the sum of each output's weights.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tensorkiln.core.dtypes import I32, Array
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.ops.primitives.window import Conv, Windowed

__all__ = ["LARGEST_SMALL_PAIR", "IntegerConv", "IntegerLayer", "IntegerMatMul", "packed", "pair_sums"]

LARGEST_SMALL_PAIR = 128
"""Up to this sum, two weights times any two activations fit in 16 bits."""


def packed(integers: Array, bits: int) -> Array:
    """`[..., depth, outputs]` as int32 `[..., words, outputs]`, with the first of a word's integers lowest."""
    count = 32 // bits
    words = np.zeros((*integers.shape[:-2], -(-integers.shape[-2] // count), integers.shape[-1]), np.uint32)
    for number in range(count):
        rows = integers[..., number::count, :].astype(np.uint8) & (1 << bits) - 1
        words[..., : rows.shape[-2], :] |= rows.astype(np.uint32) << bits * number
    return words.view(np.int32)


def unpacked(words: Array, bits: int, depth: int) -> Array:
    """The inverse of `packed`, for signed integers."""
    shifts = np.arange(32 - bits, -1, -bits, dtype=np.int32)[:, None]
    parts = (words[..., None, :] << shifts) >> (32 - bits)
    return np.asarray(parts.reshape(*words.shape[:-2], -1, words.shape[-1])[..., :depth, :])


def pair_sums(weights: Array) -> Array:
    """Of `[..., depth, outputs]`: the magnitudes of the sums of each two that are multiplied side by side."""
    whole = weights.shape[-2] // 2 * 2
    return np.asarray(np.abs(weights[..., 0:whole:2, :] + weights[..., 1:whole:2, :]))


@dataclass(frozen=True)
class IntegerLayer(Op):
    """It is lowered with the target's own instructions, so it has no single algorithm."""

    has_small_pairs: bool = field(kw_only=True)
    """None of its `pair_sums` is over `LARGEST_SMALL_PAIR`."""


@dataclass(frozen=True)
class IntegerMatMul(IntegerLayer):
    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I32, (*operands[0].shape[:-1], operands[1].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, words, _ = operands
        return np.asarray((x.astype(np.float64) @ unpacked(words, 8, x.shape[-1])).astype(np.int64))


@dataclass(frozen=True)
class IntegerConv(IntegerLayer, Windowed):
    """The filters are laid out as those of `Conv`. The fourth operand is the scalar that the padding holds."""

    result_bits: int
    """No input gives a sum that needs more than these, with its sign."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I32, Conv(self.window).infer(*operands[:2]).shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, words, totals, fill = operands
        filters = unpacked(words, 8, x.shape[-1] // len(words))
        centered = Conv(self.window).evaluate(dimensions, x - fill.astype(np.float64), filters.astype(np.float64))
        return np.asarray(centered.astype(np.int64) + fill.astype(np.int64) * totals)
