"""Pictures, `[batch, height, width, channels]`: from 8-bit levels to a model's numbers, and back.

All of it is composed of nodes that fusion computes where they are read or written. Only a resize adds kernels.
"""

from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import F32, U8, Array
from tensorkiln.core.symbolic import Size, ceil_div, maximum, product
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer, axes_of
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, apply_map, reshape, slice_axis


class Span(NamedTuple):
    """An axis is resized to `resized`, and of that `length` positions are kept, from the centre."""

    resized: Size
    length: Size

    @property
    def start(self) -> Size:
        return (self.resized - self.length) // 2


def resize_and_crop(picture: Value, rows: Span, columns: Span) -> Value:
    """Whole levels. What the crop would drop is not computed."""
    source = picture
    # Rows first: that pass reads the most, and its vectors run along whole rows of interleaved bytes.
    for axis, span in ((1, rows), (2, columns)):
        is_cropped_only = span.resized == picture.shape[axis]
        picture = (
            slice_axis(picture, axis, span.start, span.length) if is_cropped_only else _resize(picture, axis, span)
        )
    return picture if picture.dtype == source.dtype else ew.round_even(picture)


def _resize(x: Value, axis: int, span: Span) -> Value:
    """With a triangle that is as wide as two pixels of the coarser picture.

    `ops.resize` unrolls its taps, so it needs the scale at compile time. Here their number is a size.
    Positions are whole numbers, in units of which an old pixel has `2 * new` and a new one `2 * old`.
    """
    graph, old, new = x.graph, x.shape[axis], span.resized
    radius = 2 * maximum(old, new)
    count = ceil_div(radius, new)

    def centres(pixels: Value, unit: Size) -> Value:
        return ew.add(ew.multiply(pixels, graph.sizes(2 * unit)), graph.sizes(unit))

    centre = centres(ew.add(positions(graph, span.length, 0, 2), graph.sizes(span.start)), old)
    first = ew.divide(ew.maximum(ew.add(centre, graph.sizes(new - radius)), 0), graph.sizes(2 * new))
    taps = ew.add(first, positions(graph, count, 1, 2))
    heights = ew.maximum(ew.subtract(graph.sizes(radius), ew.absolute(ew.subtract(centres(taps, new), centre))), 0)
    weights = ew.cast(ew.where(ew.less(taps, graph.sizes(old)), heights, 0), F32)
    weights = ew.divide(weights, reduce(Reducer.SUM, weights, [1]))

    before, after = x.shape[:axis], x.shape[axis + 1 :]
    samples = ew.cast(graph.add(Gather(axis), reshape(x, (*before, old, product(after))), taps), F32)
    totals = reduce(Reducer.SUM, ew.multiply(samples, reshape(weights, (span.length, count, 1))), [axis + 1])
    return reshape(totals, (*before, span.length, *after))


def reverse_channels(picture: Value) -> Value:
    *others, channel = axes_of(picture.shape)
    flipped = (*others, picture.shape[-1] - 1 - channel)
    return apply_map(picture, Reindex(picture.shape, flipped, flipped))


def scale_and_shift(x: Value, scale: Array, shift: Array) -> Value:
    """In float32. Each has one number, or one for each channel."""
    x = ew.cast(x, F32)
    x = x if np.all(scale == 1) else ew.multiply(x, x.graph.constant(scale, F32))
    return x if np.all(shift == 0) else ew.add(x, x.graph.constant(shift, F32))


def to_levels(x: Value, scale: Array, shift: Array) -> Value:
    """`x * scale + shift` as the nearest level from 0 to 255. Halves go up, and NaN becomes 0."""
    raised = scale_and_shift(x, scale, shift + 0.5)
    return ew.cast(ew.where(ew.less(0, raised), ew.minimum(raised, 255), 0), U8)
