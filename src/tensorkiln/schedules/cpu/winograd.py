"""Winograd convolution: transform a block of tiles, multiply at every point, and transform back, all in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.core.symbolic import Shape, symbols_of
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.expr import Case
from tensorkiln.kernel.instructions import Instruction
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.costs import as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.contraction import Staging, constants_behind, prefetch_next_panel
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate, split_columns, split_rows, tiles
from tensorkiln.schedules.cpu.moves import spread, stage_copy
from tensorkiln.schedules.family import KernelFamily

_CACHE_LINE_ELEMENTS = 16
_CYCLES_PER_TRANSFORMED_VECTOR = 2.6
"""For each axis of six points: a load, two or three operations and a store."""
_CYCLES_PER_FURTHER_POINT = 0.2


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
    stored_first: Stage | None
    """The input, if it costs too much to compute again for each tile that it is in."""

    @cached_property
    def _extents(self) -> tuple[int, int, int, int]:
        *points, count, outputs = map(sized, self.sums.shape)
        return math.prod(points), count, sized(self.inputs[0].shape[-1]), outputs

    def arithmetic_share(self, config: WinogradBlocking) -> float:
        return self._extents[0] * self._extents[1] / self.direct_products * self.instruction.slots_per_product

    def _tile_cycles(self, tile: Tile) -> float:
        points, _, inputs, _ = self._extents
        return points * tile.cycles(self.target, self.sums.shape[-2], self.sums.shape[-1], inputs, 0)

    def configs(self) -> Iterator[WinogradBlocking]:
        _, count, _, outputs = self._extents
        points = tuple(map(sized, self.sums.shape[:-2]))
        fitting = tiles(self.target, self.lanes(self.sums.dtype), count, outputs, self.instruction)
        for tile in sorted(fitting, key=self._tile_cycles)[:3]:
            row_tiles, panels = blocks(count, tile.rows), blocks(outputs, tile.columns)
            heights = sorted({*(n for n in even_blocks(row_tiles) if n <= 12), *range(1, min(row_tiles, 4) + 1)})
            for height, width in itertools.product(heights, even_blocks(panels)):
                for at_once, staging in itertools.product({1, min(width, 4)}, (Staging.TASK, Staging.STEP)):
                    yield WinogradBlocking(points, tile, height, width, at_once, staging)

    def cycles(self, config: WinogradBlocking) -> float:
        points, count, inputs, outputs = self._extents
        tile, width, l2 = config.tile, self.sums.dtype.bytes, self.target.l2_bytes * 0.7
        block = min(config.row_tiles * tile.rows, count)
        row_blocks, panels = blocks(count, block), blocks(outputs, tile.columns)
        column_blocks = blocks(panels, config.panels)
        per_axis = _CYCLES_PER_TRANSFORMED_VECTOR + _CYCLES_PER_FURTHER_POINT * (max(config.points) - 6)
        per_vector = per_axis * (len(self.inputs) - 1)
        forward = count * points * blocks(inputs, tile.lanes) * per_vector
        pixels = math.prod(map(sized, self.outputs[-1].shape[:-1]))
        back = blocks(outputs, tile.lanes) * (
            count * points * per_vector * 0.7 + pixels * (1 + self.epilogue.operations)
        )
        back += pixels * blocks(panels, config.panels_at_once) * (config.panels_at_once < panels)

        products = self._tile_cycles(tile)
        weights, spectrum = points * inputs * panels * tile.columns * width, points * block * inputs * width
        held = spectrum + points * block * config.panels_at_once * tile.columns * width
        far = weights * (row_blocks - 1) * (weights + held > l2) + spectrum * row_blocks * panels * (held > l2)
        # The first pass over the weights comes from memory, and only the products of that pass can hide it.
        cold = weights / costs.MEMORY_BYTES_PER_CYCLE
        cycles = (
            products + max(cold - 0.8 * products / row_blocks, 0.2 * cold) + 0.4 * far / costs.SHARED_BYTES_PER_CYCLE
        )
        if config.staging == Staging.TASK:
            return as_tasks(cycles + forward * column_blocks + back, row_blocks * column_blocks)
        moved = spectrum * row_blocks * (1 + min(column_blocks, 2)) / costs.SHARED_BYTES_PER_CYCLE
        return as_tasks(cycles + forward + back + 1.5 * moved, row_blocks * column_blocks) + costs.STEP_CYCLES

    def schedule(self, config: WinogradBlocking) -> Schedule:
        tile, out = config.tile, self.epilogue.after(self.outputs[-1], self.position, self.margins)
        s = Schedule(out)
        *pixel, all_tiles, channels = s.loops(out)
        row_blocks, in_block = s.split(all_tiles, config.row_tiles * tile.rows, self._block_tail(config))
        groups, in_group = s.split(channels, config.panels_at_once * tile.columns, Tail.PEEL)
        column_blocks, group = s.split(groups, blocks(config.panels, config.panels_at_once))
        vector, lane = s.vectorize(in_group, tile.lanes)
        s.reorder(row_blocks, column_blocks, group, in_block, vector, *pixel, lane)
        s.parallel(row_blocks, column_blocks)
        s.unroll(pixel[-1])
        for stage in self.outputs[1:]:
            _transform_in(s, stage, pixel[-2] if stage is self.outputs[-1] and len(pixel) > 1 else vector, tile.lanes)

        self._schedule_products(s, group, config)
        spectrum, rank = self.inputs[-1], len(out.axes)
        s.specialize(_transform_chain(s, self.inputs, tile.lanes))
        # Without the extra line, the points of a tile would all fall into a few cache sets.
        s.store_as(spectrum, Layout(tuple(range(rank)), skew=(rank - 3, _CACHE_LINE_ELEMENTS)))
        if config.staging == Staging.TASK:
            s.compute_at(spectrum, column_blocks)
        else:
            s.compute_root(spectrum)
            spread(
                s,
                [(s.loops(spectrum)[0], spectrum.shape[-2])],
                4 * self._extents[0] * blocks(self._extents[2], tile.lanes),
            )
        if self.stored_first:
            stage_copy(s, self.stored_first, None, tile.lanes)
        self._schedule_filters(s, tile)
        return s

    def _block_tail(self, config: WinogradBlocking) -> Tail:
        """Only a block of constant length can give its last register tile a size of its own."""
        return Tail.PEEL if config.tile.peels_rows(self.sums.shape[-2]) else Tail.SHORTEN

    def _schedule_products(self, s: Schedule, at: Loop, config: WinogradBlocking) -> None:
        products, tile = self.outputs[0], config.tile
        *points, rows, columns = s.loops(products)
        row_tiles, row = split_rows(s, rows, products.shape[-2], tile)
        panels, vector, lane = split_columns(s, columns, tile)
        s.reorder(panels, *points, row_tiles, row, vector, lane)
        s.compute_at(products, at)
        last = len(products.axes) - 1
        s.store_as(
            products, Layout((last - 1, last, *range(last - 1)), last, tile.lanes, (last - 1, _CACHE_LINE_ELEMENTS))
        )
        passes, terms = accumulate(s, self.sums, row_tiles, tile)
        prefetch_next_panel(s, self.filters[-1], points[-1], passes, terms * tile.columns, config.row_tiles)

    def _schedule_filters(self, s: Schedule, tile: Tile) -> None:
        """A step of its own, which the planner moves to the opening of the model: the file keeps the small filters."""
        response, last = self.filters[-1], len(self.filters[-1].axes) - 1
        *points, inputs, outputs = s.loops(response)
        panels, within = s.split(outputs, tile.columns, Tail.PEEL)
        vector, lane = s.vectorize(within, tile.lanes)
        line = points[_transformed_axis(response)]
        s.reorder(panels, inputs, vector, *(loop for loop in points if loop is not line), line, lane)
        s.parallel(panels)
        s.unroll(line)
        for stage in self.filters[1:-1]:
            _transform_in(s, stage, vector, tile.lanes)
        s.compute_root(response)
        s.store_as(response, Layout((last, *range(last)), last, tile.columns, (last - 2, _CACHE_LINE_ELEMENTS)))
        (filters,) = constants_behind(self.filters[0])
        s.store_as(filters, Layout((0, last + 1, last, *range(1, last)), last + 1, tile.columns))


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


def _transform_chain(s: Schedule, chain: Sequence[Stage], lanes: int) -> Loop:
    """Order the last stage tile by tile, with the others inside it. Returns the loop over a tile's channels."""
    *points, all_tiles, channels = s.loops(chain[-1])
    line = points[_transformed_axis(chain[-1])]
    vector, lane = s.vectorize(channels, lanes)
    s.reorder(all_tiles, vector, *(loop for loop in points if loop is not line), line, lane)
    s.unroll(line)
    for stage in chain[1:-1]:
        _transform_in(s, stage, vector, lanes)
    return vector
