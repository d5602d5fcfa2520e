"""Depthwise convolutions and pools: vectors along the channels, and a tile of neighbouring pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Schedule, Tail
from tensorkiln.schedules import costs
from tensorkiln.schedules.contraction import Halo
from tensorkiln.schedules.costs import as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.moves import stage_copy
from tensorkiln.schedules.problem import Problem

_LONGEST_UNROLLED_WINDOW = 11


@dataclass(frozen=True)
class Patch:
    pixels: int
    """In a register tile, side by side."""
    band: int
    """For each task: image rows, ..."""
    tiles: int
    """... tiles along a row, ..."""
    vectors: int
    """... and vectors of channels."""


@dataclass(frozen=True)
class Channelwise(Problem[Patch]):
    """`totals[..., band, pixel, channel]`, reduced over a window of `source`."""

    family = "window"
    totals: Stage
    source: Stage
    source_is_view: bool
    filters: Tensor | None
    halo: Halo

    def configs(self) -> Iterator[Patch]:
        *_, band, width, channels = map(sized, self.totals.shape)
        # Beside the totals, a row of the window needs registers for its weights and for as many inputs.
        most = min(max(self.target.registers - 2 * self.halo.reach[1], 7), 12, width)
        for pixels in range(max(most - 3, 1), most + 1):
            tiles = list(even_blocks(blocks(width, pixels)))[:3]
            lines = even_blocks(blocks(channels, 2 * self.lanes(self.totals.dtype)))
            for rows, row_tiles, pairs in itertools.product(even_blocks(band), tiles, lines):
                yield Patch(pixels, rows, row_tiles, 2 * pairs)

    def cycles(self, config: Patch) -> float:
        *batch, band, width, channels = map(sized, self.totals.shape)
        lanes, taps = self.lanes(self.totals.dtype), math.prod(sized(extent_of(axis)) for axis in self.totals.reduced)
        vectors, images = blocks(channels, lanes), math.prod(batch)
        block_width, block_vectors = min(config.tiles * config.pixels, width), min(config.vectors, vectors)
        tasks = images * blocks(band, config.band) * blocks(width, block_width) * blocks(vectors, block_vectors)

        def tile(pixels: int) -> float:
            work = pixels * (taps + self.epilogue.operations + 1) / self.target.fma_units
            return max(work, taps * self.target.fma_latency / 2) + taps / 4 + 6

        whole, rest = divmod(width, config.pixels)
        cycles = images * band * vectors * (whole * tile(config.pixels) + (rest > 0) * tile(rest))
        positions = self.halo.positions(config.band, block_width)
        patch = positions * block_vectors * self.target.vector_bytes
        speed = 32 if patch < self.target.l1_bytes * 0.75 else 20 if patch < self.target.l2_bytes / 2 else 8
        cycles += tasks * (patch / speed + positions * (3 + 8 * (block_vectors < vectors)))
        return as_tasks(cycles + tasks * patch / costs.SHARED_BYTES_PER_CYCLE / 2, tasks)

    def schedule(self, config: Patch) -> Schedule:
        out, lanes = self.epilogue.after(self.totals), self.lanes(self.totals.dtype)
        s = Schedule(out)
        *batch, band, width, channels = s.loops(out)
        bands, in_band = s.split(band, config.band)
        tiles, pixel = s.split(width, config.pixels, Tail.PEEL if isinstance(out.shape[-2], int) else Tail.SHORTEN)
        tile_blocks, tile = s.split(tiles, config.tiles)
        vectors, lane = s.vectorize(channels, lanes)
        channel_blocks, vector = s.split(vectors, config.vectors)
        s.reorder(*batch, bands, tile_blocks, channel_blocks, in_band, tile, vector, pixel, lane)
        s.parallel(*batch, bands, tile_blocks, channel_blocks)
        s.unroll(pixel)

        loops = s.loops(self.totals)
        (*outer, pixel, channel), (*outer_taps, tap) = loops[: len(out.axes)], loops[len(out.axes) :]
        s.compute_at(self.totals, vector)
        s.round_up(pixel)
        one_vector, lane = s.vectorize(channel, lanes, Tail.SHORTEN)
        # With the taps inside the pixels, each input is loaded once and dies a window's width later.
        is_short = sized(extent_of(self.totals.reduced[-1])) <= _LONGEST_UNROLLED_WINDOW
        s.reorder(*outer, one_vector, *outer_taps, *((pixel, tap) if is_short else (tap, pixel)), lane)
        s.unroll(pixel, *[tap] * is_short)

        if not self.source_is_view:
            stage_copy(s, self.source, channel_blocks, lanes)
        if self.filters and self.filters.is_constant:
            last = len(self.filters.shape) - 1
            s.store_as(self.filters, Layout((last, *range(last)), last, lanes))
        return s
