"""The deformable convolution: each tap reads the image at an offset that the network computes."""

import math

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import product
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grid_sample import sample_at
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import split
from tensorkiln.ops.primitives.elementwise import add, cast, multiply
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reindex import move_axis, reshape, transpose
from tensorkiln.ops.primitives.window import Window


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

    by_channel = transpose(reshape(samples, (images, taps, pixels, channels // offset_groups)), (0, 3, 1, 2))
    depth, outputs = channels // groups * taps, filters.shape[0]
    y = matmul(
        reshape(filters, (groups, outputs // groups, depth)), reshape(by_channel, (batch, groups, depth, pixels))
    )
    return reshape(y, (batch, outputs, *result))
