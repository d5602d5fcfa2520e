"""The ways to tile a contraction on a GPU, and what each should cost. Times are in cycles of a multiprocessor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from tensorkiln.core.gpu import Gpu
from tensorkiln.core.symbolic import Size, highest, lowest
from tensorkiln.kernel.matrix_instructions import LANES, MatrixInstruction
from tensorkiln.schedules.costs import blocks
from tensorkiln.schedules.gpu import costs
from tensorkiln.schedules.gpu.staging import TileShape

_MOST_CANDIDATES = 48
_LONGEST_SIDE = 256
_TILE_DEPTH_BYTES = (64, 128, 256, 512)
_FEWEST_SPLIT_TERMS = 128
_FAR = 32
_WORTH_A_KERNEL = 1.5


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
class Workload:
    """A contraction at its typical sizes."""

    instruction: MatrixInstruction
    batch: int
    rows: int
    columns: int
    depth: int
    is_depth_major: tuple[bool, bool]
    result_bytes: int
    has_fixed_depth: bool = True

    def blocks(self, tiling: Tiling) -> int:
        return self.batch * blocks(self.rows, tiling.rows) * blocks(self.columns, tiling.columns) * tiling.splits

    def steps(self, tiling: Tiling) -> int:
        return blocks(blocks(self.depth, tiling.splits), tiling.depth)

    def shared_bytes(self, tiling: Tiling) -> int:
        slots = min(tiling.stages, self.steps(tiling)) if self.has_fixed_depth else tiling.stages
        tiles = slots * sum(shape.bytes for shape in tiling.tile_shapes(self.instruction, self.is_depth_major))
        posted = tiling.slices * tiling.rows * tiling.columns * self.instruction.accumulator.bytes
        return max(tiles, posted if tiling.slices > 1 else 0)


@lru_cache(256)
def best_tilings(work: Workload, gpu: Gpu) -> dict[Tiling, float]:
    """The few with the lowest estimates, and those. A GPU that could be filled is not left partly idle."""
    fitting = [tiling for tiling in all_tilings(work, gpu) if work.shared_bytes(tiling) <= gpu.shared_bytes]
    estimates = costs.favouring_full_grids(
        {each: (cycles(work, each, gpu), work.blocks(each)) for each in fitting}, gpu
    )
    return dict(sorted(estimates.items(), key=lambda item: item[1])[:_MOST_CANDIDATES])


def for_other_rows(work: Workload, usual: Tiling, rows: Size, gpu: Gpu) -> tuple[Size, Tiling] | None:
    """A second tiling, if symbolic rows can be far from their typical number, and a margin for where it is better."""
    found = []
    for far in {min(work.rows * _FAR, highest(rows)), max(work.rows // _FAR, lowest(rows), 1)} - {work.rows}:
        other = next(iter(best_tilings(there := replace(work, rows=far), gpu)))
        found.append((cycles(there, usual, gpu) / cycles(there, other, gpu), far, other))
    gain, far, other = max(found, key=lambda each: each[:2], default=(0, 0, usual))
    if gain < _WORTH_A_KERNEL:
        return None
    between = (replace(work, rows=round(work.rows * (far / work.rows) ** (n / 8))) for n in range(1, 9))
    first = next(each.rows for each in between if cycles(each, other, gpu) < cycles(each, usual, gpu))
    return (rows - max(first, work.rows + 1) if far > work.rows else min(first, work.rows - 1) - rows), other


def all_tilings(work: Workload, gpu: Gpu) -> Iterator[Tiling]:
    instruction = work.instruction
    for rows, columns in itertools.product(
        _sides(instruction.rows, work.rows), _sides(instruction.columns, work.columns)
    ):
        tiles = work.batch * blocks(work.rows, rows) * blocks(work.columns, columns)
        is_starved = tiles < gpu.multiprocessors
        most_splits = min(work.depth // _FEWEST_SPLIT_TERMS, 3 * gpu.multiprocessors // tiles) if is_starved else 1
        for down, across, slices in _teams(instruction, gpu, rows, columns):
            if slices > 1 and tiles > 8 * gpu.multiprocessors:
                continue
            for splits in (n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32) if n <= max(most_splits, 1)):
                length = blocks(work.depth, splits)
                for depth in _depths(instruction, slices, length):
                    steps = blocks(length, depth)
                    if (splits - 1) * steps * depth >= work.depth:
                        continue  # The last part would be empty.
                    for stages in (2, 3, 4, 6) if gpu.has_warps else (2,):
                        yield Tiling(rows, columns, depth, down, across, slices, stages, splits)
                        if stages > steps:
                            break


def _sides(least: int, extent: int) -> Iterator[int]:
    side = least
    while side == least or (side < 2 * extent and side <= _LONGEST_SIDE):
        yield side
        side *= 2


def _teams(instruction: MatrixInstruction, gpu: Gpu, rows: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """The warps down, across and along the depth. A square tile for each loads the fewest fragments."""
    most = LANES * costs.most_accumulators(instruction, gpu)
    for warps in (1, 2, 4, 8):
        grids = [
            (down, warps // down)
            for down in (1, 2, 4, 8)
            if down <= warps and rows >= down * instruction.rows and columns >= warps // down * instruction.columns
        ]
        if grids and rows * columns <= warps * most:
            down, across = min(grids, key=lambda grid: (rows // grid[0] + columns // grid[1], grid[1]))
            yield from ((down, across, all // warps) for all in (4, 8) if all >= warps)


def _depths(instruction: MatrixInstruction, slices: int, length: int) -> Iterator[int]:
    for size in _TILE_DEPTH_BYTES:
        if (depth := size // instruction.operand.bytes) >= slices * instruction.depth:
            yield depth
            if depth >= length:
                return


def cycles(work: Workload, tiling: Tiling, gpu: Gpu) -> float:
    instruction, (warp_rows, warp_columns) = work.instruction, tiling.warp_tile
    steps, size = work.steps(tiling), instruction.operand.bytes
    terms, tile = steps * tiling.depth, tiling.rows * tiling.columns
    loaded = (min(tiling.rows, work.rows) + min(tiling.columns, work.columns)) * terms * size
    fragments = tiling.warps_down * tiling.warps_across * (warp_rows + warp_columns) * terms * size
    stored = tile * (work.result_bytes if tiling.splits == 1 else instruction.accumulator.bytes)
    block = costs.BlockWork(
        warps=tiling.warps,
        registers=2 * warp_rows * warp_columns // LANES + 40,
        shared_bytes=work.shared_bytes(tiling),
        arithmetic=tile * terms / instruction.products_per_cycle,
        shared_traffic=fragments * (1 if instruction.uses_tensor_cores else 2)
        + loaded
        + 8 * tile * (tiling.slices - 1),
        global_traffic=loaded + 2 * stored,
        trips=blocks(steps, tiling.stages - 1),
        barriers=steps + 2 * (tiling.slices > 1),
    )
    adding = work.batch * work.rows * work.columns * tiling.splits * instruction.accumulator.bytes
    second_kernel = costs.LAUNCH_CYCLES + adding / (costs.GLOBAL_BYTES_PER_CYCLE * gpu.multiprocessors)
    return block.cycles(work.blocks(tiling), gpu) + second_kernel * (tiling.splits > 1)
