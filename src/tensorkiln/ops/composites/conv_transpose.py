"""The transposed convolution, as a sub-pixel convolution.

Along an axis of stride s, `y[q * s + r]` is the sum over t of `x[q - t] * filter[t * s + r]`. Each phase r is thus an
ordinary convolution with every s-th tap. One convolution computes all phases as channels, and an index map
interleaves them, so no time goes into multiplying the zeros of an upsampled image.

Phases with fewer taps than others are filled with zeros, and an infinity times one of those is NaN. So with
`strict_math`, each pixel is multiplied by the whole filter instead, and the overlapping patches are added up.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Shape, Size, ceil_div, maximum, minimum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.shaping import pad_or_crop, unsqueeze
from tensorkiln.ops.primitives.elementwise import add
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.reduce import reduce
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
    taps = _taps_in_a_phase(window)
    padding: list[tuple[Size, Size]] = []
    crops: list[tuple[Size, Size]] = []
    for size, stride, reach, n, (before, after) in zip(
        x.shape[1:-1], strides, window.reach, taps, window.padding, strict=True
    ):
        skipped, length = minimum(before // stride, n - 1), stride * (size - 1) + reach - before - after
        x.graph.require(length, f"the pads are larger than the result for an image of size {list(x.shape[1:-1])}")
        padding.append((n - 1 - skipped, maximum(ceil_div(reach - after, stride) - 1, 0)))
        crops.append((before - skipped * stride, length))

    sliding = Window(taps, (1,) * count, (1,) * count, tuple(padding))
    if x.graph.strict_math and _makes_up_products(filters, window):
        y = _phases_by_overlap_add(x, filters, window, sliding, groups)
    else:
        y = conv(x, _phase_filters(filters, window, groups), sliding, groups)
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


def _phase_filters(filters: Value, window: Window, groups: int) -> Value:
    """`[groups * phases * outputs per group, inputs per group, *taps]`."""
    (inputs, outputs), taps, count = static_shape(filters.shape[:2]), _taps_in_a_phase(window), len(window.size)

    def source(group: Size, *rest: Size) -> Shape:
        phase, (output, channel), tap = rest[:count], rest[count : count + 2], rest[count + 2 :]
        return (group * (inputs // groups) + channel, output, *_place_in_filter(window, phase, tap))

    by_phase = reindex(_filled(filters, window), (groups, *window.strides, outputs, inputs // groups, *taps), source)
    return reshape(by_phase, (groups * math.prod(window.strides) * outputs, inputs // groups, *taps))


def _phases_by_overlap_add(x: Value, filters: Value, window: Window, sliding: Window, groups: int) -> Value:
    """What a convolution with `_phase_filters` gives, but with the zeros put in after the multiplications."""
    (inputs, outputs), count = static_shape(filters.shape[:2]), len(window.size)
    each, unit = outputs * math.prod(window.size), (1,) * count
    by_tap = transpose(reshape(filters, (groups, inputs // groups, each)), (0, 2, 1))
    pointwise = reshape(by_tap, (groups * each, inputs // groups, *unit))
    products = conv(x, pointwise, Window(unit, unit, unit, ((0, 0),) * count), groups)
    patches = _filled(reshape(products, (*x.shape[:-1], groups, outputs, *window.size)), window)
    patches = pad(patches, [(0, 0), *sliding.padding, *[(0, 0)] * (2 + count)])
    batch, *space, channels = sliding.result_shape(x.shape, groups * math.prod(window.strides) * outputs)

    def source(*i: Size) -> Shape:
        tap, (image, *pixel), (group, *phase, output) = i[:count], i[count : 2 * count + 1], i[2 * count + 1 :]
        return (image, *map(operator.add, pixel, tap), group, output, *_place_in_filter(window, phase, tap))

    terms = reindex(patches, (*sliding.size, batch, *space, groups, *window.strides, outputs), source)
    return reshape(reduce(Reducer.SUM, terms, range(count)), (batch, *space, channels))


def _makes_up_products(filters: Value, window: Window) -> bool:
    """Whether `_phase_filters` has zeros of its own, or weights that the image's padding would turn into NaN."""
    has_zeros = math.prod(_taps_in_a_phase(window)) * math.prod(window.strides) > math.prod(window.size)
    return has_zeros or (filters.data is not None and not np.isfinite(filters.data).all())


def _taps_in_a_phase(window: Window) -> tuple[int, ...]:
    return tuple(-(-reach // stride) for reach, stride in zip(window.reach, window.strides, strict=True))


def _place_in_filter(window: Window, phase: Sequence[Size], tap: Sequence[Size]) -> Shape:
    """Among the `_filled` taps."""
    axes = zip(_taps_in_a_phase(window), tap, window.strides, phase, strict=True)
    return tuple((n - 1 - t) * stride + r for n, t, stride, r in axes)


def _filled(x: Value, window: Window) -> Value:
    """Its last axes are a filter's. Zeros go between dilated taps, and after the last until each phase has as many."""
    outer = x.shape[: -len(window.size)]
    kept, gaps = [(0, 0)] * len(outer), [pair for step in window.dilations for pair in ((0, 0), (0, step - 1))]
    spaced = pad_or_crop(unsqueeze(x, range(len(outer) + 1, len(outer) + len(gaps), 2)), [*kept, *gaps])
    lengths = [size * dilation for size, dilation in zip(window.size, window.dilations, strict=True)]
    axes = zip(_taps_in_a_phase(window), window.strides, lengths, strict=True)
    tails = [(0, n * stride - length) for n, stride, length in axes]
    return pad_or_crop(reshape(spaced, (*outer, *lengths)), [*kept, *tails])
