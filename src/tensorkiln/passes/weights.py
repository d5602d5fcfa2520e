"""`weights="int8"` and `"int4"`: the large matrices of a float model, quantised with no calibration data."""

from __future__ import annotations

import numpy as np

from tensorkiln.core.dtypes import F32, Array
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Rule
from tensorkiln.ops.primitives.integer import packed
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.reindex import move_axis

_FEWEST_ELEMENTS = 1 << 14
_BLOCK = {4: 32, 8: 128}
"""With its float32 scale, a weight then takes 5 bits or 8.25."""
_FINE_BLOCK = 32
"""For `weights="int8"` under `precision="int8"`: smaller errors in the weights make up for those in the activations."""
_STRETCHES = (1.0, 0.95, 0.9, 1.05, 1.11)
"""The steps that are tried for a block of int4, over the one that just holds its largest weight."""
_COLUMNS_AT_ONCE = 128


def weight_rules(bits: int, has_byte_activations: bool) -> tuple[Rule, ...]:
    """An embedding table keeps 8 bits, as does a layer that shares it, since its errors reach every logit directly."""
    made: dict[Value, Value] = {}
    blocks = {8: _FINE_BLOCK} if has_byte_activations and bits == 8 else _BLOCK

    def quantized(matrix: Value, bits: int, transposed: bool = False) -> Value | None:
        data = matrix.data
        if data is None or matrix.dtype != F32 or data.ndim != 2 or data.size < _FEWEST_ELEMENTS:
            return None
        if not np.isfinite([data.min(), data.max()]).all():
            return None
        data = data.T if transposed else data
        if transposed or matrix not in made or not made[matrix].is_live:
            operands = map(matrix.graph.constant, quantize_blocks(data, bits, blocks[bits]))
            result = matrix.graph.add(Unpack(bits, len(data), blocks[bits]), *operands)
            if transposed:
                return result
            made[matrix] = result
        return made[matrix]

    def quantize_weights(value: Value) -> Value | None:
        graph = value.graph
        if isinstance(value.op, MatMul):
            x, matrix = value.operands
            is_table = any(isinstance(user.op, Gather) for user in matrix.users)
            return (weights := quantized(matrix, 8 if is_table else bits)) and graph.add(value.op, x, weights)
        if value.op == Gather(1):
            return (table := quantized(value.operands[0], 8)) and graph.add(value.op, table, value.operands[1])
        if value.op == Gather(0) and (table := quantized(value.operands[0], 8, transposed=True)):
            return move_axis(graph.add(Gather(1), table, value.operands[1]), 0, -1)
        return None

    return (quantize_weights,)


def quantize_blocks(matrix: Array, bits: int, block: int) -> tuple[Array, Array]:
    """The words and the scales. A scale's sign gives a block's largest weight the one extra negative level."""
    (depth, outputs), half = matrix.shape, 1 << bits - 1
    blocks = -(-depth // block)
    words = np.empty((-(-depth * bits // 32), outputs), np.int32)
    scales = np.empty((blocks, outputs), np.float32)
    for start in range(0, outputs, _COLUMNS_AT_ONCE):
        columns = np.s_[:, start : start + _COLUMNS_AT_ONCE]
        weights = np.pad(matrix[columns], ((0, blocks * block - depth), (0, 0))).reshape(blocks, block, -1)
        low, high = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
        tight = np.where(high > -low, high, low) / -half
        is_zero = np.abs(tight) < np.finfo(np.float32).tiny
        tight = np.where(is_zero, 1, tight)
        units = weights / tight
        levels, step = _fitted(units, half) if bits == 4 else (_levels(units, 1.0, half), 1)
        words[columns] = packed(levels.astype(np.int8).reshape(blocks * block, -1)[:depth], bits)
        scales[columns] = np.where(is_zero, 0, tight * step)[:, 0]
    return words, scales


def _fitted(units: Array, half: int) -> tuple[Array, Array]:
    """Of a few roundings of each block, the one with the least error once its step is fitted by least squares."""
    steps, explained = [], []
    for stretch in _STRETCHES:
        levels = _levels(units, stretch, half)
        along, length = (np.einsum("bkn,bkn->bn", levels, other)[:, None] for other in (units, levels))
        steps.append(along / np.maximum(length, 1))
        explained.append(steps[-1] * along)
    best = np.argmax(explained, 0)
    return _levels(units, np.array(_STRETCHES, np.float32)[best], half), np.choose(best, steps)


def _levels(units: Array, steps: Array | float, half: int) -> Array:
    levels = np.rint(units / steps)
    return np.asarray(levels.clip(-half, half - 1, out=levels))
