"""Winograd convolution: transform a block of tiles, multiply at every point, and transform back, all in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

from tensorkiln.core.indexing import flatten, unflatten
from tensorkiln.core.symbolic import Shape, Size, symbols_of
from tensorkiln.kernel.algorithm import Stage, axes_of
from tensorkiln.kernel.expr import Case, Operation, walk
from tensorkiln.kernel.instructions import Instruction
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.costs import as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.contraction import Staging, constants_behind, prefetch_next_panel
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate, leading_tiles, split_columns, split_rows, tiles
from tensorkiln.schedules.cpu.moves import spread, stage_copy
from tensorkiln.schedules.cpu.prefetching import Microkernel, Stream, result_streams, stored_stream, streams_of
from tensorkiln.schedules.family import KernelFamily

_CACHE_LINE_ELEMENTS = 16
_LOAD_CYCLES, _OPERATION_CYCLES, _STORE_CYCLES = 0.6, 0.4, 1.2
"""For a vector in a transform. They overlap in part, and add up to 2.6 for each of six points."""
_MARGIN = 1.12
"""Layers whose estimate won by less measured no faster than direct ones, which are exact and smaller."""


class SourceStaging(Enum):
    """Where the input is computed, if other nodes are fused into it. Tiles overlap, so each pixel is in about two."""

    INLINE = auto()
    TILE = auto()
    """Into scratch, so that each part of a concatenation gets a loop of its own."""
    STEP = auto()


@dataclass(frozen=True)
class WinogradBlocking:
    points: tuple[int, ...]
    tile: Tile
    row_tiles: int
    """Register tiles of Winograd tiles in a task."""
    panels: int
    """Panels of output channels in a task, ..."""
    panels_at_once: int
    """... and between two inverse transforms."""
    staging: Staging


class TileGrid(NamedTuple):
    """Where the tiles lie in the input or in the result, closely enough to prefetch them."""

    image: Shape
    grid: Shape
    """The images, and the tiles along each spatial axis."""
    strides: tuple[int, ...]
    """From one tile to the next."""
    starts: Shape
    reach: tuple[int, ...]
    """The pixels of a tile."""

    def fetch(self, s: Schedule, microkernel: Microkernel, streams: Sequence[Stream], first_tile: Size) -> None:
        def corner(tile: Size, line: Size) -> Shape:
            image, *place = unflatten(first_tile + tile, self.grid)
            axes = zip(place, self.strides, self.starts, (*unflatten(line, self.reach[:-1]), 0), strict=True)
            return (image, *(at * stride + start + step for at, stride, start, step in axes))

        microkernel.fetch(s, streams, math.prod(self.reach[:-1]), self.strides[-1], corner)


@dataclass(frozen=True)
class Winograd(KernelFamily[WinogradBlocking]):
    name = "winograd"
    instruction: Instruction
    filters: Sequence[Stage]
    inputs: Sequence[Stage]
    sums: Stage
    outputs: Sequence[Stage]
    position: Shape
    margins: Shape
    direct_products: int
    """Multiplications for each pair of channels, without the transforms."""
    source: Stage
    source_staging: SourceStaging
    read: TileGrid
    written: TileGrid

    @cached_property
    def _extents(self) -> tuple[int, int, int, int]:
        """The points, the tiles, and for each group the terms of a sum and the outputs."""
        *points, _, count, outputs = map(sized, self.sums.shape)
        return math.prod(points), count, math.prod(map(sized, self.inputs[0].shape[-2:])), outputs

    @property
    def _groups(self) -> int:
        return sized(self.sums.shape[-3])

    @property
    def _parts(self) -> int:
        return sized(self.inputs[0].shape[-2])

    def arithmetic_share(self, config: WinogradBlocking) -> float:
        products = self._extents[0] * self._extents[1] * self._parts
        return products / self.direct_products * self.instruction.slots_per_product

    def _tile_cycles(self, tile: Tile) -> float:
        points, _, inputs, _ = self._extents
        return points * tile.cycles(self.target, self.sums.shape[-2], self.sums.shape[-1], inputs, 0)

    def configs(self) -> Iterator[WinogradBlocking]:
        _, count, _, outputs = self._extents
        points = tuple(map(sized, self.sums.shape[:-3]))
        fitting = partial(tiles, rows=count, columns=outputs, instruction=self.instruction)
        for tile in leading_tiles(self.target, self.lanes(self.sums.dtype), outputs, fitting, self._tile_cycles):
            row_tiles, panels = blocks(count, tile.rows), blocks(outputs, tile.columns)
            heights = sorted({*(n for n in even_blocks(row_tiles) if n <= 12), *range(1, min(row_tiles, 4) + 1)})
            for height, width in itertools.product(heights, even_blocks(panels)):
                for at_once, staging in itertools.product({1, min(width, 4)}, (Staging.TASK, Staging.STEP)):
                    yield WinogradBlocking(points, tile, height, width, at_once, staging)

    @cached_property
    def _transform_cycles(self) -> tuple[float, float]:
        """For one tile and one vector of channels: of the input, and back."""
        return _chain_cycles(self.inputs, len(self.read.reach)), _chain_cycles(self.outputs, len(self.read.reach))

    def cycles(self, config: WinogradBlocking) -> float:
        points, count, inputs, outputs = self._extents
        tile, width, l2 = config.tile, self.sums.dtype.bytes, self.target.l2_bytes * 0.7
        block = min(config.row_tiles * tile.rows, count)
        row_blocks, panels = blocks(count, block), blocks(outputs, tile.columns)
        column_blocks, (of_input, to_outputs) = blocks(panels, config.panels), self._transform_cycles
        forward = count * of_input * self._parts * blocks(inputs // self._parts, self.lanes(self.sums.dtype))
        pixels = count * math.prod(map(sized, self.outputs[-1].shape[:-3]))
        back = blocks(outputs, tile.lanes) * (count * to_outputs + pixels * (1 + self.epilogue.operations))
        back += pixels * blocks(panels, config.panels_at_once) * (config.panels_at_once < panels)

        products = self._tile_cycles(tile)
        weights, spectrum = points * inputs * panels * tile.columns * width, points * block * inputs * width
        held = spectrum + points * block * config.panels_at_once * tile.columns * width
        # The weights are prefetched, so the products hide most of their way from L3. What spills is waited for.
        again = weights / costs.SHARED_BYTES_PER_CYCLE * (weights * self._groups + held > l2)
        cold, hiding = weights / costs.MEMORY_BYTES_PER_CYCLE, 0.8 * products / row_blocks
        cycles = products + max(cold - hiding, 0.2 * cold) + (row_blocks - 1) * max(again - hiding, 0.2 * again)
        spilling = min(max(held / self.target.l2_bytes - 0.5, 0), 1)
        passed = spectrum * (1 + panels) + 2 * points * block * panels * tile.columns * width
        cycles += 0.5 * spilling * row_blocks * passed / costs.SHARED_BYTES_PER_CYCLE
        tasks = row_blocks * self._groups * column_blocks
        if config.staging == Staging.TASK:
            return _MARGIN * as_tasks(self._groups * (cycles + forward * column_blocks + back), tasks)
        moved = spectrum * row_blocks * (1 + min(column_blocks, 2)) / costs.SHARED_BYTES_PER_CYCLE
        return _MARGIN * as_tasks(self._groups * (cycles + forward + back + 1.5 * moved), tasks) + costs.STEP_CYCLES

    def schedule(self, config: WinogradBlocking) -> Schedule:
        tile, out = config.tile, self.epilogue.after(self.outputs[-1], self.position, self.margins)
        s, lanes = Schedule(out), self.lanes(self.sums.dtype)
        *pixel, group, all_tiles, channels = s.loops(out)
        row_blocks, in_block = s.split(all_tiles, config.row_tiles * tile.rows, self._block_tail(config))
        batches, in_batch = s.split(channels, config.panels_at_once * tile.columns, Tail.PEEL)
        column_blocks, batch = s.split(batches, blocks(config.panels, config.panels_at_once))
        vector, lane = s.vectorize(in_batch, tile.lanes)
        s.reorder(row_blocks, group, column_blocks, batch, in_block, vector, *pixel, lane)
        s.parallel(row_blocks, group, column_blocks)
        last = _transformed_axis(self.outputs[-1])
        s.unroll(*pixel[last:])
        for stage in self.outputs[1:]:
            _transform_in(s, stage, pixel[last - 1] if stage is self.outputs[-1] and last else vector, tile.lanes)

        self._schedule_products(s, batch, config)
        spectrum, rank = self.inputs[-1], len(pixel)
        each_tile, channels = _transform_chain(s, self.inputs, lanes)
        if self.source_staging != SourceStaging.TILE:
            s.specialize(channels)
        # Without the extra line, the points of a tile would all fall into a few cache sets.
        order = (rank, *range(rank), *range(rank + 1, len(spectrum.axes)))
        s.store_as(spectrum, Layout(order, skew=(rank - 1, _CACHE_LINE_ELEMENTS)))
        if config.staging == Staging.TASK:
            s.compute_at(spectrum, column_blocks)
        else:
            s.compute_root(spectrum)
            cycles = 4 * self._extents[0] * self._groups * blocks(self._extents[2], lanes)
            each_tile = spread(s, [(each_tile, spectrum.shape[-3])], cycles) or each_tile
        if self.source_staging == SourceStaging.TILE:
            (padded,) = self.inputs[0].sources
            assert isinstance(padded, Stage)
            stage_copy(s, padded, each_tile, lanes)
        if self.source_staging == SourceStaging.STEP:
            stage_copy(s, self.source, None, lanes)
        self._schedule_filters(s, tile)
        return s

    def _block_tail(self, config: WinogradBlocking) -> Tail:
        """Only a block of constant length can give its last register tile a size of its own."""
        return Tail.PEEL if config.tile.peels_rows(self.sums.shape[-2]) else Tail.SHORTEN

    def _schedule_products(self, s: Schedule, at: Loop, config: WinogradBlocking) -> None:
        products, tile = self.outputs[0], config.tile
        *points, group, rows, columns = s.loops(products)
        row_tiles, row = split_rows(s, rows, products.shape[-2], tile)
        panels, vector, lane = split_columns(s, columns, tile)
        s.reorder(group, panels, *points, row_tiles, row, vector, lane)
        s.compute_at(products, at)
        rank, last = len(points), len(products.axes) - 1
        s.store_as(
            products, Layout((rank, last - 1, last, *range(rank)), last, tile.lanes, (last - 1, _CACHE_LINE_ELEMENTS))
        )
        passes, terms = accumulate(s, self.sums, row_tiles, tile)
        prefetch_next_panel(s, self.filters[-1], points[-1], passes, terms * tile.columns, config.row_tiles)

        (*point, own_group, _, column), (*sizes, _, _, outputs) = products.axes, map(sized, products.shape)
        calls = (self._groups, blocks(outputs, tile.columns), *sizes)
        number = flatten((own_group, column // tile.columns, *point), calls)
        self._prefetch_pixels(
            s, Microkernel(row_tiles, passes, self._extents[2] // terms, tile.rows, number, math.prod(calls)), config
        )

    def _prefetch_pixels(self, s: Schedule, microkernel: Microkernel, config: WinogradBlocking) -> None:
        """The next block of tiles, and where this block's results go."""
        first, block = self.outputs[0].axes[-2], config.row_tiles * config.tile.rows
        if config.staging == Staging.TASK and block < self._extents[1]:
            streams_in = stored_stream if self.source_staging == SourceStaging.STEP else streams_of
            self.read.fetch(s, microkernel, streams_in(self.source, self.target), first + block)
        axes = axes_of(self.written.image)
        streams = result_streams(self.epilogue, self.sums.dtype, axes, axes, self.target)
        is_one_batch = self._groups == 1 and config.panels_at_once * config.tile.columns >= self._extents[3]
        self.written.fetch(s, microkernel, streams, first if is_one_batch else first + block)

    def _schedule_filters(self, s: Schedule, tile: Tile) -> None:
        """A step of its own, which the planner moves to the opening of the model: the file keeps the small filters."""
        response, last = self.filters[-1], len(self.filters[-1].axes) - 1
        *points, group, part, inputs, outputs = s.loops(response)
        panels, within = s.split(outputs, tile.columns, Tail.PEEL)
        vector, lane = s.vectorize(within, tile.lanes)
        line, rank = points[_transformed_axis(response)], len(points)
        s.reorder(group, panels, part, inputs, vector, *(loop for loop in points if loop is not line), line, lane)
        s.parallel(group, panels)
        s.unroll(line)
        for stage in self.filters[1:-1]:
            _transform_in(s, stage, vector, tile.lanes)
        s.compute_root(response)
        order = (rank, last, *range(rank), rank + 1, rank + 2)
        s.store_as(response, Layout(order, last, tile.columns, (rank - 1, _CACHE_LINE_ELEMENTS)))
        (filters,) = constants_behind(self.filters[0])
        s.store_as(filters, Layout((0, rank + 2, rank + 1, *range(1, rank + 1)), rank + 2, tile.columns))


