"""The ways to tile an attention on a GPU, and what each should cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.matrix_instructions import LANES, multiply_adds
from tensorkiln.schedules.costs import blocks
from tensorkiln.schedules.gpu.costs import BlockWork, most_accumulators
from tensorkiln.schedules.gpu.staging import TileShape
from tensorkiln.schedules.gpu.workloads import Workload

STAGES = 2
_SOFTMAX_CYCLES = 12 / 128
"""For a score: a dozen instructions, on 128 lanes."""
_EXCHANGES = 4
"""Of a row's peak and total, among the lanes of a warp and among the slices."""


@dataclass(frozen=True)
class AttentionTiling:
    queries: int
    keys: int
    features: int
    """A block's queries, the keys that it takes in a step, and its part of the values."""
    warps_down: int
    slices: int

    @property
    def warps(self) -> int:
        return self.warps_down * self.slices

    @property
    def warp_tile(self) -> tuple[int, int]:
        """A warp's queries and keys."""
        return self.queries // self.warps_down, self.keys // self.slices


@dataclass(frozen=True)
class AttentionWorkload(Workload[AttentionTiling]):
    keys: int
    depth: int
    """Of a query, in whole instructions."""
    features: int
    is_depth_major: tuple[bool, ...]
    """The tiles of the queries, the keys and the values."""
    has_fixed_keys: bool

    def tile_shapes(self, tiling: AttentionTiling) -> list[TileShape]:
        """Those three, and that of the softmax's weights, which only tensor cores can keep in registers."""
        sizes = (tiling.queries, self.depth), (tiling.keys, self.depth), (tiling.features, tiling.keys)
        majors, dtype = self.is_depth_major, self.instruction.operand
        shapes = [TileShape(dtype, *size, major) for size, major in zip(sizes, majors, strict=True)]
        return [*shapes, TileShape(dtype, tiling.queries, tiling.keys, neighbours=multiply_adds(dtype).rows)]

    def tilings(self) -> Iterator[AttentionTiling]:
        rows, unit = self.instruction.rows, max(self.instruction.columns, self.instruction.depth)
        most = LANES * most_accumulators(self.instruction, self.gpu)
        widths = sorted({blocks(self.features, parts * unit) * unit for parts in (1, 2, 4)})
        teams = [(down, warps // down) for warps in (2, 4, 8) for down in (1, 2, 4, 8) if down <= warps]
        for (down, slices), tall, long, features in itertools.product(teams, (1, 2, 4), (1, 2, 4), widths):
            queries, keys = tall * rows, long * unit
            is_needed = down * queries < 2 * max(self.rows, rows) and slices * keys < 2 * max(self.keys, 2 * unit)
            if is_needed and queries * (keys + features) <= most:
                yield AttentionTiling(down * queries, slices * keys, features, down, slices)

    def blocks(self, tiling: AttentionTiling) -> int:
        return self.batch * blocks(self.rows, tiling.queries) * blocks(self.features, tiling.features)

    def block_work(self, tiling: AttentionTiling) -> BlockWork:
        instruction, (own_queries, own_keys), steps = self.instruction, tiling.warp_tile, blocks(self.keys, tiling.keys)
        queries, keys, values, weights = (shape.bytes for shape in self.tile_shapes(tiling))
        slots, total_bytes = min(STAGES, steps) if self.has_fixed_keys else STAGES, instruction.accumulator.bytes
        own_rows = own_queries // instruction.rows * instruction.total.registers // instruction.adjacent_columns
        exchanged = _EXCHANGES * own_rows * LANES * tiling.warps * total_bytes
        staged = queries + slots * (keys + values) + (0 if instruction.uses_tensor_cores else weights)
        posted = tiling.slices * tiling.queries * tiling.features * total_bytes if tiling.slices > 1 else 0
        loaded = steps * tiling.keys * (self.depth + tiling.features) * instruction.operand.bytes + queries
        fragments = tiling.warps * ((own_queries + own_keys) * self.depth + own_keys * tiling.features)
        each_score = (self.depth + tiling.features) / instruction.products_per_cycle + _SOFTMAX_CYCLES
        return BlockWork(
            warps=tiling.warps,
            registers=3 * own_queries * (own_keys + tiling.features) // (2 * LANES) + 50,
            shared_bytes=max(staged + exchanged, posted),
            arithmetic=steps * tiling.queries * tiling.keys * each_score * max(4 / tiling.warps, 1),
            shared_traffic=steps * fragments * instruction.operand.bytes + loaded + 2 * posted,
            global_traffic=loaded,
            trips=steps,
            barriers=3 * steps + 4 * bool(posted),
        )
