"""The ways back from windows to the image: where each maximum was, and sums of overlapping patches."""

import math

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.selection import coordinates_of
from tensorkiln.ops.composites.shaping import pad_or_crop, require_sizes
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import pad, padded_shape
from tensorkiln.ops.primitives.overlap import OverlapAdd
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reindex, reshape
from tensorkiln.ops.primitives.scatter import put_along_axis
from tensorkiln.ops.primitives.window import Window, pool

_MOST_TAPS_AT_ONCE = 16
"""A larger window is searched one axis at a time, which takes the sum of its sides and not their product."""


def _numbered(graph: Graph, space: Shape) -> Value:
    """An image of one channel in which each pixel holds its row-major position."""
    return reshape(positions(graph, product(space)), (1, *space, 1))


def _under_taps(padded: Value, window: Window, counts: Shape) -> Value:
    """`[*taps, batch, *counts, channels]`: what each tap covers in each window on a channels-last image."""
    rank = len(window.size)

    def source(*i: Size) -> Shape:
        moves = zip(i[rank + 1 : -1], window.strides, i[:rank], window.dilations, strict=True)
        return (i[rank], *(at * stride + tap * dilation for at, stride, tap, dilation in moves), i[-1])

    return reindex(padded, (*window.size, padded.shape[0], *counts, padded.shape[-1]), source)


def _by_axis(window: Window) -> list[Window]:
    """Windows of one axis each that together make this one. The last is first, as it is in the order of places."""
    axes = list(zip(window.size, window.strides, window.dilations, window.padding, strict=True))
    still = [(1, 1, 1, (0, 0))] * len(axes)
    return [Window(*zip(*still[:n], axes[n], *still[n + 1 :], strict=True)) for n in reversed(range(len(axes)))]


def _first_maxima(x: Value, places: Value, window: Window, nowhere: Value) -> tuple[Value, Value]:
    """The maximum of each window, and the least of the places of the elements that equal it."""
    peaks, padding = pool(Reducer.MAX, x, window), ((0, 0), *window.padding, (0, 0))
    elements = _under_taps(pad(x, padding), window, peaks.shape[1:-1])
    places = _under_taps(pad(places, padding, nowhere), window, peaks.shape[1:-1])
    is_peak = ew.equal(elements, peaks)
    if x.dtype.is_float:
        is_peak = ew.bit_or(is_peak, ew.is_nan(elements))
    return peaks, reshape(reduce(Reducer.MIN, ew.where(is_peak, places, nowhere), range(len(window.size))), peaks.shape)


def places_of_maxima(x: Value, window: Window, column_major: bool) -> Value:
    """Where the first maximum of each window is. `x` is channels last, but places count with channels first.

    With `column_major`, the first spatial axis is the fastest.
    """
    graph, (batch, *space, channels) = x.graph, x.shape
    place, nowhere = _numbered(graph, tuple(space)), graph.sizes(product(space))
    for part in _by_axis(window) if math.prod(window.size) > _MOST_TAPS_AT_ONCE else [window]:
        x, place = _first_maxima(x, place, part, nowhere)
    if column_major:
        *others, place = coordinates_of(place, tuple(space))
        for coordinate, size in reversed(list(zip(others, space, strict=False))):
            place = ew.add(ew.multiply(place, graph.sizes(size)), coordinate)
    planes = reshape(positions(graph, batch * channels), (batch, *[1] * len(space), channels))
    return ew.add(ew.multiply(planes, nowhere), place)


def unpool(x: Value, places: Value, shape: Shape) -> Value:
    """Zeros of this shape, with each element of `x` at its row-major place."""
    zeros = reshape(full(x.graph.constant(0, x.dtype), shape), (product(shape),))
    places, x = (reshape(value, (x.type.elements,)) for value in (ew.cast(places, I64), x))
    return reshape(put_along_axis(zeros, places, x, 0), shape)


def fold(patches: Value, space: Shape, window: Window) -> Value:
    """`[batch, channels, *space]`, as the sum of patches `[batch, channels * taps, windows]` at their places."""
    graph, taps = patches.graph, math.prod(window.size)
    message = f"{patches.type} does not hold the {window} windows of an image of size {list(space)}"
    if patches.rank != 3:
        raise ModelError(message)
    require_sizes(graph, space)
    batch, channels, image = patches.shape[0], patches.shape[1] // taps, (1, *space, 1)
    counts, padded = window.result_shape(image, 1)[1:-1], padded_shape(space, window.padding)
    for room in window.slack(image):
        graph.require(room, message)
    graph.require_equal(patches.shape[1], channels * taps, message)
    graph.require_equal(patches.shape[2], product(counts), message)
    terms = reshape(patches, (batch * channels, *window.size, *counts))
    sums = graph.add(OverlapAdd(padded, window.strides, window.dilations), terms)
    crop = [(0, 0), (0, 0), *((-before, -after) for before, after in window.padding)]
    return pad_or_crop(reshape(sums, (batch, channels, *padded)), crop)
