"""The families that can compute an attention on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorkiln.core.dtypes import F16, F32, I16, U16
from tensorkiln.core.symbolic import Shape, Size, ceil_div, highest, index, product, typical
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, alias, compute, define
from tensorkiln.kernel.attention_stages import AttentionStages
from tensorkiln.kernel.block_scaling import UNIT, Blocks, rounded, rounded_shares, scaled
from tensorkiln.kernel.conversions import widen
from tensorkiln.kernel.expr import transform
from tensorkiln.kernel.instructions import DotProduct, dot_product_for, multiply_add_for, widened
from tensorkiln.ops.primitives.attention import Attention, RoundableAttention
from tensorkiln.ops.primitives.elementwise import read_broadcast
from tensorkiln.ops.primitives.matmul import product_shape
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.cpu.attention import BlockedAttention
from tensorkiln.schedules.cpu.chunked_attention import ChunkedAttention
from tensorkiln.schedules.cpu.microkernel import in_two_levels
from tensorkiln.schedules.cpu.scaled_attention import WINDOW_GRAIN, ScaledAttention
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.selection.operands import is_view

_MOST_VECTORS = 64
"""In a key whose products are unrolled."""


def attentions(target: Target, epilogue: Epilogue, op: Attention, *operands: Tensor) -> Iterator[KernelFamily[Any]]:
    if target.features & {"avx2", "neon"}:
        operands = (*map(_widened_by_instruction, operands[:3]), *operands[3:])
    heads = product_shape(operands[0].shape, operands[1].shape)[:-2]
    shared = {x: alias("mask", x) for x in operands[3:] if op.window.ends and _is_shared_matrix(x, heads)}
    operands = (*operands[:3], *(shared.get(x, x) for x in operands[3:]))
    stages: AttentionStages = op.stages(*operands)
    keys_are_view = None not in map(Access(stages.keys).stride, stages.keys.axes[-2:])
    masks = tuple(x for x in operands[3:] if x.is_constant and len(x.shape) > 1)
    common = (target, epilogue, keys_are_view, is_view(stages.values, contiguous=True), masks, tuple(shared.values()))
    chunked = _chunked(target, epilogue, op, stages, *operands)
    for_decoder = chunked if (op.window.ends or chunked.group > 1) and stages.scores.dtype == F32 else None
    blocked = BlockedAttention(*common, instruction=multiply_add_for(target), chunked=for_decoder, **vars(stages))
    yield from filter(None, (blocked, blocked.single(), for_decoder))
    if isinstance(op, RoundableAttention):
        products = _ScaledProducts(instruction := dot_product_for(target, I16), bool(op.window.ends))
        in_words: AttentionStages = op.stages(*operands, score=products.score, mix=products.mix)
        yield ScaledAttention(*common, instruction=instruction, in_float=blocked, **vars(in_words) | products.stages)


def _is_shared_matrix(mask: Tensor, heads: Shape) -> bool:
    """Whether it is in memory, with an element for each query and key that several heads read."""
    if mask.is_constant or len(mask.shape) < 2 or 1 in mask.shape[-2:]:
        return False
    return is_view(alias("mask", mask)) and typical(product(heads)) > 2 * typical(product(mask.shape[:-2]))


def _chunked(
    target: Target, epilogue: Epilogue, op: Attention, plain: AttentionStages, *operands: Tensor
) -> ChunkedAttention:
    lanes, depth, folds = target.lanes(F32), plain.queries.shape[-1], list[Stage]()

    def score(queries: Tensor, keys: Tensor) -> Stage:
        """Neighbouring lanes are added for many keys at once, where one key's would leave most of a vector unused."""
        *rows, count = product_shape(queries.shape, keys.shape)
        vector = index("vector", depth // lanes)

        def lane_sum(*i: Size) -> Reduction:
            term = vector * lanes + i[-1] % lanes
            key = read_broadcast(keys, (*i[:-2], term, i[-1] // lanes)[-len(keys.shape) :])
            return Reduction(Reducer.SUM, (vector,), read_broadcast(queries, (*i[:-1], term)) * key)

        sums = compute("lane_sums", (*rows, count * lanes), lane_sum)
        for _ in range(lanes.bit_length() - 1):
            folds.append(sums)
            sums = _pairs_added(sums)
        return sums

    is_short = isinstance(depth, int) and depth % lanes == 0 and 0 < depth <= _MOST_VECTORS * lanes
    has_several_keys = highest(plain.keys.shape[-1]) > 1
    runs_along_depth = Access(plain.keys).contiguous_axis() == len(plain.keys.axes) - 2
    stages = op.stages(*operands, score=score) if is_short and runs_along_depth and has_several_keys else plain
    return ChunkedAttention(target, epilogue, op.in_chunks, tuple(folds), **vars(stages))


def _pairs_added(x: Stage) -> Stage:
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return compute("folded", shape, lambda *i: x[*i[:-1], 2 * i[-1]] + x[*i[:-1], 2 * i[-1] + 1])


def _widened_by_instruction(x: Tensor) -> Tensor:
    """For a cache in float16. With integer operations, widening it would take longer than reading it."""
    if not isinstance(x, Stage):
        return x
    access = Access(x)
    faster = {widen(read): widened(read.bitcast(U16)) for read in access.reads if read.dtype == F16}
    return define(x.name, x.axes, transform(access.body, lambda node: faster.get(node, node))) if faster else x


class _ScaledProducts:
    def __init__(self, instruction: DotProduct, has_window: bool) -> None:
        self._instruction, self._has_window = instruction, has_window
        self.stages: dict[str, Any] = {}

    def score(self, queries: Tensor, keys: Tensor) -> Stage:
        """The vectors run along the queries, so those are the instruction's right operand."""
        blocks = Blocks.of(queries.shape[-1])
        right = self.stages["rounded_queries"] = rounded(queries, blocks, gain=UNIT**2)
        left = self.stages["rounded_keys"] = rounded(_transposed(keys), blocks)
        shape = product_shape(queries.shape, keys.shape)
        return in_two_levels(compute("product", shape, lambda *i: self._sum(left.words, i[-1], right.words, i[-2], i)))

    def mix(self, weights: Tensor, values: Tensor) -> Stage:
        keys = weights.shape[-1]
        blocks = Blocks(ceil_div(keys, WINDOW_GRAIN), WINDOW_GRAIN // 2) if self._has_window else Blocks.of(keys)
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
