"""Attention, a block of queries at a time, with the vectors running along the queries.

So the keys are read in place, the softmax needs no work across lanes, and the block's scores,
`keys * 64` bytes or so, stay in the nearest caches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.contraction import pack_panels, prefetch_next_panel
from tensorkiln.schedules.costs import as_tasks, blocks, sized
from tensorkiln.schedules.moves import stage_copy, unrolled_vectors
from tensorkiln.schedules.problem import Problem
from tensorkiln.schedules.tile import Tile, accumulate, split_columns, split_rows, tiles


@dataclass(frozen=True)
class AttentionTiles:
    scores: Tile
    """Keys by queries. Its width is the block of queries."""
    mixed: Tile
    """Queries by features."""
    packs_values: bool
    """A step before lays the values out in panels. It pays when they are too many to stay in L2."""


@dataclass(frozen=True)
class BlockedAttention(Problem[AttentionTiles]):
    family = "attention"
    queries: Stage
    scores: Stage
    logits: Stage
    scale: Stage
    mixed: Stage
    result: Stage
    keys: Stage
    keys_are_view: bool
    values: Stage
    values_are_view: bool
    constant_masks: tuple[Tensor, ...]

    def configs(self) -> Iterator[AttentionTiles]:
        *_, queries, keys = self.scores.shape
        lanes = self.lanes(self.scores.dtype)
        for scores in tiles(self.target, lanes, keys, queries):
            mixed = tiles(self.target, lanes, scores.columns, self.mixed.shape[-1])
            yield from itertools.starmap(
                AttentionTiles, itertools.product([scores], mixed, {True, not self.values_are_view})
            )

    def cycles(self, config: AttentionTiles) -> float:
        *batch, queries, keys = self.scores.shape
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
        if config.packs_values:
            pack_panels(s, self.values, 1, config.mixed)
            count = blocks(config.scores.columns, config.mixed.rows)
            prefetch_next_panel(s, self.values, panels, passes, terms * config.mixed.columns, count)

        key_tiles, key = s.split(s.loops(self.logits)[-1], config.scores.rows)
        s.unroll(key)
        accumulate(s, self.scores, key_tiles, config.scores, row_axis=-1, column_axis=-2)
        before = set(tensors_behind(self.logits))
        softmax = [stage for stage in tensors_behind(self.scale) if isinstance(stage, Stage) and stage not in before]
        for stage in (self.queries, self.logits, *softmax):
            _along_queries(s, stage, len(batch), block, lanes)
        if not self.keys_are_view:
            stage_copy(s, self.keys, None, lanes, any_order=True)
        for mask in self.constant_masks:
            s.store_as(mask, _queries_last(len(mask.shape), len(batch)))
        return s


def _queries_last(rank: int, query_axis: int) -> Layout:
    return Layout((*range(query_axis), *range(query_axis + 1, rank), query_axis))


def _along_queries(s: Schedule, stage: Stage, query_axis: int, block: Loop, lanes: int) -> None:
    vectors, lane = unrolled_vectors(s, s.axis_loops(stage)[query_axis], lanes)
    s.reorder(*(loop for loop in s.loops(stage) if loop not in (vectors, lane)), vectors, lane)
    s.store_as(stage, _queries_last(len(stage.axes), query_axis))
    s.compute_at(stage, block)
