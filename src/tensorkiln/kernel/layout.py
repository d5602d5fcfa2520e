"""How a tensor's elements are ordered in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import flatten, static_shape
from tensorkiln.core.symbolic import Shape, Size, ceil_div, product, recombine


@dataclass(frozen=True)
class Layout:
    """The axes in `order`, outermost first, with one of them optionally cut into panels.

    The panelled axis keeps its place for the panel's number. The position inside the panel goes
    innermost, and the last panel is padded to the full width.
    """

    order: tuple[int, ...]
    panel_axis: int | None = None
    panel_width: int = 1
    skew: tuple[int, int] | None = None
    """An axis, and how many unused elements follow each position on it. They spread its stride over the cache sets."""

    @staticmethod
    def row_major(rank: int) -> "Layout":
        return Layout(tuple(range(rank)))

    def stored_shape(self, shape: Sequence[Size]) -> Shape:
        extents = (ceil_div(shape[a], self.panel_width) if a == self.panel_axis else shape[a] for a in self.order)
        return (*extents, self.panel_width)

    def size(self, shape: Sequence[Size]) -> Size:
        outer, inner, gap = self._around_skew(self.stored_shape(shape))
        return product(outer) * (product(inner) + gap)

    def offset(self, indices: Sequence[Size], shape: Sequence[Size]) -> Size:
        digits = [indices[a] // self.panel_width if a == self.panel_axis else indices[a] for a in self.order]
        within = 0 if self.panel_axis is None else indices[self.panel_axis] % self.panel_width
        outer, inner, gap = self._around_skew(self.stored_shape(shape))
        slab = flatten(digits[: len(outer)], outer)
        return recombine(slab * (product(inner) + gap) + flatten((*digits[len(outer) :], within), inner))

    def _around_skew(self, stored: Shape) -> tuple[Shape, Shape, int]:
        cut, gap = (self.order.index(self.skew[0]) + 1, self.skew[1]) if self.skew else (0, 0)
        return stored[:cut], stored[cut:], gap

    def pack(self, array: Array, into: Array) -> None:
        """Copy an array into flat, zeroed storage with this layout."""
        assert self.skew is None, "only intermediate stages are skewed"
        stored = into.reshape(static_shape(self.stored_shape(array.shape)))
        source = array.transpose(self.order)
        if self.panel_axis is None:
            stored[..., 0] = source
            return
        place, width = self.order.index(self.panel_axis), self.panel_width
        whole, rest = divmod(source.shape[place], width)
        before = (slice(None),) * place
        panels = source[(*before, slice(whole * width))]
        panels = panels.reshape(*source.shape[:place], whole, width, *source.shape[place + 1 :])
        stored[(*before, slice(whole))] = np.moveaxis(panels, place + 1, -1)
        if rest:
            stored[(*before, whole, ..., slice(rest))] = np.moveaxis(source[(*before, slice(-rest, None))], place, -1)
