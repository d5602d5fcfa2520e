"""Windows with wide padding: their loops visit only the taps that meet the image, and the padding is not stored.

The pixels of a register tile visit the same taps, so some of them still lie outside. Those are clamped to a border of
one pixel, which takes an address for each pixel and tap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tensorkiln.core.symbolic import Size
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.contraction import Blocking, Contraction
from tensorkiln.schedules.cpu.depthwise import DepthwiseWindow, Patch
from tensorkiln.schedules.cpu.microkernel import Tile
from tensorkiln.schedules.cpu.window_kernel import WindowKernel

_ADDRESS_CYCLES = 1


@dataclass(frozen=True)
class TapAxis:
    """A spatial axis of a window, at its typical sizes."""

    taps: int
    stride: int
    dilation: int
    before: int
    length: int
    outputs: int

    @cache  # noqa: B019 (it is a small value, and every blocking of a tile asks the same)
    def visited(self, pixels: int) -> float:
        """The share of the taps that tiles of so many pixels visit."""
        first = np.arange(0, self.outputs, pixels)
        last = np.minimum(first + pixels, self.outputs) - 1
        start = -((last * self.stride - self.before) // self.dilation)
        stop = -((first * self.stride - self.before - self.length) // self.dilation)
        return float(np.mean(stop.clip(0, self.taps) - start.clip(0, self.taps))) / self.taps


@dataclass(frozen=True)
class TapBounds:
    axes: Sequence[TapAxis]
    bounds: Sequence[tuple[Size, Size]]
    """For each of them, as formulas in the axes of the sums."""

    def visited(self, pixels: int) -> float:
        return float(np.prod([axis.visited(1) for axis in self.axes[:-1]])) * self.axes[-1].visited(pixels)

    def apply(self, s: Schedule, sums: Stage) -> Schedule:
        for axis, (start, stop) in enumerate(self.bounds):
            s.bound(sums, start, stop, axis)
        return s


@dataclass(frozen=True, kw_only=True)
class ClampedContraction(Contraction):
    name = "clamped_contraction"
    taps: TapBounds

    def arithmetic_share(self, config: Blocking) -> float:
        return super().arithmetic_share(config) * self.taps.visited(config.tile.rows)

    def _tile_cycles(self, tile: Tile) -> float:
        addresses = 1 + _ADDRESS_CYCLES / (self._left_length * tile.vectors / self.target.fma_units)
        return super()._tile_cycles(tile) * self.taps.visited(tile.rows) * addresses

    def schedule(self, config: Blocking) -> Schedule:
        return self.taps.apply(super().schedule(config), self._accumulated()[0])


@dataclass(frozen=True)
class _ClampedKernel(WindowKernel):
    bounds: TapBounds

    def tiles(self) -> Iterator[tuple[int, bool]]:
        """Addresses take longer than products, so a few pixels hide the latency."""
        return ((pixels, False) for pixels in sorted({min(n, sized(self.totals.shape[-2])) for n in (2, 4, 8)}))

    def tile_cycles(self, pixels: int, slides: bool) -> float:
        addresses = _ADDRESS_CYCLES * pixels * self.taps
        return (super().tile_cycles(pixels, slides) + addresses) * self.bounds.visited(pixels)


@dataclass(frozen=True, kw_only=True)
class ClampedDepthwise(DepthwiseWindow):
    name = "clamped_window"
    taps: TapBounds

    @cached_property
    def _kernel(self) -> WindowKernel:
        return _ClampedKernel(**vars(super()._kernel), bounds=self.taps)

    def schedule(self, config: Patch) -> Schedule:
        return self.taps.apply(super().schedule(config), self.totals)
