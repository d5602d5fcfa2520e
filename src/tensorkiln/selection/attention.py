"""The families that can compute an attention on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorkiln.core.dtypes import I16
from tensorkiln.core.symbolic import Size, index
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, compute
from tensorkiln.kernel.attention_stages import AttentionStages
from tensorkiln.kernel.block_scaling import UNIT, Blocks, rounded, rounded_shares, scaled
from tensorkiln.kernel.instructions import DotProduct, dot_product_for, multiply_add_for
from tensorkiln.ops.primitives.attention import Attention, RoundableAttention
from tensorkiln.ops.primitives.elementwise import read_broadcast
from tensorkiln.ops.primitives.matmul import product_shape
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.cpu.attention import BlockedAttention
from tensorkiln.schedules.cpu.microkernel import in_two_levels
from tensorkiln.schedules.cpu.scaled_attention import ScaledAttention
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.selection.operands import is_view


def attentions(target: Target, epilogue: Epilogue, op: Attention, *operands: Tensor) -> Iterator[KernelFamily[Any]]:
    stages = op.stages(*operands)
    keys_are_view = None not in map(Access(stages.keys).stride, stages.keys.axes[-2:])
    masks = tuple(x for x in operands[3:] if x.is_constant and len(x.shape) > 1)
    common = (target, epilogue, keys_are_view, is_view(stages.values, contiguous=True), masks)
    yield (blocked := BlockedAttention(*common, instruction=multiply_add_for(target), **vars(stages)))
    yield blocked.single()
    if isinstance(op, RoundableAttention):
        products = _ScaledProducts(instruction := dot_product_for(target, I16))
        in_words: AttentionStages = op.stages(*operands, score=products.score, mix=products.mix)
        yield ScaledAttention(*common, instruction=instruction, in_float=blocked, **vars(in_words), **products.stages)


class _ScaledProducts:
    def __init__(self, instruction: DotProduct) -> None:
        self._instruction = instruction
        self.stages: dict[str, Any] = {}

    def score(self, queries: Tensor, keys: Tensor) -> Stage:
        """The vectors run along the queries, so those are the instruction's right operand."""
        blocks = Blocks.of(queries.shape[-1])
        right = self.stages["rounded_queries"] = rounded(queries, blocks, gain=UNIT**2)
        left = self.stages["rounded_keys"] = rounded(_transposed(keys), blocks)
        shape = product_shape(queries.shape, keys.shape)
        return in_two_levels(compute("product", shape, lambda *i: self._sum(left.words, i[-1], right.words, i[-2], i)))

    def mix(self, weights: Tensor, values: Tensor) -> Stage:
        blocks = Blocks.of(weights.shape[-1])
        *_, left = self.stages["rounded_weights"] = rounded_shares(weights, blocks)
        right = self.stages["rounded_values"] = rounded(_transposed(values), blocks, gain=UNIT**2)
        shape = product_shape(weights.shape, values.shape)
        return in_two_levels(compute("product", shape, lambda *i: self._sum(left, i[-2], right.words, i[-1], i)))

    def _sum(self, left: Stage, row: Size, right: Stage, column: Size, position: tuple[Size, ...]) -> Reduction:
        *_, count, stride = left.shape
        block, word = index("block", count), index("word", stride - 1)
        (a, a_scale), (b, b_scale) = (
            [
                read_broadcast(side, (*position[:-2], line, block, place)[-len(side.shape) :])
                for place in (word, stride - 1)
            ]
            for side, line in ((left, row), (right, column))
        )
        return Reduction(Reducer.SUM, (block, word), scaled(self._instruction(a, b), a_scale, b_scale))


def _transposed(x: Tensor) -> Stage:
    return compute(x.name, (*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda *i: x[*i[:-2], i[-1], i[-2]])
