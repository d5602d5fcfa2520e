"""Attention with both products in scaled int16.

The keys and the values are rounded in steps of their own, since every block of queries reads them all. A block rounds
its queries and its softmax itself, with the vectors running along the queries, so that needs no work across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.core.symbolic import Size, ceil_div
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.block_scaling import RoundingStages
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules import costs
from tensorkiln.schedules.costs import as_tasks, blocks, sized
from tensorkiln.schedules.cpu.attention import AttentionTiles, BlockedAttention, along_axis
from tensorkiln.schedules.cpu.microkernel import terms_in
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.cpu.rounding import round_in
from tensorkiln.schedules.family import Specialization

WINDOW_GRAIN = 64
"""Under a window, so many keys share a scale, and are visited or skipped together."""
_KEY_CYCLES = 70
_VECTOR_CYCLES = 12
"""To round a key, and then each vector of it, of a value or of a query."""
_SCORE_OPERATIONS = 7
"""Scaling a score, and rounding its weight."""


@dataclass(frozen=True, kw_only=True)
class ScaledAttention(BlockedAttention):
    name = "scaled_attention"
    rounded_queries: RoundingStages
    rounded_keys: RoundingStages
    rounded_values: RoundingStages
    """With the features for rows."""
    rounded_weights: tuple[Stage, ...]
    in_float: BlockedAttention

    def configs(self) -> Iterator[AttentionTiles]:
        return (config for config in super().configs() if config.packs_values)

    def cycles(self, config: AttentionTiles) -> float:
        *batch, queries, keys = self.scores.shape
        depth, features, lanes = sized(self.queries.shape[-1]), self.mixed.shape[-1], config.scores.lanes
        block = min(config.scores.columns, sized(queries))
        whole, rest = divmod(sized(queries), block)
        visited = self._visited_keys(config)
        terms = terms_in(self.mixed) * sized(visited) // sized(keys)
        scores = config.scores.cycles(self.target, visited, queries, terms_in(self.scores), 2 + _SCORE_OPERATIONS)
        mixed = [config.mixed.cycles(self.target, rows, features, terms, 5) for rows in (block, max(rest, 1))]
        vectors = (sized(queries) * depth + sized(keys) * (depth / 2 + sized(features))) / lanes
        rounding = sized(keys) * _KEY_CYCLES + vectors * _VECTOR_CYCLES
        heads, cycles = math.prod(map(sized, batch)), scores + whole * mixed[0] + (rest > 0) * mixed[1] + rounding
        return as_tasks(heads * cycles, heads * blocks(sized(queries), block)) + 2 * costs.STEP_CYCLES

    def specialization(self, config: AttentionTiles) -> Specialization | None:
        """One query reads each key once, so rounding them would gain nothing."""
        return self.in_float.specialization(config)

    def _key_bounds(self, stage: Stage, start: Size, stop: Size) -> tuple[Size, Size]:
        first, last = start // WINDOW_GRAIN, ceil_div(stop, WINDOW_GRAIN)
        return (first, last) if stage is self.mixed else (first * WINDOW_GRAIN, last * WINDOW_GRAIN)

    def _prepare_operands(self, s: Schedule, block: Loop, config: AttentionTiles) -> Stage:
        lanes, axis = config.scores.lanes, len(self.scores.axes) - 2
        for stage in (*self.rounded_queries, *self.rounded_weights):
            along_axis(s, stage, axis, block, lanes)

        keys = self.rounded_keys.words
        *rows, key_blocks, words = s.loops(keys)
        s.vectorize(words, lanes)
        s.compute_root(keys)
        spread(s, list(zip(rows, keys.shape, strict=False)), _KEY_CYCLES)
        round_in(s, self.rounded_keys, key_blocks, lanes)

        values = self.rounded_values
        *batch, features, value_blocks, words = s.loops(values.words)
        vectors, lane = s.vectorize(features, lanes)
        s.reorder(vectors, value_blocks, words, lane)
        s.parallel(*batch, vectors)
        s.compute_root(values.words)
        s.store_as(values.words, Layout(tuple(range(len(batch) + 3)), len(batch), config.mixed.columns))
        for stage in (values.peak, values.power, values.squares, values.extent, values.factor):
            along_axis(s, stage, len(batch), value_blocks, lanes)
        return values.words
