"""Pooling bilinear samples of regions of an image into a fixed number of bins."""

from typing import NamedTuple

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick, require_valid
from tensorkiln.ops.composites.shaping import along_axis, split, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_to


class _Taps(NamedTuple):
    """The pixels that one axis contributes: `[regions, bins, taps]`, with two taps for each sample."""

    pixel: Value
    weight: Value
    is_inside: Value
    is_used: Value
    """Regions differ in how many samples they have, and all get room for the most."""


def roi_align(
    x: Value, regions: Value, images: Value, bins: tuple[int, int], samples: int, half_pixel: bool, average: bool
) -> Value:
    """`[regions, *bins, channels]`, from a channels-last `x` and regions `[x1, y1, x2, y2]` in pixels.

    A bin has `samples` along each axis, or if that is zero one for each pixel that it covers.
    A maximum is over the weighted pixels, not over the samples that they add up to.
    """
    graph, message = x.graph, f"the regions {regions.type} and their images {images.type} do not fit {x.type}"
    if (x.rank, regions.rank) != (4, 2) or not x.dtype.is_float or not images.dtype.is_integer:
        raise ModelError(message)
    if min(bins) < 1 or samples < 0:
        raise ModelError("the output size must be positive, and the sampling ratio not negative")
    images = unsqueeze(along_axis(ew.cast(images, I64), regions, 0), [2, 3, 4])
    require_valid(images, x.shape[0], f"a region's image is not in a batch of {x.shape[0]}")
    corners = unsqueeze(ew.subtract(regions, 0.5) if half_pixel else regions, [2])
    left, top, right, bottom = split(corners, 1, [1] * 4)

    def along(start: Value, stop: Value, axis: int) -> tuple[_Taps, Value]:
        graph.require(x.shape[1 + axis] - 1, "cannot sample an empty image")
        length = ew.subtract(stop, start) if half_pixel else ew.maximum(ew.subtract(stop, start), 1)
        step = ew.divide(length, bins[axis])
        count, most = _sample_counts(step, samples)
        taps = _taps(start, step, count, bins[axis], most, x.shape[1 + axis])
        return _Taps(*(unsqueeze(part, [2 - axis, 4 - axis, 5]) for part in taps)), count

    (rows, high), (columns, wide) = along(top, bottom, 0), along(left, right, 1)
    pixels = pick(x, [images, squeeze(rows.pixel, [5]), squeeze(columns.pixel, [5])])
    terms = ew.multiply(ew.multiply(rows.weight, columns.weight), pixels)
    terms = ew.where(ew.bit_and(rows.is_inside, columns.is_inside), terms, 0)
    terms = ew.where(ew.bit_and(rows.is_used, columns.is_used), terms, 0 if average else -np.inf)
    pooled = squeeze(reduce(Reducer.SUM if average else Reducer.MAX, terms, [3, 4]), [3, 4])
    count = unsqueeze(ew.multiply(high, wide), [3])
    return ew.divide(pooled, ew.maximum(count, 1)) if average else ew.where(ew.less(0, count), pooled, 0)


def _sample_counts(step: Value, samples: int) -> tuple[Value, Size]:
    """How many samples each region has in a bin of this length, and the most that any has."""
    if samples:
        return full(step.graph.constant(samples, step.dtype), step.shape), samples
    count = ew.where(ew.less(0, step), ew.minimum(ew.ceil(step), LARGEST_DIMENSION), 0)
    return count, step.graph.measure(ew.maximum(reduce(Reducer.MAX, ew.cast(count, I64), [0]), 1), "samples")


def _taps(start: Value, step: Value, count: Value, bins: int, most: Size, length: Size) -> _Taps:
    graph, dtype = start.graph, start.dtype
    tap = positions(graph, 2 * most, 2, 3)
    sample, is_upper = ew.cast(ew.divide(tap, 2), dtype), ew.equal(ew.bit_and(tap, 1), 1)
    at = ew.add(start, ew.multiply(ew.cast(positions(graph, bins, 1, 3), dtype), step))
    at = ew.add(at, ew.divide(ew.multiply(ew.add(sample, 0.5), step), count))
    end, last = (ew.cast(graph.sizes(size), dtype) for size in (length, length - 1))
    is_inside = ew.bit_and(ew.less_equal(-1, at), ew.less_equal(at, end))
    at = ew.where(ew.less(0, at), ew.minimum(at, last), 0)
    below = ew.floor(at)
    pixel = ew.where(is_upper, ew.minimum(ew.add(below, 1), last), below)
    weight = ew.where(is_upper, ew.subtract(at, below), ew.subtract(1, ew.subtract(at, below)))
    return _Taps(ew.cast(pixel, I64), weight, is_inside, broadcast_to(ew.less(sample, count), at.shape))
