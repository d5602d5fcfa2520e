"""The deformable convolution: each tap reads the image at an offset that the network computes."""

import math

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import product
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grid_sample import sample_at
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import split
from tensorkiln.ops.primitives.elementwise import add, cast, multiply
from tensorkiln.ops.primitives.reindex import move_axis, reshape, transpose
from tensorkiln.ops.primitives.window import Window, conv


def deform_conv(
    x: Value, filters: Value, offsets: Value, mask: Value | None, window: Window, groups: int, offset_groups: int
) -> Value:
    """Channels are first. For each offset group and tap, `offsets` has a channel for each axis and `mask` has one."""
    graph, (batch, channels, *space), count = x.graph, x.shape, x.rank - 2
    if min(groups, offset_groups) < 1:
        raise ModelError("the numbers of groups must be positive")
    result = window.result_shape((batch, *space, channels), channels)[1:-1]
    graph.require_shape(offsets.shape[2:], result, f"the offsets {offsets.type} do not fit a result of {list(result)}")
    images, taps, pixels = batch * offset_groups, math.prod(window.size), product(result)
    grid = (images, *window.size, *result)

    coordinates = []
    for axis, shift in enumerate(split(reshape(offsets, (images, taps, count, *result)), 2, [1] * count)):
        tap, pixel = (positions(graph, grid[n], n, len(grid)) for n in (1 + axis, 1 + count + axis))
        padded = add(multiply(tap, window.dilations[axis]), multiply(pixel, window.strides[axis]))
        coordinates.append(add(reshape(shift, grid), cast(add(padded, graph.sizes(-window.padding[axis][0])), x.dtype)))
    image = move_axis(reshape(x, (images, channels // offset_groups, *space)), 1, -1)
    samples = sample_at(image, coordinates, "linear")
    samples = samples if mask is None else multiply(samples, reshape(mask, (*grid, 1)))

    # With a row of samples for each tap, what is left is a convolution whose window is one column.
    by_group = transpose(reshape(samples, (batch, offset_groups, taps, pixels, samples.shape[-1])), (0, 2, 3, 1, 4))
    column = Window((taps, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
    y = conv(
        reshape(by_group, (batch, taps, pixels, channels)),
        reshape(filters, (*filters.shape[:2], taps, 1)),
        column,
        groups,
    )
    return move_axis(reshape(y, (batch, *result, filters.shape[0])), -1, 1)
