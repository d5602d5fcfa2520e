"""A decoder's attention for one query at a time, which is bound by reading the cache.

A task takes a chunk of the keys and values, in place, for all the heads that share them. A second step merges the
chunks' softmaxes. So each key is read once, and there are tasks for every thread however few heads there are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, product
from tensorkiln.kernel.algorithm import Stage, extent_of
from tensorkiln.kernel.attention_stages import AttentionStages, ChunkStages
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import as_tasks, blocks, sized
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate, split_columns, split_rows, tiles
from tensorkiln.schedules.family import KernelFamily
from tensorkiln.schedules.vectors import unrolled_vectors

_CHUNKS = (256, 128, 512)
_LEAD_BYTES, _LONGEST_ROW_BYTES = 8192, 1024
"""How far ahead the cache is fetched, and up to what length of a key. At 2 KiB ahead, nothing was gained."""
_HEADS_TOGETHER = 4
"""Their scores' sums are independent, which hides the latency of each."""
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
    folds: tuple[Stage, ...]
    """If the scores are summed lane by lane: those sums, with a key's side by side, and then each halving of them."""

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
            key, _ = accumulate(s, chunks.mixed, panels, tile, most_terms=1)
        else:
            head_tiles, head = split_rows(s, rows.pop(-2), self.group, tile)
            s.reorder(rows[-1], chunk, panels, head_tiles, head, vector, lane)
            key, _ = accumulate(s, chunks.mixed, head_tiles, tile, row_axis=-4, most_terms=1)
        s.parallel(*rows, chunk)
        _prefetch(s, self.values, self.values.axes[-2], key)
        return chunk

    def _score(self, s: Schedule, task: Loop, lanes: int) -> None:
        for stage in (self.queries, self.scores):
            s.compute_at(stage, task)
        s.vectorize(s.loops(self.queries)[-1], lanes)
        *rows, key = s.loops(self.scores)[: len(self.scores.axes)]
        if self.folds:
            self._score_by_folding(s, rows, key, lanes)
        elif Access(self.keys).contiguous_axis() == len(self.keys.axes) - 1:
            s.reorder(s.loops(self.scores)[-1], *s.vectorize(key, lanes))
        else:
            s.vectorize(s.loops(self.scores)[-1], lanes)

    def _score_by_folding(self, s: Schedule, rows: list[Loop], key: Loop, lanes: int) -> None:
        """A vector's worth of keys at a time, so that their sums stay in the nearest cache."""
        tile, lane = s.vectorize(key, lanes)
        s.reorder(tile, *rows, lane)
        sums, *halved = self.folds
        for stage in self.folds:
            s.compute_at(stage, tile)
        for stage in halved:
            unrolled_vectors(s, s.loops(stage)[-1], lanes)
        *rows, places, term = s.loops(sums)
        key, lane = s.vectorize(places, lanes)
        heads = s.split(rows.pop(-2), _HEADS_TOGETHER) if self.group > 1 else ()
        s.reorder(*rows, key, *heads[:1], term, *heads[1:], lane)
        s.unroll(term, *heads[1:])
        _prefetch(s, self.keys, self.keys.axes[-1], key)


def _prefetch(s: Schedule, cache: Stage, key: Symbol, loop: Loop) -> None:
    """In a loop over keys. The processor's own prefetcher keeps too few lines on their way to cover the arithmetic."""
    access = Access(cache)
    if len(access.reads) == 1 and isinstance(stride := stride_along(access.offsets[0], key), int):
        tensor, element_bytes = access.reads[0].tensor, access.reads[0].dtype.bytes
        is_one_run = stride * extent_of(key) == product(cache.shape[-2:])
        if is_one_run and stride * element_bytes <= _LONGEST_ROW_BYTES:
            s.prefetch(tensor, loop, loop, stride * element_bytes, lead=_LEAD_BYTES // element_bytes)
