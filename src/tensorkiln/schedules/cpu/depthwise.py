"""Depthwise convolutions and pools: vectors along the channels, and a tile of neighbouring pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tensorkiln.core.symbolic import Size, at_most
from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.expr import Operation
from tensorkiln.kernel.instructions import DotProduct, Instruction
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.contraction import FLUSH_OPERATIONS, Halo, pack_weights, prefetch_next_panel
from tensorkiln.schedules.cpu.microkernel import (
    Tile,
    accumulate,
    inner_sums,
    split_columns,
    split_rows,
    terms_in,
    tiles,
)
from tensorkiln.schedules.cpu.moves import stage_copy
from tensorkiln.schedules.cpu.window_kernel import WindowKernel
from tensorkiln.schedules.family import KernelFamily

_CLAMPING_CYCLES = 16
"""For a tile that may run past the end of its pixels: each of its rows has an address and a test of its own."""
_ROLLING_CYCLES = 150
"""For a row: finding what is new and where it goes, and starting the loops of its copy."""
_SCATTERED_CYCLES = 1
"""For an element that is moved by itself."""


class Orders(NamedTuple):
    """For a window's input and its output: the axis that is contiguous in memory, from the end, and the elements."""

    read: tuple[int, int]
    written: tuple[int, int]

    def cycles_along(self, axis: int) -> float:
        """What vectors along an axis cost, where they do not follow the memory."""
        return sum(_SCATTERED_CYCLES * elements for contiguous, elements in self if contiguous != axis)


@dataclass(frozen=True)
class Patch:
    pixels: int
    """In a register tile, side by side."""
    slides: bool
    """A row of the window stays in registers while it slides over the tile, so that each input is loaded once."""
    band: int
    """For each task: image rows, ..."""
    tiles: int
    """... tiles along a row, ..."""
    vectors: int
    """... and vectors of channels."""
    pointwise: Tile | None = None


