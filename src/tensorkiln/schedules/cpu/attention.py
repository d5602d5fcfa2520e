"""Attention, a block of queries at a time, with the vectors running along the queries.

So the keys are read in place, the softmax needs no work across lanes, and the block's scores,
`keys * 64` bytes or so, stay in the nearest caches. A decoder has one query for each token, which would leave all but
one lane empty, so there the vectors run along the features and the keys.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from tensorkiln.core.symbolic import Size, at_most
from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.attention_stages import AttentionStages
from tensorkiln.kernel.instructions import Instruction
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import as_tasks, blocks, sized
from tensorkiln.schedules.cpu.chunked_attention import ChunkedAttention
from tensorkiln.schedules.cpu.contraction import pack_panels, prefetch_next_panel
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate, split_columns, split_rows, tiles
from tensorkiln.schedules.cpu.moves import stage_copy
from tensorkiln.schedules.family import Config, KernelFamily, Specialization
from tensorkiln.schedules.vectors import unrolled_vectors, vector_total

_ACROSS_LANES_CYCLES = 10
"""For a key: adding up the lanes of its score, and its share of the softmax."""


@dataclass(frozen=True)
class AttentionTiles:
    scores: Tile
    """Keys by queries. Its width is the block of queries."""
    mixed: Tile
    """Queries by features."""
    packs_values: bool
    """A step before lays the values out in panels. It pays when they are too many to stay in L2."""


@dataclass(frozen=True)
class _Attending(KernelFamily[Config], AttentionStages):
    name = "attention"
    keys_are_view: bool
    values_are_view: bool
    constant_masks: tuple[Tensor, ...]
    shared_masks: tuple[Stage, ...]
    """Views of masks that are computed at run time. Blocks of queries read a transposed copy."""

    @property
    def _softmax(self) -> list[Stage]:
        before = set(tensors_behind(self.logits))
        return [stage for stage in tensors_behind(self.scale) if isinstance(stage, Stage) and stage not in before]

    def _skip_hidden_keys(self, s: Schedule) -> None:
        if self.window.ends:
            query = self.scores.axes[-2]
            for stage in (*self._softmax, self.mixed):
                if stage.reducer:
                    s.bound(stage, *self._key_bounds(stage, *self.window.bounds(query, self.scores.shape[-1])))

    def _key_bounds(self, stage: Stage, start: Size, stop: Size) -> tuple[Size, Size]:
        """Those of a reduction that has to cover these keys."""
        return start, stop

    def _lay_out_masks(self, s: Schedule) -> None:
        for mask in self.constant_masks:
            s.store_as(mask, _axis_last(len(mask.shape), len(self.scores.shape) - 2))


@dataclass(frozen=True)
class QueryByQuery:
    mixed: Tile


@dataclass(frozen=True)
class SingleAttention(_Attending[QueryByQuery]):
    """A task for each query. It reads each key and each value once, so it copies neither."""

    def configs(self) -> Iterator[QueryByQuery]:
        lanes = self.lanes(self.scores.dtype)
        yield QueryByQuery(Tile(1, min(blocks(sized(self.mixed.shape[-1]), lanes), 8), lanes))

    def cycles(self, config: QueryByQuery) -> float:
        *rows, _ = map(sized, self.scores.shape)
        keys = self.window.typical_keys(self.scores.shape[-2], self.scores.shape[-1])
        vectors = sum(blocks(sized(stage.shape[-1]), config.mixed.lanes) for stage in (self.queries, self.mixed))
        loading = vectors * self.target.vector_bytes / costs.L2_BYTES_PER_CYCLE
        is_contiguous = all(Access(stage).viewed for stage in (self.keys, self.values)) and self.values_are_view
        each_key = loading * (1 if is_contiguous else config.mixed.lanes) + _ACROSS_LANES_CYCLES
        return as_tasks(math.prod(rows) * (keys * each_key + 200), math.prod(rows))

    def schedule(self, config: QueryByQuery) -> Schedule:
        out, lanes = self.epilogue.after(self.result), config.mixed.lanes
        s = Schedule(out)
        *rows, features = s.loops(out)
        panels, *_ = split_columns(s, features, config.mixed)
        s.parallel(*rows)
        accumulate(s, self.mixed, panels, config.mixed)
        if Access(self.keys).contiguous_axis() == len(self.keys.axes) - 1:
            wide = Tile(1, 4, lanes)
            accumulate(s, self.scores, split_columns(s, s.loops(self.logits)[-1], wide)[0], wide)
        else:
            s.vectorize(s.loops(self.logits)[-1], lanes)
            s.compute_at(self.scores, rows[-1])
            s.vectorize(s.loops(self.scores)[-1], lanes)
        for stage in (self.queries, self.logits, *self._softmax):
            s.compute_at(stage, rows[-1])
            if stage.reducer:
                vector_total(s, stage, lanes)
            elif len(stage.axes) == len(out.axes) and stage is not self.logits:
                s.vectorize(s.loops(stage)[-1], lanes)
        self._skip_hidden_keys(s)
        self._lay_out_masks(s)
        return s


@dataclass(frozen=True)
class BlockedAttention(_Attending[AttentionTiles]):
    instruction: Instruction = field(kw_only=True)
    chunked: ChunkedAttention | None = field(default=None, kw_only=True)
    """For a single query, if there is a window or heads share their keys."""

    def arithmetic_share(self, config: AttentionTiles) -> float:
        return self.instruction.slots_per_product

    def staged_bytes(self, config: AttentionTiles) -> int:
        values = math.prod(map(sized, self.values.shape)) * config.packs_values
        return (config.scores.columns * sized(self.scores.shape[-1]) + values) * self.scores.dtype.bytes

    def configs(self) -> Iterator[AttentionTiles]:
        *_, queries, keys = self.scores.shape
        lanes = self.lanes(self.scores.dtype)
        for scores in tiles(self.target, lanes, keys, queries, self.instruction):
            mixed = tiles(self.target, lanes, scores.columns, self.mixed.shape[-1], self.instruction)
            yield from itertools.starmap(
                AttentionTiles, itertools.product([scores], mixed, {True, not self.values_are_view})
            )

    def cycles(self, config: AttentionTiles) -> float:
        (*batch, queries, _), keys = self.scores.shape, self._visited_keys(config)
        block, features = min(config.scores.columns, sized(queries)), self.mixed.shape[-1]
        scores = config.scores.cycles(self.target, keys, queries, sized(self.queries.shape[-1]), 2)
        whole, rest = divmod(sized(queries), block)
        mixed = [config.mixed.cycles(self.target, rows, features, sized(keys), 2) for rows in (block, max(rest, 1))]
        cycles, count = scores + whole * mixed[0] + (rest > 0) * mixed[1], blocks(sized(queries), block)
        values = sized(keys) * sized(features) * self.mixed.dtype.bytes
        held = 2 * values + 2 * sized(keys) * block * self.scores.dtype.bytes
        misses = count * values * (held > self.target.l2_bytes * 0.7) / costs.SHARED_BYTES_PER_CYCLE
        cycles += 0.3 * misses + 2 * values / costs.SHARED_BYTES_PER_CYCLE if config.packs_values else misses
        heads = math.prod(map(sized, batch))
        return as_tasks(heads * cycles, heads * count) + config.packs_values * costs.STEP_CYCLES

    def _visited_keys(self, config: AttentionTiles) -> Size:
        *_, queries, keys = self.scores.shape
        return self.window.typical_keys(queries, keys, config.scores.columns) if self.window.ends else keys

    def schedule(self, config: AttentionTiles) -> Schedule:
        out, lanes = self.epilogue.after(self.result), config.scores.lanes
        s = Schedule(out)
        *batch, queries, features = s.loops(out)
        block, in_block = s.split(queries, config.scores.columns, Tail.PEEL)
        row_tiles, row = split_rows(s, in_block, config.scores.columns, config.mixed)
        panels, vector, lane = split_columns(s, features, config.mixed)
        s.reorder(panels, row_tiles, row, vector, lane)
        s.parallel(*batch, block)
        passes, terms = accumulate(s, self.mixed, row_tiles, config.mixed)
        values = self._prepare_operands(s, block, config)
        if config.packs_values:
            count = blocks(config.scores.columns, config.mixed.rows)
            prefetch_next_panel(s, values, panels, passes, terms * config.mixed.columns, count)

        key_tiles, key = s.split(s.loops(self.logits)[-1], config.scores.rows)
        s.unroll(key)
        accumulate(s, self.scores, key_tiles, config.scores, row_axis=-1, column_axis=-2)
        for stage in (self.logits, *self._softmax):
            along_axis(s, stage, len(batch), block, lanes)
        for mask in self.shared_masks:
            _transpose_in_panels(s, mask, config.scores)
        self._skip_hidden_keys(s)
        self._lay_out_masks(s)
        return s

    def _prepare_operands(self, s: Schedule, block: Loop, config: AttentionTiles) -> Stage:
        """Store those that the products cannot read where they are. Returns the values as the second one reads them."""
        along_axis(s, self.queries, len(self.scores.axes) - 2, block, config.scores.lanes)
        if not self.keys_are_view:
            stage_copy(s, self.keys, None, config.scores.lanes, any_order=True)
        if config.packs_values:
            pack_panels(s, self.values, 1, config.mixed)
        return self.values

    def single(self) -> SingleAttention:
        return SingleAttention(**{each.name: getattr(self, each.name) for each in fields(SingleAttention)})

    def specialization(self, config: AttentionTiles) -> Specialization | None:
        """For a decoder, which is known by having more keys than queries."""
        *_, queries, keys = self.scores.shape
        if isinstance(queries, int) or keys == queries or at_most(2, queries):
            return None
        if not (self.chunked or self.values_are_view):
            return None
        single: KernelFamily[Any] = self.chunked or self.single()
        return Specialization(1 - queries, single.schedule(next(iter(single.configs()))))


def _transpose_in_panels(s: Schedule, mask: Stage, tile: Tile) -> None:
    """In a step before, so that it is gathered once and not for each head."""
    *batch, queries, keys = s.loops(mask)
    panels, within = s.split(queries, tile.columns, Tail.PEEL)
    s.reorder(keys, *unrolled_vectors(s, within, tile.lanes))
    s.parallel(*batch, panels)
    s.store_as(mask, Layout(tuple(range(len(mask.shape))), len(batch), tile.columns))
    s.compute_root(mask)


def _axis_last(rank: int, axis: int) -> Layout:
    return Layout((*range(axis), *range(axis + 1, rank), axis))


def along_axis(s: Schedule, stage: Stage, axis: int, at: Loop, lanes: int) -> None:
    """Compute a few vectors' worth of one axis, such as a block of queries, with that innermost in loops and memory."""
    vectors, lane = unrolled_vectors(s, s.axis_loops(stage)[axis], lanes)
    s.reorder(*(loop for loop in s.loops(stage) if loop not in (vectors, lane)), vectors, lane)
    s.store_as(stage, _axis_last(len(stage.axes), axis))
    s.compute_at(stage, at)
