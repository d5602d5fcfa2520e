"""Narrow layers, with neighbouring pixels folded into the channels until those fill a vector.

With 8 channels and 16 lanes, `[height, 48, 8]` is computed as `[height, 24, 16]`, which is the same memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.kernel.algorithm import Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import Expr, guard
from tensorkiln.ops.primitives.window import Window
from tensorkiln.schedules.family import Epilogue


@dataclass(frozen=True)
class Folding:
    pixels: int
    channels: int

    @staticmethod
    def of(shape: Shape, lanes: int) -> Folding | None:
        """If the rows of a result are whole vectors of several pixels each."""
        *_, width, channels = shape
        if not (isinstance(width, int) and isinstance(channels, int) and 0 < channels < lanes) or lanes % channels:
            return None
        return Folding(lanes // channels, channels) if width and width * channels % lanes == 0 else None

    def _unfolded(self, position: Shape) -> Shape:
        *outer, vector, lane = position
        return *outer, vector * self.pixels + lane // self.channels, lane % self.channels

    def epilogue(self, epilogue: Epilogue) -> Epilogue:
        return replace(epilogue, apply=lambda position, element: epilogue.apply(self._unfolded(position), element))

    def totals(self, totals: Stage) -> Stage:
        """Of a window on each channel by itself."""
        axes = axes_of((*totals.shape[:-2], totals.shape[-2] // self.pixels, self.pixels * self.channels))
        return totals.regrouped(axes, self._unfolded(axes))

    def window(self, window: Window) -> Window:
        """Of a convolution: it covers the windows of all the pixels."""
        width, stride = window.reach[-1] + (self.pixels - 1) * window.strides[-1], self.pixels * window.strides[-1]
        return replace(window, size=(*window.size[:-1], width), strides=(*window.strides[:-1], stride))

    def filters(self, filters: Tensor, window: Window) -> Stage:
        """Each pixel has them at its own place in that window, and zeros around them."""
        *outer, width, inputs, _ = filters.shape

        def element(*i: Size) -> Expr:
            tap = i[-3] - i[-1] // self.channels * window.strides[-1]
            return guard([tap, width - 1 - tap], filters[*i[:-3], tap, i[-2], i[-1] % self.channels], 0)

        return compute("folded", (*outer, self.window(window).size[-1], inputs, self.pixels * self.channels), element)
