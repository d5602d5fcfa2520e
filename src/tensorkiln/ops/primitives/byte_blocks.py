"""Products of packed weights with activations in blocks of int8: `precision="int8"`. See kernel/byte_scaling.py."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, I32, Array
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.kernel.byte_scaling import LARGEST, LEAST_PEAK, SCALE, STRIDE, TERMS, WORDS
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.scaled import RoundRows

_NIBBLE_PLACES = (0, 2, 4, 6, 1, 3, 5, 7)
"""Of each of a word's terms. A mask then gives the first four in its bytes, and a shift and a mask the others."""


@dataclass(frozen=True)
class RoundableMatMul(MatMul):
    """The model allows its left operand to be rounded to int8, at any precision."""

    name = "matmul"


@dataclass(frozen=True)
class ByteRows(RoundRows):
    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(I32, (*x.shape[:-1], x.shape[-1] // TERMS * STRIDE))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,) = operands
        terms = x.reshape(*x.shape[:-1], x.shape[-1] // TERMS, TERMS)
        peaks = np.maximum(np.abs(terms).max(-1, keepdims=True), np.float32(LEAST_PEAK))
        with np.errstate(invalid="ignore"):
            levels = np.rint(terms * (LARGEST / peaks).astype(np.float64)).astype(np.int8)
            scales = peaks * np.float32(1 / LARGEST) + (peaks - peaks)
        parts = levels.view("<i4"), scales.view(np.int32), levels.sum(-1, np.int32, keepdims=True)
        return np.concatenate(parts, -1).reshape(*x.shape[:-1], terms.shape[-2] * STRIDE)


@dataclass(frozen=True)
class ByteMatMul(Op):
    """The operands are the result of `ByteRows` and those of `weights`, with words of 4 bits `interleaved`."""

    weights: Unpack

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*operands[0].shape[:-1], operands[1].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        rounded, words, *others = operands
        blocks = rounded.reshape(*rounded.shape[:-1], self.weights.depth // TERMS, STRIDE)
        levels, scales = blocks[..., :WORDS].astype("<i4").view(np.int8), blocks[..., SCALE, None].view(np.float32)
        x = (levels * scales.astype(np.float64)).reshape(*rounded.shape[:-1], self.weights.depth)
        plain = _moved_nibbles(words, _NIBBLE_PLACES, range(8)) if self.weights.bits == 4 else words
        return np.asarray(x @ self.weights.evaluate(dimensions, plain, *others), np.float32)


def interleaved(words: Array) -> Array:
    return _moved_nibbles(words, range(8), _NIBBLE_PLACES)


def _moved_nibbles(words: Array, sources: Iterable[int], destinations: Iterable[int]) -> Array:
    moved = np.zeros(words.shape, np.uint32)
    for source, destination in zip(sources, destinations, strict=True):
        moved |= (words.view(np.uint32) >> 4 * source & 15) << 4 * destination
    return moved.view(np.int32)
