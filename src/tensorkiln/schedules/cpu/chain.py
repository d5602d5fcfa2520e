"""A chain of layers on a large image, computed a row at a time so that what passes between them stays in cache.

A task takes a band of the last layer's rows. Each layer before it keeps a sliding window of the rows that are still
needed, so only the first rows of a band are computed twice.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.instructions import Instruction
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules.costs import SHARED_BYTES_PER_CYCLE, as_tasks, blocks, even_blocks, sized
from tensorkiln.schedules.cpu.contraction import Halo, pack_panels
from tensorkiln.schedules.cpu.microkernel import (
    Tile,
    accumulate,
    leading_tiles,
    split_columns,
    split_rows,
    terms_in,
    tiles,
)
from tensorkiln.schedules.cpu.moves import stage_copy
from tensorkiln.schedules.cpu.prefetching import Microkernel, result_streams, streams_of
from tensorkiln.schedules.cpu.window_kernel import WindowKernel
from tensorkiln.schedules.family import KernelFamily


class Layer(Protocol):
    @property
    def row_cycles(self) -> float: ...

    def schedule(self, s: Schedule, pixels: Loop, channels: Loop) -> Microkernel:
        """Tile these loops of the stage that takes its results, and compute those in them."""


@dataclass(frozen=True)
class ProductLayer:
    """A pointwise layer or a direct convolution."""

    target: Target
    lanes: int
    instruction: Instruction
    sums: Stage
    weights: Tensor
    operations: int

    def _cycles(self, tile: Tile) -> float:
        *_, pixels, channels = self.sums.shape
        return tile.cycles(self.target, pixels, channels, terms_in(self.sums), self.operations)

    @cached_property
    def _tile(self) -> Tile:
        *_, pixels, channels = self.sums.shape
        fitting = partial(tiles, rows=pixels, columns=channels, instruction=self.instruction)
        return min(leading_tiles(self.target, self.lanes, channels, fitting, self._cycles), key=self._cycles)

    @property
    def row_cycles(self) -> float:
        return self._cycles(self._tile)

    def schedule(self, s: Schedule, pixels: Loop, channels: Loop) -> Microkernel:
        row_tiles, row = split_rows(s, pixels, self.sums.shape[-2], self._tile)
        panels, vector, lane = split_columns(s, channels, self._tile)
        s.reorder(row_tiles, panels, row, vector, lane)
        passes, terms = accumulate(s, self.sums, panels, self._tile)
        pack_panels(s, self.weights, len(self.sums.reduced), self._tile)
        panel, count = (
            channels.stage.axes[-1] // self._tile.columns,
            blocks(sized(self.sums.shape[-1]), self._tile.columns),
        )
        return Microkernel(panels, passes, terms_in(self.sums) // terms, self._tile.rows, panel, count)


@dataclass(frozen=True)
class WindowLayer:
    """A depthwise convolution or a pool."""

    kernel: WindowKernel

    @cached_property
    def _tile(self) -> tuple[int, bool]:
        return min(self.kernel.tiles(), key=lambda tile: self.kernel.row_cycles(*tile))

    @property
    def row_cycles(self) -> float:
        return self.kernel.row_cycles(*self._tile) * blocks(sized(self.kernel.totals.shape[-1]), self.kernel.lanes)

    def schedule(self, s: Schedule, pixels: Loop, channels: Loop) -> Microkernel:
        count, slides = self._tile
        row_tiles, pixel = s.split(pixels, count, Tail.PEEL)
        vectors, lane = s.vectorize(channels, self.kernel.lanes)
        s.reorder(row_tiles, vectors, pixel, lane)
        s.unroll(pixel)
        passes = self.kernel.accumulate(s, vectors, slides)
        (*_, length), lanes = self.kernel.totals.shape, self.kernel.lanes
        rows = sized(extent_of(self.kernel.totals.reduced[0]))
        return Microkernel(vectors, passes, rows, count, channels.stage.axes[-1] // lanes, blocks(sized(length), lanes))


@dataclass(frozen=True)
class Link:
    layer: Layer
    halo: Halo
    source: Stage
    """What it reads, padded. That of each but the first holds the results of the layer before."""


@dataclass(frozen=True)
class Band:
    band: int
    """Rows of the result in a task."""


@dataclass(frozen=True)
class Chain(KernelFamily[Band]):
    """`sums[image, height, pixel, channel]` are the last layer's."""

    name = "chain"
    sums: Stage
    links: Sequence[Link]
    source_is_view: bool

    def configs(self) -> Iterator[Band]:
        return map(Band, even_blocks(sized(self.sums.shape[1])))

    def cycles(self, config: Band) -> float:
        images, height = map(sized, self.sums.shape[:2])
        whole, rest = divmod(height, config.band)
        work = whole * self._band_cycles(config.band) + (self._band_cycles(rest) if rest else 0)
        return as_tasks(images * work, images * blocks(height, config.band))

    def _band_cycles(self, rows: int) -> float:
        cycles, source = 0.0, self.links[0].source
        for link in reversed(self.links):
            cycles += rows * link.layer.row_cycles
            rows = link.halo.height(rows)
        row_bytes = math.prod(map(sized, source.shape[2:])) * source.dtype.bytes
        return cycles + rows * row_bytes / SHARED_BYTES_PER_CYCLE

    def schedule(self, config: Band) -> Schedule:
        s = Schedule(out := self.epilogue.after(self.sums))
        image, height, pixels, channels = s.loops(out)
        bands, row = s.split(height, config.band)
        s.parallel(image, bands)
        microkernels: list[Microkernel] = []
        for link in reversed(self.links):
            microkernels.insert(0, link.layer.schedule(s, pixels, channels))
            if link is not self.links[0]:
                *_, pixels, channels = s.loops(link.source)
                s.compute_at(link.source, row)
                s.partition(link.source)
            elif not self.source_is_view:
                stage_copy(s, link.source, row, self.lanes(link.source.dtype), isinstance(link.layer, ProductLayer))
            if link.source in s.placements:
                s.store_at(link.source, bands)
        self._prefetch_rows(s, microkernels)
        return s

    def _prefetch_rows(self, s: Schedule, microkernels: Sequence[Microkernel]) -> None:
        """The layer that takes longest fetches what the first will read for its next row, and the last will write."""
        strides = [link.halo.strides for link in self.links]
        heights = itertools.accumulate((down for down, _ in strides[:0:-1]), operator.mul, initial=1)
        work = [link.layer.row_cycles * rows for link, rows in zip(self.links, reversed(list(heights)), strict=True)]
        host = work.index(max(work))
        microkernel, (down, across), (up, back) = (
            microkernels[host],
            _joined(strides[: host + 1]),
            _joined(strides[host + 1 :]),
        )
        image, height, pixel, _ = microkernel.call.stage.axes
        reach = 1
        for link in reversed(self.links[: host + 1]):
            reach = link.halo.height(reach)

        def read(step: Size, line: Size) -> Shape:
            return image, height * down + max(reach, down) + line, (pixel + step) * across

        def written(step: Size, line: Size) -> Shape:
            return image, height // up + 1, (pixel + step) // back

        axes = self.sums.axes
        microkernel.fetch(s, streams_of(self.links[0].source, self.target), down, across, read)
        microkernel.fetch(s, result_streams(self.epilogue, self.sums.dtype, axes, axes, self.target), 1, 1, written)


def _joined(strides: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return math.prod(down for down, _ in strides), math.prod(across for _, across in strides)
