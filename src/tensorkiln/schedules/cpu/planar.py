"""Depthwise convolutions and pools of images that lie channel by channel: vectors along the rows of each plane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.algorithm import Stage, extent_of
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Schedule, Tail
from tensorkiln.schedules.costs import PART_ROW_CYCLES, TASK_WORK_CYCLES, as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.contraction import Halo
from tensorkiln.schedules.cpu.depthwise import Orders
from tensorkiln.schedules.cpu.window_kernel import LONGEST_UNROLLED_WINDOW
from tensorkiln.schedules.family import KernelFamily
from tensorkiln.schedules.vectors import unrolled_vectors

_ROW_CYCLES = 12
"""For the ends of a row, in the copy and in the result."""
_NARROW = 32
"""A width that a symbolic one may well have, whatever its typical size."""


@dataclass(frozen=True)
class Strip:
    vectors: int
    """Side by side in a register tile."""
    band: int
    """For each task: rows of the image, ..."""
    planes: int
    """... and channels."""


@dataclass(frozen=True)
class PlanarWindow(KernelFamily[Strip]):
    """`totals[..., height, pixel, channel]`, reduced over a window of `source`."""

    name = "planar_window"
    totals: Stage
    source: Stage
    halo: Halo
    orders: Orders

    def configs(self) -> Iterator[Strip]:
        *_, height, width, channels = map(sized, self.totals.shape)
        count = blocks(width, self.lanes(self.totals.dtype))
        widths = {min(count, n) for n in (2, 4)} if isinstance(self.totals.shape[-2], int) else {2}
        return itertools.starmap(Strip, itertools.product(sorted(widths), even_blocks(height), even_blocks(channels)))

    def cycles(self, config: Strip) -> float:
        *batch, height, width, channels = map(sized, self.totals.shape)
        lanes, taps = self.lanes(self.totals.dtype), math.prod(sized(extent_of(axis)) for axis in self.totals.reduced)
        # Most loads straddle two cache lines, and a strided one takes as many loads as its stride.
        each_tap = max(
            2 * self.halo.strides[1] / self.target.loads_per_cycle, self.target.fma_latency / config.vectors / 2
        )
        row = blocks(width, lanes) * (taps * each_tap + 2 + self.epilogue.operations) + _ROW_CYCLES
        patch = self.halo.positions(config.band, width)
        copy = patch * 3 / lanes + self.halo.height(config.band) * _ROW_CYCLES
        caches = self.target.l1_bytes * 0.7, self.target.l2_bytes / 4
        copy *= 1 + sum(patch * self.source.dtype.bytes > room for room in caches)
        bands = math.prod(batch) * blocks(height, config.band)
        work = channels * (math.prod(batch) * height * row + bands * copy) + self.orders.cycles_along(-2)
        if not isinstance(self.totals.shape[-2], int) and width > 2 * _NARROW:
            # On a narrow image a band is a few lines of memory, and in another plane the prefetcher starts afresh.
            work += channels * bands * width / _NARROW * PART_ROW_CYCLES * (1 + (config.planes > 1))
        tasks = bands * blocks(channels, config.planes)
        return as_tasks(work * (1 + 0.01 * (work > 4 * TASK_WORK_CYCLES * tasks)), tasks)

    def schedule(self, config: Strip) -> Schedule:
        out, lanes = self.epilogue.after(self.totals), self.lanes(self.totals.dtype)
        s = Schedule(out)
        *batch, height, width, channels = s.loops(out)
        bands, in_band = s.split(height, config.band)
        channel_blocks, plane = s.split(channels, config.planes)
        row_tiles, pixels = s.split(width, config.vectors * lanes, Tail.PEEL)
        s.reorder(*batch, channel_blocks, bands, plane, in_band, row_tiles, *unrolled_vectors(s, pixels, lanes))
        s.parallel(*batch, channel_blocks, bands)

        rank, loops = len(out.axes), s.loops(self.totals)
        (*outer, pixel, channel), taps = loops[:rank], loops[rank:]
        s.compute_at(self.totals, row_tiles)
        s.reorder(*outer, channel, *taps, *unrolled_vectors(s, pixel, lanes))
        if sized(extent_of(self.totals.reduced[-1])) <= LONGEST_UNROLLED_WINDOW:
            s.unroll(taps[-1])

        *outer, pixel, channel = s.loops(self.source)
        s.reorder(*outer, channel, *s.vectorize(pixel, lanes))
        s.compute_at(self.source, plane)
        s.partition(self.source)
        for stage in (self.totals, self.source):
            s.store_as(stage, Layout((rank - 1, *range(rank - 1))))
        return s