@dataclass(frozen=True)
class DepthwiseWindow(KernelFamily[Patch]):
    """`totals[..., height, pixel, channel]`, reduced over a window of `source`."""

    name = "window"
    totals: Stage
    source: Stage
    filters: Tensor | None
    halo: Halo
    orders: Orders
    source_is_view: bool = False

    @cached_property
    def _kernel(self) -> WindowKernel:
        lanes, stride = self.lanes(self.totals.dtype), self.halo.strides[1]
        return WindowKernel(self.target, lanes, self.totals, self.filters, stride, self.epilogue.operations)

    def _channel_blocks(self) -> Iterator[tuple[int, Tile | None]]:
        """Whole cache lines of channels."""
        lines = even_blocks(blocks(sized(self.totals.shape[-1]), 2 * self.lanes(self.totals.dtype)))
        return ((2 * count, None) for count in lines)

    def configs(self) -> Iterator[Patch]:
        *_, height, width, _ = map(sized, self.totals.shape)
        for pixels, slides in self._kernel.tiles():
            row_tiles = list(even_blocks(blocks(width, pixels)))[:3]
            for rows, across, channels in itertools.product(even_blocks(height), row_tiles, self._channel_blocks()):
                yield Patch(pixels, slides, rows, across, *channels)

    def cycles(self, config: Patch) -> float:
        *batch, height, width, channels = map(sized, self.totals.shape)
        vectors, rows = blocks(channels, self.lanes(self.totals.dtype)), math.prod(batch) * height
        block_width, block_vectors = min(config.tiles * config.pixels, width), min(config.vectors, vectors)
        channel_blocks = blocks(vectors, block_vectors)
        tasks = math.prod(batch) * blocks(height, config.band) * blocks(width, block_width) * channel_blocks

        row = self._kernel.row_cycles(config.pixels, config.slides)
        l1, pixel_bytes = self.target.l1_bytes * 0.7, block_vectors * self.target.vector_bytes
        # Each input row is used under every row of the window, and should wait in L1 meanwhile.
        row += width * 0.1 * self.halo.reach[0] * (self.halo.positions(1, block_width) * pixel_bytes > l1)
        scattered_writes = rows * width * channel_blocks * 2 * (channel_blocks > 1)
        patch, held = (
            self.halo.positions(n, block_width) * pixel_bytes for n in (config.band, self._rows_held(config))
        )
        traffic = patch * (0 if held < l1 else 1 / 32 if held < self.target.l2_bytes / 2 else 1 / 8)
        each_task = traffic + self._fill_cycles(config, block_width, block_vectors)
        each_task += (block_width < width) * self.halo.height(config.band) * costs.PART_ROW_CYCLES / 3
        work = rows * vectors * row + scattered_writes + tasks * each_task
        return as_tasks(work, tasks) + self.orders.cycles_along(-1)

    def _rows_held(self, config: Patch) -> int:
        """Those of the result whose source is in scratch at once."""
        return config.band

    def staged_bytes(self, config: Patch) -> int:
        *_, width, channels = map(sized, self.totals.shape)
        positions = self.halo.positions(self._rows_held(config), min(config.tiles * config.pixels, width))
        channels = min(config.vectors * self.lanes(self.totals.dtype), channels)
        return 0 if self.source_is_view else positions * channels * self.source.dtype.bytes

    def _fill_cycles(self, config: Patch, width: int, vectors: int) -> float:
        """For one task's patch of the source."""
        is_part = vectors * self.lanes(self.totals.dtype) < sized(self.totals.shape[-1])
        each = vectors * (1 + self.target.vector_bytes / costs.SHARED_BYTES_PER_CYCLE / 2) + 1 + 3 * is_part
        return self.halo.positions(config.band, width) * each

    def schedule(self, config: Patch) -> Schedule:
        out, lanes = self.epilogue.after(self.totals), self.lanes(self.totals.dtype)
        s = Schedule(out)
        *batch, height, width, channels = s.loops(out)
        bands, in_band = s.split(height, config.band)
        row_tiles, pixel = s.split(width, config.pixels, Tail.PEEL)
        tile_blocks, tile = s.split(row_tiles, config.tiles)
        vectors, lane = s.vectorize(channels, lanes)
        channel_blocks, vector = s.split(vectors, config.vectors)
        s.reorder(*batch, bands, tile_blocks, channel_blocks, in_band, tile, vector, pixel, lane)
        s.parallel(*batch, bands, tile_blocks, channel_blocks)
        s.unroll(pixel)
        self._kernel.accumulate(s, vector, config.slides)
        self._schedule_source(s, channel_blocks, in_band, config)
        return s

    def _schedule_source(self, s: Schedule, task: Loop, image_row: Loop, config: Patch) -> None:
        if not self.source_is_view:
            stage_copy(s, self.source, task, self.lanes(self.totals.dtype))


@dataclass(frozen=True)
class RollingWindow(DepthwiseWindow):
    """A task copies each row of the source just before it is needed, and keeps only those under the window."""

    name = "rolling_window"

    def configs(self) -> Iterator[Patch]:
        return (config for config in super().configs() if config.band > 1)

    def _rows_held(self, config: Patch) -> int:
        return 1

    def _fill_cycles(self, config: Patch, width: int, vectors: int) -> float:
        return super()._fill_cycles(config, width, vectors) + config.band * _ROLLING_CYCLES

    def _schedule_source(self, s: Schedule, task: Loop, image_row: Loop, config: Patch) -> None:
        stage_copy(s, self.source, image_row, self.lanes(self.totals.dtype))
        s.store_at(self.source, task)


