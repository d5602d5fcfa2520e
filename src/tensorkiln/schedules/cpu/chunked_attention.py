"""A decoder's attention for one query at a time, which is bound by reading the cache.

A task takes a chunk of the keys and values, in place, for all the heads that share them. A second step merges the
chunks' softmaxes. So each key is read once, and there are tasks for every thread however few heads there are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.kernel.attention_stages import AttentionStages, ChunkStages
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import as_tasks, blocks, sized
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate, split_columns, split_rows, tiles
from tensorkiln.schedules.family import KernelFamily
from tensorkiln.schedules.vectors import unrolled_vectors

_CHUNKS = (256, 128, 512)
_ACROSS_LANES_CYCLES = 4
"""For a score: adding up its lanes, and its share of the softmax."""


@dataclass(frozen=True)
class Chunking:
    keys: int
    mixed: Tile
    """Heads by features."""


@dataclass(frozen=True)
class ChunkedAttention(KernelFamily[Chunking], AttentionStages):
    name = "chunked_attention"
    in_chunks: Callable[[AttentionStages, int], ChunkStages]

    @property
    def group(self) -> int:
        """How many heads share their keys and values. They are the axis before the queries."""
        heads = self.scores.shape[-3:-2]
        is_shared = heads and all(x.shape[-3:-2] in ((), (1,)) for x in (self.keys, self.values))
        return heads[0] if is_shared and isinstance(heads[0], int) else 1

    def configs(self) -> Iterator[Chunking]:
        features = self.mixed.shape[-1]
        fitting = tiles(self.target, self.lanes(self.scores.dtype), self.group, features)
        tile = min(fitting, key=lambda tile: tile.cycles(self.target, self.group, features, _CHUNKS[0], 0))
        return (Chunking(keys, tile) for keys in _CHUNKS)

    def cycles(self, config: Chunking) -> float:
        *rows, keys = self.scores.shape
        seen, group = self.window.typical_keys(rows[-1], keys), self.group
        vectors = sum(blocks(sized(stage.shape[-1]), config.mixed.lanes) for stage in (self.queries, self.mixed))
        loading = vectors * self.target.vector_bytes / costs.L2_BYTES_PER_CYCLE
        each_key = loading + group * (vectors / self.target.fma_units + _ACROSS_LANES_CYCLES)
        count = math.prod(map(sized, rows)) // max(group, 1)
        work = as_tasks(count * (seen * each_key + 200 * group), max(count, 1) * blocks(seen, _CHUNKS[0]))
        return work + costs.STEP_CYCLES + _CHUNKS.index(config.keys)

    def schedule(self, config: Chunking) -> Schedule:
        chunks, lanes = self.in_chunks(self, config.keys), config.mixed.lanes
        out = self.epilogue.after(chunks.result)
        s = Schedule(out)
        task = self._mix(s, chunks, config.mixed)
        self._score(s, task, lanes)
        for stage in (chunks.logits, chunks.peak, chunks.weights, chunks.total):
            s.compute_at(stage, task)
            s.vectorize(s.loops(stage)[-1], lanes)
        for stage in (chunks.peak, chunks.total, chunks.mixed):
            s.bound(stage, chunks.start, chunks.start + config.keys)

        *rows, features = s.loops(out)
        s.parallel(*(rows[:-2] if self.group > 1 else rows))
        s.compute_at(chunks.merged, s.vectorize(features, lanes)[0])
        *_, features, chunk = s.loops(chunks.merged)
        s.reorder(chunk, *unrolled_vectors(s, features, lanes))
        return s

    def _mix(self, s: Schedule, chunks: ChunkStages, tile: Tile) -> Loop:
        """Returns the loop of which each iteration is a task."""
        *rows, chunk, features = s.loops(chunks.parts)
        s.compute_root(chunks.parts)
        panels, vector, lane = split_columns(s, features, tile)
        if self.group == 1:
            accumulate(s, chunks.mixed, panels, tile)
        else:
            head_tiles, head = split_rows(s, rows.pop(-2), self.group, tile)
            s.reorder(rows[-1], chunk, panels, head_tiles, head, vector, lane)
            accumulate(s, chunks.mixed, head_tiles, tile, row_axis=-4)
        s.parallel(*rows, chunk)
        return chunk

    def _score(self, s: Schedule, task: Loop, lanes: int) -> None:
        s.compute_at(self.queries, task)
        s.vectorize(s.loops(self.queries)[-1], lanes)
        s.compute_at(self.scores, task)
        *rows, key, term = s.loops(self.scores)
        if Access(self.keys).contiguous_axis() == len(self.keys.axes) - 1:
            s.reorder(term, *s.vectorize(key, lanes))
            return
        vectors, _ = s.vectorize(term, lanes)
        if isinstance(self.queries.shape[-1], int) and self.queries.shape[-1] <= 16 * lanes:
            s.unroll(vectors)
        if self.group > 1:
            s.reorder(key, *rows[-2:])
            s.unroll(s.split(rows[-2], 4)[1])
