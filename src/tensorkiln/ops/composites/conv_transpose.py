"""The transposed convolution, as a sub-pixel convolution.

Along an axis of stride s, `y[q * s + r]` is the sum over t of `x[q - t] * filter[t * s + r]`. Each phase r is thus an
ordinary convolution with every s-th tap. One convolution computes all phases as channels, and an index map
interleaves them, so no time goes into multiplying the zeros of an upsampled image.
"""

import math

from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Size, ceil_div, maximum, minimum
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.shaping import pad_or_crop, unsqueeze
from tensorkiln.ops.primitives.elementwise import add
from tensorkiln.ops.primitives.reindex import reindex, reshape, slice_axis, transpose
from tensorkiln.ops.primitives.window import Window, conv


def conv_transpose(x: Value, filters: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """`x` is channels last, and the filters are `[inputs, outputs per group, *window]`.

    The window's padding is cropped from the result. Where it is negative, the result grows.
    """
    inputs, outputs = static_shape(filters.shape[:2])
    if groups < 1 or inputs % groups or (bias is not None and bias.shape != (groups * outputs,)):
        raise ModelError(f"filters {filters.type} in {groups} groups do not fit the input or the bias")
    strides, count = window.strides, len(window.size)
    taps = tuple(-(-reach // stride) for reach, stride in zip(window.reach, strides, strict=True))
    padding: list[tuple[Size, Size]] = []
    crops: list[tuple[Size, Size]] = []
    for size, stride, reach, n, (before, after) in zip(
        x.shape[1:-1], strides, window.reach, taps, window.padding, strict=True
    ):
        skipped, length = minimum(before // stride, n - 1), stride * (size - 1) + reach - before - after
        x.graph.require(length, f"the pads are larger than the result for an image of size {list(x.shape[1:-1])}")
        padding.append((n - 1 - skipped, maximum(ceil_div(reach - after, stride) - 1, 0)))
        crops.append((before - skipped * stride, length))

    unit = (1,) * count
    y = conv(x, _phase_filters(filters, window, taps, groups), Window(taps, unit, unit, tuple(padding)), groups)
    if bias is not None:
        tiled = reindex(bias, (groups, math.prod(strides), outputs), lambda group, _, at: (group * outputs + at,))
        y = add(y, reshape(tiled, y.shape[-1:]))

    batch, *space, _ = y.shape
    phases = reshape(y, (batch, *space, groups, *strides, outputs))
    interleaved = (axis for n in range(count) for axis in (1 + n, count + 2 + n))
    y = transpose(phases, (0, *interleaved, count + 1, 2 * count + 2))
    y = reshape(y, (batch, *(size * stride for size, stride in zip(space, strides, strict=True)), groups * outputs))
    for axis, (start, length) in enumerate(crops, 1):
        y = slice_axis(y, axis, start, length)
    return y


def _phase_filters(filters: Value, window: Window, taps: tuple[int, ...], groups: int) -> Value:
    """`[groups * phases * outputs per group, inputs per group, *taps]`."""
    inputs, outputs = static_shape(filters.shape[:2])
    count = len(taps)
    # Zeros go between dilated taps, and then after the last one until each phase has the same number.
    gaps = [amounts for dilation in window.dilations for amounts in ((0, 0), (0, dilation - 1))]
    spaced = pad_or_crop(unsqueeze(filters, range(3, 2 + 2 * count, 2)), [(0, 0), (0, 0), *gaps])
    lengths = [size * dilation for size, dilation in zip(window.size, window.dilations, strict=True)]
    tails = [(0, n * stride - length) for n, stride, length in zip(taps, window.strides, lengths, strict=True)]
    dense = pad_or_crop(reshape(spaced, (inputs, outputs, *lengths)), [(0, 0), (0, 0), *tails])

    def source(group: Size, *rest: Size) -> tuple[Size, ...]:
        phase, (output, channel), tap = rest[:count], rest[count : count + 2], rest[count + 2 :]
        flipped = ((n - 1 - t) * s + r for n, t, s, r in zip(taps, tap, window.strides, phase, strict=True))
        return (group * (inputs // groups) + channel, output, *flipped)

    by_phase = reindex(dense, (groups, *window.strides, outputs, inputs // groups, *taps), source)
    return reshape(by_phase, (groups * math.prod(window.strides) * outputs, inputs // groups, *taps))
