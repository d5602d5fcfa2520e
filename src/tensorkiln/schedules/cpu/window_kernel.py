"""The microkernel of depthwise convolutions and pools: one vector of channels, for a tile of neighbouring pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules.costs import blocks, sized, whole_and_rest

LONGEST_UNROLLED_WINDOW = 11


@dataclass(frozen=True)
class WindowKernel:
    """`totals[..., pixel, channel]`, reduced over a window that moves by `stride` along the pixels."""

    target: Target
    lanes: int
    totals: Stage
    filters: Tensor | None
    stride: int
    operations: int
    """Those of the epilogue."""

    @property
    def _width(self) -> int:
        return sized(extent_of(self.totals.reduced[-1]))

    @property
    def taps(self) -> int:
        return math.prod(sized(extent_of(axis)) for axis in self.totals.reduced)

    def tiles(self) -> Iterator[tuple[int, bool]]:
        """The pixels, and whether a row of the window stays in registers while it slides over them."""
        width, registers = self.totals.shape[-2], self.target.registers
        for slides, room in ((True, registers - 2 * self._width + 1), (False, min(registers - 2, 16))):
            if room >= 6 and (self._width <= LONGEST_UNROLLED_WINDOW or not slides):
                even = (blocks(sized(width), blocks(sized(width), most)) for most in (room, room - 2))
                counts = set(even) if isinstance(width, int) else {room, room - 2}
                yield from ((pixels, slides) for pixels in sorted(counts))

    def tile_cycles(self, pixels: int, slides: bool) -> float:
        taps, target = self.taps, self.target
        loads = taps * (1 + (pixels * self.stride / self._width + 1 if slides else pixels))
        products = taps * max(pixels / target.fma_units, target.fma_latency * (0.6 if slides else 1))
        finish = pixels * (1 + self.operations / target.fma_units) + 8
        if slides and pixels + 2 * self._width >= target.registers:
            finish += 0.3 * taps * pixels  # The last inputs find no register, and are loaded again.
        return max(products, loads / target.loads_per_cycle) + 0.1 * loads + finish

    def row_cycles(self, pixels: int, slides: bool) -> float:
        """For one vector of channels."""
        whole, rest = whole_and_rest(self.totals.shape[-2], pixels)
        return whole * self.tile_cycles(pixels, slides) + (self.tile_cycles(rest, slides) if rest else 0)

    def accumulate(self, s: Schedule, at: Loop, slides: bool) -> Loop:
        """Returns the outermost loop over the taps."""
        rank, loops = len(self.totals.axes), s.loops(self.totals)
        (*outer, pixel, channel), (*outer_taps, tap) = loops[:rank], loops[rank:]
        s.compute_at(self.totals, at)
        s.round_up(pixel)
        one_vector, lane = s.vectorize(channel, self.lanes, Tail.SHORTEN)
        s.reorder(*outer, one_vector, *outer_taps, *((pixel, tap) if slides else (tap, pixel)), lane)
        s.unroll(pixel)
        if slides:
            s.unroll(tap)
        elif self._width <= LONGEST_UNROLLED_WINDOW:
            s.sequence(tap)
        if self.filters and self.filters.is_constant:
            last = len(self.filters.shape) - 1
            s.store_as(self.filters, Layout((last, *range(last)), last, self.lanes))
        return loops[rank]
