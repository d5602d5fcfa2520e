"""How a tensor's elements are ordered in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import flatten, static_shape
from tensorkiln.core.symbolic import Shape, Size, ceil_div, product


@dataclass(frozen=True)
class Layout:
    """The axes in `order`, outermost first, with one of them optionally cut into panels.

    The panelled axis keeps its place for the panel's number. The position inside the panel goes
    innermost, and the last panel is padded to the full width.
    """

    order: tuple[int, ...]
    panel_axis: int | None = None
    panel_width: int = 1

    @staticmethod
    def row_major(rank: int) -> "Layout":
        return Layout(tuple(range(rank)))

    def stored_shape(self, shape: Sequence[Size]) -> Shape:
        extents = (ceil_div(shape[a], self.panel_width) if a == self.panel_axis else shape[a] for a in self.order)
        return (*extents, self.panel_width)

    def size(self, shape: Sequence[Size]) -> Size:
        return product(self.stored_shape(shape))

    def offset(self, indices: Sequence[Size], shape: Sequence[Size]) -> Size:
        digits = [indices[a] // self.panel_width if a == self.panel_axis else indices[a] for a in self.order]
        within = 0 if self.panel_axis is None else indices[self.panel_axis] % self.panel_width
        return flatten((*digits, within), self.stored_shape(shape))

    def pack(self, array: Array, into: Array) -> None:
        """Copy an array into flat, zeroed storage with this layout."""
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
