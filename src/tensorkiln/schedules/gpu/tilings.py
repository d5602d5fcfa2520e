"""The ways to tile a contraction on a GPU, and what each should cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.core.gpu import Gpu
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES
from tensorkiln.kernel.matrix_instructions import LANES, MatrixInstruction
from tensorkiln.schedules.costs import blocks
from tensorkiln.schedules.gpu import costs
from tensorkiln.schedules.gpu.costs import BlockWork
from tensorkiln.schedules.gpu.staging import TileShape
from tensorkiln.schedules.gpu.workloads import Workload

_LONGEST_SIDE = 256
_TILE_DEPTH_BYTES = (64, 128, 256, 512)
_FEWEST_SPLIT_TERMS = 128
_MOST_HELD_REGISTERS, _REGISTERS_FOR_A_COPY = 160, 6
"""Of a thread's 255, fragments and indices need the rest. A copy holds an address and a window's position."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    """A block's tile, and how many terms it takes in a step."""
    warps_down: int
    warps_across: int
    slices: int
    """Warps that have the same rows and columns, and take turns along the depth."""
    stages: int
    """Tiles of each operand in shared memory."""
    splits: int
    """Blocks that have the same rows and columns. A second kernel adds up their sums."""

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across * self.slices

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.rows // self.warps_down, self.columns // self.warps_across

    def tile_shapes(self, instruction: MatrixInstruction, is_depth_major: tuple[bool, bool]) -> list[TileShape]:
        sides = zip((self.rows, self.columns), is_depth_major, strict=True)
        return [TileShape(instruction.operand, lines, self.depth, major) for lines, major in sides]


@dataclass(frozen=True)
class ProductWorkload(Workload[Tiling]):
    columns: int
    depth: int
    is_depth_major: tuple[bool, bool]
    result_bytes: int
    has_fixed_depth: bool

    def tilings(self) -> Iterator[Tiling]:
        instruction, gpu = self.instruction, self.gpu
        sides = [*itertools.product(_sides(instruction.rows, self.rows), _sides(instruction.columns, self.columns))]
        is_too_small_to_share = all(slices > 1 for side in sides for *_, slices in _teams(self, *side))
        for rows, columns in sides:
            tiles = self.batch * blocks(self.rows, rows) * blocks(self.columns, columns)
            may_slice = tiles <= 8 * gpu.multiprocessors or is_too_small_to_share
            for (down, across, slices), splits in itertools.product(_teams(self, rows, columns), self.splits(tiles)):
                length = blocks(self.depth, splits)
                for depth in _depths(instruction, slices, length) if slices == 1 or may_slice else ():
                    steps = blocks(length, depth)
                    has_empty_part = (splits - 1) * steps * depth >= self.depth
                    for stages in () if has_empty_part else _stages(gpu, steps):
                        tiling = Tiling(rows, columns, depth, down, across, slices, stages, splits)
                        if not self._would_spill(tiling):
                            yield tiling

    def _would_spill(self, tiling: Tiling) -> bool:
        piece = WIDEST_ACCESS_BYTES // self.instruction.operand.bytes
        copies = tiling.rows * tiling.depth // (piece * LANES * tiling.warps)
        return math.prod(tiling.warp_tile) // LANES + _REGISTERS_FOR_A_COPY * copies > _MOST_HELD_REGISTERS

    def splits(self, tiles: int) -> list[int]:
        """Only while there are too few tiles to fill the GPU."""
        most = min(self.depth // _FEWEST_SPLIT_TERMS, 3 * self.gpu.multiprocessors // tiles)
        return [1, *(n for n in (2, 3, 4, 6, 8, 12, 16, 32) if n <= most and tiles < self.gpu.multiprocessors)]

    def blocks(self, tiling: Tiling) -> int:
        return self.batch * blocks(self.rows, tiling.rows) * blocks(self.columns, tiling.columns) * tiling.splits

    def block_work(self, tiling: Tiling) -> BlockWork:
        instruction, (warp_rows, warp_columns) = self.instruction, tiling.warp_tile
        steps = blocks(blocks(self.depth, tiling.splits), tiling.depth)
        terms, tile = steps * tiling.depth, tiling.rows * tiling.columns
        line_bytes, sums_bytes = terms * instruction.operand.bytes, tile * instruction.accumulator.bytes
        slots = min(tiling.stages, steps) if self.has_fixed_depth else tiling.stages
        staged = slots * sum(shape.bytes for shape in tiling.tile_shapes(instruction, self.is_depth_major))
        posted = tiling.slices * sums_bytes if tiling.slices > 1 else 0
        loaded = (min(tiling.rows, self.rows) + min(tiling.columns, self.columns)) * line_bytes
        fragments = tiling.warps_down * tiling.warps_across * (warp_rows + warp_columns) * line_bytes
        return BlockWork(
            warps=tiling.warps,
            registers=2 * warp_rows * warp_columns // LANES + 40,
            shared_bytes=max(staged, posted),
            arithmetic=tile * terms / instruction.products_per_cycle,
            shared_traffic=fragments * (1 if instruction.uses_tensor_cores else 2) + loaded + 2 * posted,
            global_traffic=loaded + 2 * (tile * self.result_bytes if tiling.splits == 1 else sums_bytes),
            trips=blocks(steps, tiling.stages - 1),
            barriers=steps + 2 * bool(posted),
        )

    def cycles(self, tiling: Tiling) -> float:
        parts_bytes = self.batch * self.rows * self.columns * tiling.splits * self.instruction.accumulator.bytes
        adding = costs.LAUNCH_CYCLES + parts_bytes / (costs.GLOBAL_BYTES_PER_CYCLE * self.gpu.multiprocessors)
        return super().cycles(tiling) + (adding if tiling.splits > 1 else 0)


def _sides(least: int, extent: int) -> Iterator[int]:
    side = least
    while side == least or (side < 2 * extent and side <= _LONGEST_SIDE):
        yield side
        side *= 2


def _teams(work: ProductWorkload, rows: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """The warps down, across and along the depth. A square tile for each loads the fewest fragments."""
    instruction, most = work.instruction, LANES * costs.most_accumulators(work.instruction, work.gpu)
    for warps in (1, 2, 4, 8):
        grids = [
            (down, warps // down)
            for down in (1, 2, 4, 8)
            if down <= warps and rows >= down * instruction.rows and columns >= warps // down * instruction.columns
        ]
        if grids and rows * columns <= warps * most:
            down, across = min(grids, key=lambda grid: (rows // grid[0] + columns // grid[1], grid[1]))
            yield from ((down, across, total // warps) for total in (4, 8) if total >= warps)


def _depths(instruction: MatrixInstruction, slices: int, length: int) -> Iterator[int]:
    for size in _TILE_DEPTH_BYTES:
        if (depth := size // instruction.operand.bytes) >= slices * instruction.depth:
            yield depth
            if depth >= length:
                return


def _stages(gpu: Gpu, steps: int) -> Iterator[int]:
    """Without asynchronous copies, nothing is gained by asking for a tile earlier."""
    for stages in (2, 3, 4, 6) if gpu.has_warps else (2,):
        yield stages
        if stages > steps:
            return
