"""Matrix products (GEMM and GEMV) and direct convolutions: a microkernel over panels of the right operand.

A convolution is an implicit GEMM. There is no im2col buffer: the microkernel reads its rows from the padded image.
A band is the consecutive rows of the image that one task computes. A matrix product has an image of height 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from tensorkiln.core.dtypes import F32, DType
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, at_most, ceil_div, index, maximum
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, define, extent_of, reads, tensors_behind
from tensorkiln.kernel.instructions import Instruction
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.microkernel import (
    Tile,
    accumulate,
    in_two_levels,
    leading_tiles,
    split_columns,
    split_rows,
    tiles,
)
from tensorkiln.schedules.cpu.moves import spread, stage_copy
from tensorkiln.schedules.cpu.prefetching import Microkernel, result_streams, streams_of
from tensorkiln.schedules.family import KernelFamily, Specialization
from tensorkiln.schedules.vectors import unrolled_vectors

_TILES_AHEAD = 4
_ONE_ROW_VECTORS, _ONE_ROW_COLUMNS = 8, 64
_SEQUENCE_ROWS = 512
_ONE_ROW_TASK_BYTES = 16 << 10
_UNPACKING_CYCLES = 2
"""For a vector of weights: two shifts, a conversion and a product."""
_UNPACKING_REGISTERS = 3
"""For integer weights: two masks, and a word whose second half is still to be used."""
FLUSH_OPERATIONS = 5
"""For each accumulator after a block: a conversion and two products, with the stores and the loop's end."""


class Staging(StrEnum):
    """Where the left operand is computed."""

    IN_PLACE = "none"
    TASK = "task"
    STEP = "step"


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    whole_image: bool
    """The rows run through all of an image's pixels."""
    band: int
    """For each task: rows of the image, ..."""
    row_tiles: int
    """... tiles along the rows, ..."""
    panels: int
    """... and panels of columns."""
    rows_outside: bool
    """A task finishes a row of tiles before the next, instead of a panel before the next."""
    staging: Staging


@dataclass(frozen=True)
class Halo:
    """For the height and the rows: the stride through the left operand, and how far each position reads."""

    strides: tuple[int, int] = (1, 1)
    reach: tuple[int, int] = (1, 1)
    row_length: int | None = None
    """If the rows run through a whole image, its width."""
    most: tuple[float, float] = (math.inf, math.inf)
    """The height and the width of a left operand whose reads are clamped to it."""

    def height(self, band: int) -> int:
        """How many rows of the image a band reads."""
        return self._read(0, band)

    def _read(self, axis: int, positions: int) -> int:
        return int(min((positions - 1) * self.strides[axis] + self.reach[axis], self.most[axis]))

    def positions(self, band: int, rows: int) -> int:
        """How many positions of the left operand a block reads."""
        if self.row_length:
            band, rows = blocks(rows, self.row_length) + (rows % self.row_length > 0), self.row_length
        return self._read(0, band) * self._read(1, rows)