def _chain_cycles(chain: Sequence[Stage], rank: int) -> float:
    """Each line of each transform loads its operands, computes, and stores its results."""
    total = 0.0
    for before, stage in itertools.pairwise(chain):
        axis = _transformed_axis(stage)
        lines = math.prod(sized(size) for place, size in enumerate(stage.shape[:rank]) if place != axis)
        operations = sum(isinstance(node, Operation) for node in walk(stage.body))
        moves = _LOAD_CYCLES * sized(before.shape[axis]) + _STORE_CYCLES * sized(stage.shape[axis])
        total += lines * (moves + _OPERATION_CYCLES * operations)
    return total


def _transformed_axis(stage: Stage) -> int:
    assert isinstance(stage.body, Case)
    return next(place for place, axis in enumerate(stage.axes) if axis in symbols_of(stage.body.position))


def _transform_in(s: Schedule, stage: Stage, at: Loop, lanes: int) -> None:
    """One axis of one tile's transform, for one vector of channels, a line at a time."""
    loops = s.loops(stage)
    line = loops[_transformed_axis(stage)]
    vector, lane = s.vectorize(loops[-1], lanes, Tail.SHORTEN)
    s.reorder(vector, *(loop for loop in loops[:-1] if loop is not line), line, lane)
    s.unroll(line)
    s.compute_at(stage, at)


def _transform_chain(s: Schedule, chain: Sequence[Stage], lanes: int) -> tuple[Loop, Loop]:
    """Order the last stage tile by tile, with the others inside it. Returns the loops over tiles and over channels."""
    *points, group, all_tiles, part, channels = s.loops(chain[-1])
    line = points[_transformed_axis(chain[-1])]
    vector, lane = s.vectorize(channels, lanes)
    s.reorder(all_tiles, group, part, vector, *(loop for loop in points if loop is not line), line, lane)
    s.unroll(line)
    for stage in chain[1:-1]:
        _transform_in(s, stage, vector, lanes)
    return all_tiles, vector
