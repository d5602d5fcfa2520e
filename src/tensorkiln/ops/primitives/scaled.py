"""Layers on scaled blocks of int16, which is how a CPU does `precision="half"`. See kernel/block_scaling.py."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, I32, Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Shape, Size, index
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, compute
from tensorkiln.kernel.block_scaling import LARGEST, NORM, UNIT, Blocks, scaled
from tensorkiln.ops.primitives.window import Conv, Windowed

_SAFE_NORMS = 1e-25, 1e30
"""Of a block of weights. Within these, its scale and its sums are normal numbers."""


def rounded_weights(weights: Array) -> Array | None:
    """`[..., depth, outputs]` as int32 `[..., blocks, words + 1, outputs]`, unless they are too extreme for that."""
    blocks = Blocks.of(weights.shape[-2])
    words, steps = _rounded_blocks(weights, blocks)
    least, most = (norm / NORM for norm in _SAFE_NORMS)
    if not ((steps == 0) | ((least <= steps) & (steps <= most))).all():
        return None
    words[..., -1:, :] = (steps * UNIT).astype(np.float32).view(np.int32)
    return words


def _rounded_blocks(columns: Array, blocks: Blocks) -> tuple[Array, Array]:
    """The words, with room for the scales, and what a 1 stands for in each block."""
    *outer, depth, count = columns.shape
    parts, length = static_shape((blocks.count, blocks.terms))
    if spare := parts * length - depth:
        columns = np.pad(columns, [*[(0, 0)] * len(outer), (0, spare), (0, 0)])
    terms = columns.reshape(*outer, parts, length, count)
    with np.errstate(all="ignore"):
        peaks = np.maximum(terms.max(-2, keepdims=True), -terms.min(-2, keepdims=True))
        units = terms / np.where(peaks == 0, 1, peaks)
        norms = np.sqrt(np.einsum("...kn,...kn->...n", units, units))[..., None, :]
        factors = np.minimum(NORM / norms, LARGEST)
        integers = np.rint(np.multiply(units, factors, out=units), out=units).astype(np.int16)
        steps = peaks.astype(np.float64) / factors
    pairs = np.zeros((*outer, parts, length // 2 + 1, count, 2), "<i2")
    pairs[..., :-1, :, 0], pairs[..., :-1, :, 1] = np.split(integers, 2, -2)
    return pairs.view("<i4")[..., 0], steps


def _decoded(blocks: Array) -> Array:
    """The terms of `[..., blocks, words + 1, columns]` times their scales, as `[..., depth, columns]`."""
    words, scales = blocks[..., :-1, :], np.ascontiguousarray(blocks[..., -1:, :]).view(np.float32)
    terms = np.concatenate([words.astype(np.int16), words >> 16], -2) * scales.astype(np.float64)
    return np.asarray(terms.reshape(*terms.shape[:-3], terms.shape[-3] * terms.shape[-2], terms.shape[-1]))


@dataclass(frozen=True)
class RoundRows(Op):
    """Float32 rows as their blocks, one after the other."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        blocks = Blocks.of(*static_shape(x.shape[-1:]))
        return TensorType(I32, (*x.shape[:-1], blocks.count * (blocks.words + 1)))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,) = operands
        words, steps = _rounded_blocks(x[..., None], Blocks.of(x.shape[-1]))
        words[..., -1:, :] = (steps / UNIT).astype(np.float32).view(np.int32)
        return words.reshape(*x.shape[:-1], words.shape[-3] * words.shape[-2])


class ScaledLayer(Op):
    """Its operands are the result of `RoundRows`, and that of `rounded_weights`."""

    def _factors(self, *operands: Array) -> tuple[Array, Array]:
        x, weights = operands
        return _decoded(x.reshape(*x.shape[:-1], *weights.shape[-3:-1], 1))[..., 0], _decoded(weights)

    def _products(self, x: Tensor, row: Shape, weights: Tensor, tap: Shape, column: Size, times: Times) -> Reduction:
        *_, count, stride, _ = weights.shape
        block, word = index("block", count), index("word", stride - 1)
        left, left_scale = (x[*row, block * stride + place] for place in (word, stride - 1))
        right, right_scale = (weights[*tap, block, place, column] for place in (word, stride - 1))
        return Reduction(Reducer.SUM, (block, word), scaled(times(left, right), left_scale, right_scale))


@dataclass(frozen=True)
class ScaledMatMul(ScaledLayer):
    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*operands[0].shape[:-1], operands[1].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.asarray(np.matmul(*self._factors(*operands)), np.float32)

    def algorithm(self, *operands: Tensor, times: Times) -> Stage:
        x, weights = operands
        shape = (*x.shape[:-1], weights.shape[-1])
        return compute("product", shape, lambda *i: self._products(x, i[:-1], weights, (), i[-1], times))


@dataclass(frozen=True)
class ScaledConv(ScaledLayer, Windowed):
    """Each pixel is a row, and each tap of a filter a column, with scales of its own. It has one group."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, self.window.result_shape(operands[0].shape, operands[1].shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return Conv(self.window).evaluate(dimensions, *self._factors(*operands)).astype(np.float32)

    def algorithm(self, *operands: Tensor, times: Times) -> Stage:
        (x, filters), taps = operands, self.window.taps
        source = self.window.source(x, 0)

        def element(*i: Size) -> Reduction:
            blocks = self._products(source, self.window.under_taps(i), filters, (0, *taps), i[-1], times)
            return Reduction(Reducer.SUM, (*taps, *blocks.axes), blocks.term)

        return compute("sum", self.window.result_shape(x.shape, filters.shape[-1]), element)