@dataclass(frozen=True)
class Contraction(KernelFamily[Blocking]):
    """`sums[..., height, row, column]`, where only `right` varies along the columns, which are its last axis."""

    name = "contraction"
    instruction: Instruction
    sums: Stage
    """Each term is the instruction's product of the operands, and then perhaps times the scales of their blocks."""
    position: Shape
    """Where an element of `sums` is in the operator's result."""
    left: Stage
    left_is_view: bool
    right: Tensor
    halo: Halo = Halo()
    packed: tuple[Tensor, ...] = ()
    """The constants that `right` and its scales are formulas of, if those are to stay as small as they are."""

    @cached_property
    def _extents(self) -> tuple[int, int, Size, Size, int]:
        *batch, height, rows, columns = self.sums.shape
        depth = math.prod(sized(extent_of(axis)) for axis in self.sums.reduced)
        return math.prod(map(sized, batch)), sized(height), rows, columns, depth

    @property
    def _left_length(self) -> int:
        """The elements that a column meets at each position of the left operand."""
        return sized(self.left.shape[-1] if self._has_scales else extent_of(self.sums.reduced[-1]))

    @cached_property
    def _outer_sums(self) -> Stage:
        return in_two_levels(self.sums)

    @property
    def _has_scales(self) -> bool:
        return self._outer_sums is not self.sums

    def arithmetic_share(self, config: Blocking) -> float:
        return self.instruction.slots_per_product

    @property
    def _picks_matrices(self) -> bool:
        """Then the data decides which weights are read, and a prefetch would not know where they are."""
        return bool(self.packed) and len(self.packed[0].shape) > 2

    def _tile_cycles(self, tile: Tile) -> float:
        batch, height, rows, columns, depth = self._extents
        flushes = math.prod(sized(extent_of(axis)) for axis in self._outer_sums.reduced) * self._has_scales
        finishing = self.epilogue.operations + flushes * FLUSH_OPERATIONS
        return batch * height * tile.cycles(self.target, rows, columns, depth, finishing)

    def _tiles(self, target: Target, lanes: int) -> Iterator[Tile]:
        *_, rows, columns, _ = self._extents
        instruction, levels = self.instruction, 1
        if self.packed and self._has_scales:
            # Its blocks are short, so flushing to memory costs a tenth. With 16 registers, a small tile costs more.
            instruction = replace(instruction, temporaries=instruction.temporaries + _UNPACKING_REGISTERS)
            levels = 2 if self.target.registers >= 32 and instruction.slots == 1 else 1
        return tiles(target, lanes, rows, columns, instruction, levels)

    def configs(self) -> Iterator[Blocking]:
        _, height, rows, columns, _ = self._extents
        stagings = [Staging.IN_PLACE] if self.left_is_view else [Staging.TASK, Staging.STEP]
        for tile in leading_tiles(self.target, self.lanes(self.left.dtype), columns, self._tiles, self._tile_cycles):
            row_tiles = list(even_blocks(blocks(sized(rows), tile.rows)))
            bands = list(even_blocks(height)) if self.halo.reach[0] > 1 else [1]
            panels = even_blocks(blocks(sized(columns), tile.columns))
            for choice in itertools.product(bands, row_tiles[: 3 if len(bands) > 1 else None], panels, stagings):
                for rows_outside in (False, True)[: 1 + (choice[2] > 1)]:
                    yield Blocking(tile, self.halo.row_length is not None, *choice[:3], rows_outside, choice[3])

    def cycles(self, config: Blocking) -> float:
        batch, height, symbolic_rows, symbolic_columns, depth = self._extents
        rows, columns, tile, width = sized(symbolic_rows), sized(symbolic_columns), config.tile, self.left.dtype.bytes
        block_rows, panels = min(config.row_tiles * tile.rows, rows), blocks(columns, tile.columns)
        row_blocks = batch * blocks(height, config.band) * blocks(rows, block_rows)
        row_tiles, column_blocks = batch * height * blocks(rows, tile.rows), blocks(panels, config.panels)
        left = self.halo.positions(config.band, block_rows) * self._left_length * width
        panel, l1, l2 = depth * tile.columns * width, self.target.l1_bytes * 0.75, self.target.l2_bytes * 0.6

        # Consecutive tasks of a thread share their rows, so the left block stays in L2 if it fits.
        if config.rows_outside:
            near = row_tiles * panels * panel * (config.panels * panel > l1)
            far = left * row_blocks * (column_blocks if left > l2 else 1)
            far += panels * panel * (row_tiles if config.panels * panel > l2 else row_blocks * (panels * panel > l2))
        else:
            near = panels * (left * row_blocks * (left + panel > l1) + row_tiles * panel * (panel > l1))
            far = left * row_blocks * (panels if left + 2 * panel > l2 else 1)
            far += panels * panel * row_blocks * (panels * panel + left > l2)
        cycles = (
            self._tile_cycles(tile) + 0.03 * near / costs.L2_BYTES_PER_CYCLE + 0.25 * far / costs.SHARED_BYTES_PER_CYCLE
        )
        if self.packed and not self._has_scales:
            repeats = row_blocks if self._unpacks_panels(config) else row_tiles
            cycles += repeats * panels * depth * tile.vectors * _UNPACKING_CYCLES
        # The output is written a few lines at a time, which the hardware prefetcher does not follow.
        run = tile.columns * (config.panels if config.rows_outside else 1) * width
        cycles += batch * height * rows * blocks(columns * width, run) * 6 * (run < columns * width)
        if config.rows_outside:  # Nothing fetches the weights ahead of their first use.
            cycles += 0.3 * panels * panel / costs.MEMORY_BYTES_PER_CYCLE
        if config.staging == Staging.TASK and self.halo.reach[0] > 1 and not config.whole_image and block_rows < rows:
            cycles += row_blocks * column_blocks * self.halo.height(config.band) * costs.PART_ROW_CYCLES
        if config.staging != Staging.IN_PLACE:
            cycles += self._staging_cycles(config, left * row_blocks, column_blocks)
        return as_tasks(cycles, row_blocks * column_blocks)

    def staged_bytes(self, config: Blocking) -> int:
        batch, height, rows, _, depth = self._extents
        positions = {
            Staging.IN_PLACE: 0,
            Staging.TASK: self.halo.positions(config.band, min(config.row_tiles * config.tile.rows, sized(rows))),
            Staging.STEP: batch * self.halo.positions(height, sized(rows)),
        }
        panel = depth * config.tile.columns * self._unpacks_panels(config)
        return (positions[config.staging] * self._left_length + panel) * self.left.dtype.bytes

    def _staging_cycles(self, config: Blocking, bytes_in_blocks: int, column_blocks: int) -> float:
        if config.staging == Staging.TASK:
            return 2 * bytes_in_blocks * column_blocks / costs.L2_BYTES_PER_CYCLE
        batch, height, rows, *_ = self._extents
        whole = batch * self.halo.positions(height, sized(rows)) * self._left_length * self.left.dtype.bytes
        # Each core reads what the others wrote, and the next run takes those lines back.
        return costs.STEP_CYCLES + 4 * whole / costs.SHARED_BYTES_PER_CYCLE

    def schedule(self, config: Blocking) -> Schedule:
        tile, (sums, result) = config.tile, self._accumulated()
        out = self.epilogue.after(result, self.position)
        s = Schedule(out)
        *batch, height, rows, columns = s.loops(out)
        bands, in_band = s.split(height, config.band)
        row_tiles, row = split_rows(s, rows, out.shape[-2], tile)
        row_blocks, row_tile = s.split(row_tiles, config.row_tiles)
        panels, vector, lane = split_columns(s, columns, tile)
        column_blocks, panel = s.split(panels, config.panels)
        within = (in_band, row_tile, panel) if config.rows_outside else (panel, in_band, row_tile)
        s.reorder(*batch, bands, row_blocks, column_blocks, *within, row, vector, lane)
        s.parallel(*batch, bands, row_blocks, column_blocks)

        passes, terms = accumulate(s, sums, within[-1], tile, most_terms=8 if self.packed else 4)
        if config.staging != Staging.IN_PLACE:
            self._stage_left(s, column_blocks if config.staging == Staging.TASK else None, tile)
        self._lay_out_right(s, tile)
        if self._unpacks_panels(config):
            assert isinstance(self.right, Stage)
            *_, depth, columns = s.loops(self.right)
            s.unroll(s.split(depth, 8, Tail.PEEL)[1])
            unrolled_vectors(s, columns, tile.lanes)
            s.compute_at(self.right, panel)
        elif not (config.rows_outside or self._picks_matrices):
            fetched, each_pass = self.right, terms * tile.columns
            if self.packed:
                fetched = self.packed[0]
                each_pass = each_pass * sized(fetched.shape[-2]) // self._extents[-1]
            each_pass *= self.left.dtype.bytes // self.right.dtype.bytes  # A term may take several words.
            prefetch_next_panel(s, fetched, panel, passes, each_pass, config.band * config.row_tiles)
        calls = blocks(sized(out.shape[-1]), tile.columns)
        microkernel = Microkernel(
            within[-1], passes, self._extents[-1] // terms, tile.rows, out.axes[-1] // tile.columns, calls
        )
        self._prefetch_pixels(s, microkernel, result.dtype, config)
        return s

    def _prefetch_pixels(self, s: Schedule, microkernel: Microkernel, dtype: DType, config: Blocking) -> None:
        """Each tile fetches the pixels at its own place in the next block."""
        *batch, height, row, _ = self.sums.axes
        *_, rows, columns = self.sums.shape
        block = config.row_tiles * config.tile.rows
        following, count = row // block + 1, maximum(ceil_div(rows, block), 1)
        start = (height + following // count * config.band, following % count * block + row % block)
        if config.staging == Staging.IN_PLACE and microkernel.count <= (config.panels if config.rows_outside else 1):
            # Each tile is finished before the next starts, so the fetches need not run a whole block ahead.
            block = _TILES_AHEAD * config.tile.rows
            start = (height, row + block)
        held = self.halo.positions(config.band, block) * self._left_length + config.band * block * sized(columns)
        if held * self.left.dtype.bytes > self.target.l2_bytes / 2 or self._picks_matrices:
            return

        def corner(pixel: Size, line: Size) -> Shape:
            return (line, *batch, start[0], start[1] + pixel)

        line = index("line", 1 if config.whole_image else self.halo.strides[0])
        results = result_streams(self.epilogue, dtype, (line, *self.sums.axes), self.position, self.target)
        microkernel.fetch(s, results, 1, 1, corner)
        if config.staging != Staging.STEP:
            microkernel.fetch(s, streams_of(self._new_pixels(line), self.target), sized(extent_of(line)), 1, corner)

    def _new_pixels(self, line: Symbol) -> Stage:
        """Those of the left operand that no earlier position reads, `[line, ..., height, row, channel]`."""
        read = next(each for each in reads(self.sums.body) if each.tensor is self.left)
        *outer, pixel, first = map(Substitution(dict.fromkeys(self.sums.reduced, 0)), read.indices)
        if self.halo.reach[0] > 1:
            outer[-1] += max(self.halo.reach[0] - self.halo.strides[0], 0) + line
        channel = index("channel", self._left_length)
        return define("new", (line, *self.sums.axes[:-1], channel), self.left[*outer, pixel, first + channel])

    def _accumulated(self) -> tuple[Stage, Stage]:
        """The microkernel's stage, and the one through which the epilogue reads that."""
        return self._outer_sums, self._outer_sums

    def _stage_left(self, s: Schedule, task: Loop | None, tile: Tile) -> None:
        is_ungrouped = self._left_length == self.left.shape[-1]
        stage_copy(s, self.left, task, self.lanes(self.left.dtype), any_order=True, whole_pixels=is_ungrouped)

    def _lay_out_right(self, s: Schedule, tile: Tile) -> None:
        for tensor in self.packed:
            pack_panels(s, tensor, 1, tile)
        if not self.packed:
            pack_weights(s, self.right, len(self.sums.reduced), tile)

    def _unpacks_panels(self, config: Blocking) -> bool:
        """Into scratch, if several tiles will use them as floats. Otherwise each tile unpacks in its registers."""
        return bool(self.packed) and not self._has_scales and config.row_tiles > 1 and not config.rows_outside

    @property
    def may_have_one_row(self) -> bool:
        """Whether it is a layer whose rows are left open, and whose idle rows would show."""
        *_, columns, depth = self._extents
        rows, weight_bytes = self.sums.shape[-2], depth * sized(columns) * self.left.dtype.bytes
        is_one_matrix = len(self.right.shape) == len(self.sums.reduced) + 1
        has_weights = bool(self.packed) or (self.right.is_constant and is_one_matrix)
        # The rows of an image's pointwise layer are a product of sizes, and are hardly ever one.
        least = self.target.l1_bytes if sized(rows) <= _SEQUENCE_ROWS else self.target.l2_bytes
        # A small layer needs no code for one row, unless that is what it typically has.
        is_large = bool(self.packed) or weight_bytes >= least or sized(rows) == 1
        return has_weights and is_large and not isinstance(rows, int) and not at_most(2, rows)

    def specialization(self, config: Blocking) -> Specialization | None:
        """A decoder's prefill has many rows. Each later token has one: a GEMV, which only waits for the weights.

        A tile that is one row by several narrow panels has four of their cache lines on the way at once. Wider panels
        are read a tenth faster as one stream, and those of int8 or int4, which are short, a quarter faster.
        """
        rows = self.sums.shape[-2]
        if not self.may_have_one_row or config.tile.rows == 1:
            return None
        staging = Staging.IN_PLACE if config.staging == Staging.IN_PLACE else Staging.TASK
        together, in_turn = (
            max(min(_ONE_ROW_VECTORS // config.tile.vectors, _ONE_ROW_COLUMNS // config.tile.columns), 1),
            1,
        )
        if self.packed and self._has_scales:
            panel_bytes = sized(self.packed[0].shape[-2]) * config.tile.columns * self.packed[0].dtype.bytes
            together, in_turn = 1, blocks(_ONE_ROW_TASK_BYTES, panel_bytes)
        tile = Tile(1, config.tile.vectors * together, config.tile.lanes)
        s = self.schedule(replace(config, tile=tile, row_tiles=1, panels=in_turn, rows_outside=True, staging=staging))
        self._lay_out_right(s, config.tile)
        return Specialization(1 - rows, s)


def constants_behind(tensor: Tensor) -> list[Tensor]:
    return [each for each in tensors_behind(tensor) if each.is_constant]


def pack_panels(s: Schedule, right: Tensor, depth_axes: int, tile: Tile) -> None:
    """Lay `[..., *depth, columns]` out so that a tile reads it in one run: at compile time, or in a step before."""
    last = len(right.shape) - 1
    first = last - depth_axes
    s.store_as(right, Layout((*range(first), last, *range(first, last)), last, tile.columns))
    if isinstance(right, Stage):
        *outer, columns = s.loops(right)
        panels, within = s.split(columns, tile.columns, Tail.PEEL)
        vectors, lane = unrolled_vectors(s, within, tile.lanes)
        inner = [*outer[first:], vectors, lane]
        if tile.lanes > 1 and right.dtype == F32 and Access(right).stride(right.axes[-2]) == 1:
            inner[-3], row = s.transpose(outer[-1], tile.lanes)
            inner.insert(-1, row)
        s.reorder(*outer[:first], panels, *inner)
        s.compute_root(right)
        extents = (*right.shape[:first], (right.shape[-1] + tile.columns - 1) // tile.columns)
        depth = math.prod(map(sized, right.shape[first:last]))
        spread(s, list(zip((*outer[:first], panels), extents, strict=True)), 2 * depth * tile.vectors)


def pack_weights(s: Schedule, right: Tensor, depth_axes: int, tile: Tile) -> None:
    """With the constants that it is made from, which another tier may read as they are."""
    sources = right.sources if isinstance(right, Stage) else []
    for tensor in (right, *(x for x in sources if x.is_constant and len(x.shape) == len(right.shape))):
        pack_panels(s, tensor, depth_axes, tile)


def prefetch_next_panel(s: Schedule, right: Tensor, panel: Loop, passes: Loop, read_each_pass: int, tiles: int) -> None:
    """Weights come from memory, and a panel's first tile would wait for them. So fetch the next during all `tiles`."""
    s.prefetch(right, panel, passes, min(blocks(read_each_pass * right.dtype.bytes, tiles), 64))
