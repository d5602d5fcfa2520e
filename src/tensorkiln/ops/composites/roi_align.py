"""Pooling bilinear samples of regions of an image into a fixed number of bins."""

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import require_valid
from tensorkiln.ops.composites.shaping import along_axis, split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.regions import PoolRegions
from tensorkiln.ops.primitives.reindex import reshape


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
    images = reshape(along_axis(ew.cast(images, I64), regions, 0), regions.shape[:1])
    require_valid(images, x.shape[0], f"a region's image is not in a batch of {x.shape[0]}")
    corners = unsqueeze(ew.subtract(regions, 0.5) if half_pixel else regions, [2])
    left, top, right, bottom = split(corners, 1, [1] * 4)

    def along(start: Value, stop: Value, axis: int) -> tuple[Value, list[Value]]:
        graph.require(x.shape[1 + axis] - 1, "cannot sample an empty image")
        length = ew.subtract(stop, start) if half_pixel else ew.maximum(ew.subtract(stop, start), 1)
        step = ew.divide(length, bins[axis])
        count, most = _sample_counts(step, samples)
        used = reshape(ew.multiply(ew.cast(count, I64), 2), images.shape)
        return count, [used, *_taps(start, step, count, bins[axis], most, x.shape[1 + axis])]

    (high, rows), (wide, columns) = along(top, bottom, 0), along(left, right, 1)
    pooled = graph.add(PoolRegions(Reducer.SUM if average else Reducer.MAX), x, images, *rows, *columns)
    count = unsqueeze(ew.multiply(high, wide), [3])
    return ew.divide(pooled, ew.maximum(count, 1)) if average else ew.where(ew.less(0, count), pooled, 0)


def _sample_counts(step: Value, samples: int) -> tuple[Value, Size]:
    """How many samples each region has in a bin of this length, and the most that any has."""
    if samples:
        return full(step.graph.constant(samples, step.dtype), step.shape), samples
    count = ew.where(ew.less(0, step), ew.minimum(ew.ceil(step), LARGEST_DIMENSION), 0)
    return count, step.graph.measure(ew.maximum(reduce(Reducer.MAX, ew.cast(count, I64), [0]), 1), "samples")


def _taps(start: Value, step: Value, count: Value, bins: int, most: Size, length: Size) -> tuple[Value, Value]:
    """The pixels and the weights on one axis, `[regions, bins, taps]`, with two taps for each sample."""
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
    return ew.cast(ew.where(is_inside, pixel, -1), I64), weight