@dataclass(frozen=True)
class PointwiseThenDepthwise(DepthwiseWindow):
    """The source is a matrix product on each pixel, which a task computes for its own patch, halo included."""

    name = "band"
    sums: Stage = field(kw_only=True)
    instruction: Instruction = field(kw_only=True)
    _operations: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_operations", sum(isinstance(node, Operation) for node in Access(self.source).nodes))

    def arithmetic_share(self, config: Patch) -> float:
        return self.instruction.slots_per_product

    @cached_property
    def _words(self) -> Stage | None:
        """An integer layer's input, unless the instruction takes it as it lies in memory."""
        left = self.sums.sources[0]
        is_words = self.sums.dtype.is_integer and isinstance(self.instruction, DotProduct)
        return left if isinstance(left, Stage) and is_words and not Access(left).viewed else None

    def _product_cycles(self, tile: Tile, pixels: Size, channels: int) -> float:
        flushing = FLUSH_OPERATIONS * bool(inner_sums(self.sums))
        return tile.cycles(self.target, pixels, channels, terms_in(self.sums), self._operations + flushing)

    def _channel_blocks(self) -> Iterator[tuple[int, Tile | None]]:
        width, channels = self.sums.shape[-2], sized(self.sums.shape[-1])
        every = tiles(self.target, self.lanes(self.sums.dtype), width, channels, self.instruction)
        for tile in sorted(every, key=lambda tile: self._product_cycles(tile, width, channels))[:3]:
            yield from ((n * tile.vectors, tile) for n in even_blocks(blocks(channels, tile.columns)))

    def _fill_cycles(self, config: Patch, width: int, vectors: int) -> float:
        assert config.pointwise
        tile, (*_, height, whole_width, channels) = config.pointwise, (1, *self.sums.shape)
        rows = self.halo.height(config.band)
        rows = min(rows, height) if isinstance(height, int) else rows
        pixels = (width - 1) * self.halo.strides[1] + self.halo.reach[1]
        pixels = sized(whole_width) if self._spans_rows(config) else blocks(pixels, tile.rows) * tile.rows
        depth, half_l2 = terms_in(self.sums) * self.sums.dtype.bytes, self.target.l2_bytes / 2
        read, weights = rows * pixels * depth, vectors * tile.lanes * depth
        far = read * (read > half_l2) + weights * (sized(channels) * depth > half_l2)
        memory = 0.25 * far / costs.SHARED_BYTES_PER_CYCLE + 0.1 * read / costs.L2_BYTES_PER_CYCLE
        memory += 4 * read / costs.L2_BYTES_PER_CYCLE * bool(self._words)
        clamps = 0 if self._spans_rows(config) else pixels / tile.rows * vectors / tile.vectors * _CLAMPING_CYCLES
        return rows * (self._product_cycles(tile, pixels, vectors * tile.lanes) + clamps) + memory

    def _spans_rows(self, config: Patch) -> bool:
        """Only then is the number of pixels constant, so that the last tile can have a size of its own."""
        return at_most(self.totals.shape[-2], config.tiles * config.pixels)

    def _schedule_source(self, s: Schedule, task: Loop, image_row: Loop, config: Patch) -> None:
        tile, weights = config.pointwise, next(filter(_is_made_of_constants, reversed(self.sums.sources)))
        assert tile
        *outer, pixels, channels = s.loops(self.source)
        row_tiles, row = split_rows(s, pixels, self.sums.shape[-2] if self._spans_rows(config) else 0, tile)
        panels, vector, lane = split_columns(s, channels, tile)
        s.reorder(panels, *outer, row_tiles, row, vector, lane)
        s.compute_at(self.source, task)
        s.partition(self.source)
        passes, terms = accumulate(s, self.sums, row_tiles, tile)
        pack_weights(s, weights, len(weights.shape) - 1, tile)
        if self._words:
            stage_copy(s, self._words, task, tile.lanes, whole_pixels=True)
        count = config.band * blocks(min(config.tiles * config.pixels, sized(self.sums.shape[-2])), tile.rows)
        prefetch_next_panel(s, weights, panels, passes, terms * tile.columns, count)


def _is_made_of_constants(tensor: Tensor) -> bool:
    return all(each.is_constant or isinstance(each, Stage) for each in tensors_behind(tensor))
