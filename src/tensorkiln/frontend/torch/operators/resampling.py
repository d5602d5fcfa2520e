"""Interpolation and grid sampling."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import partial

from tensorkiln.core.dtypes import BOOL, F32, F64
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size, at_most, highest, maximum
from tensorkiln.frontend.torch.layouts import is_laid_out_as
from tensorkiln.frontend.torch.registry import Node, Sizes, translates
from tensorkiln.frontend.torch.scalars import Condition, as_value, calculate
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.grid_sample import Border, grid_sample
from tensorkiln.ops.composites.resize import Alignment, Interpolation, Sampling, Stretch, as_fraction, resize
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import move_axis

_INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "nearest", "cubic")
_BORDERS: tuple[Border, ...] = ("zeros", "border", "reflection")
_SMALL_IMAGE = 128
"""Up to this height plus width of its result, PyTorch resizes an image with its kernel for channels last."""
_MANY_CHANNELS = 4
"""From this many, it uses that kernel for any image or volume whose channels are last."""

Shortcuts = Mapping[int, Condition]
"""If an axis grows by exactly one of these factors, and its condition holds, PyTorch ignores the scale it was given."""
_ALWAYS = Condition(0)


def _scaled(graph: Graph, length: Size, scale: float) -> Size:
    """The floor of the product in float64, where 90 * 0.7 is below 63."""
    if isinstance(length, int):
        return int(length * scale)
    ratio, limit = as_fraction(scale, F64)
    if ratio == scale or highest(length) < limit:
        return length * ratio.numerator // ratio.denominator
    count = calculate(graph, math.trunc, calculate(graph, operator.mul, scale, length))
    return graph.measure(count, "size", length * math.ceil(scale)) if isinstance(count, Value) else count


def _lengths(x: Value, sizes: Sizes | None, scales: Sequence[float] | None) -> Sizes:
    return sizes or [_scaled(x.graph, length, scale) for length, scale in zip(x.shape[2:], scales or (), strict=True)]


def _stretch(x: Value, axis: int, length: Size, scale: float | None, shortcuts: Shortcuts) -> Stretch:
    graph, old = x.graph, x.shape[axis]
    if scale is None:
        factor = length // old if old != 0 else 0
        is_whole = isinstance(factor, int) and factor * old == length
        before, after = (as_value(graph, size, F32) for size in ((1, factor) if is_whole else (old, length)))
        return Stretch(axis, length, step=ew.divide(before, after))
    step, whole = graph.constant(1 / scale, F32), math.floor(scale)
    if whole == scale or whole not in shortcuts:
        return Stretch(axis, length, scale, step=step)
    margin = calculate(graph, operator.and_, shortcuts[whole], Condition(whole * old - length)).margin
    if at_most(0, margin):
        return Stretch(axis, length)
    return Stretch(axis, length, scale, step=ew.where(as_value(graph, Condition(margin), BOOL), 1 / whole, step))


def _resized(
    sampling: Sampling, x: Value, lengths: Sizes, scales: Sequence[float] | None, shortcuts: Shortcuts
) -> Value:
    stretches = [
        _stretch(x, axis, length, scales[axis - 2] if scales else None, shortcuts)
        for axis, length in enumerate(lengths, 2)
    ]
    return resize(x, stretches, sampling)


@translates("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def nearest(x: Value, sizes: Sizes | None, scales: Sequence[float] | None, *, node: Node) -> Value:
    """Only PyTorch's kernel for channels last takes shortcuts, so its choice of kernel is followed here."""
    lengths, example = _lengths(x, sizes, scales), node.example_of(0)
    margin = _SMALL_IMAGE - sum(lengths) if x.rank == 4 else -1
    if x.rank > 3 and is_laid_out_as(example, (0, *range(2, x.rank), 1)):
        margin = maximum(margin, x.shape[1] - _MANY_CHANNELS)
    return _resized(Sampling("nearest", "asymmetric"), x, lengths, scales, dict.fromkeys((1, 2), Condition(margin)))


@translates("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec", "_upsample_nearest_exact3d.vec")
def nearest_exact(x: Value, sizes: Sizes | None, scales: Sequence[float] | None) -> Value:
    return _resized(Sampling("nearest", "tf_half_pixel_for_nn"), x, _lengths(x, sizes, scales), scales, {})


def interpolate(
    interpolation: Interpolation,
    x: Value,
    sizes: Sizes | None,
    align_corners: bool,
    scales: Sequence[float] | None,
    antialias: bool = False,
) -> Value:
    alignment: Alignment = "align_corners" if align_corners and not antialias else "half_pixel"
    # With antialiasing, PyTorch follows Pillow in its cubic and at the edges.
    sampling = Sampling(interpolation, alignment, "floor", -0.5 if antialias else -0.75, antialias, antialias)
    lengths = _lengths(x, sizes, scales)
    if antialias and align_corners:
        return resize(x, [_between_corners(x, axis, length) for axis, length in enumerate(lengths, 2)], sampling)
    return _resized(sampling, x, lengths, scales, {1: _ALWAYS} if interpolation == "linear" or antialias else {})


def _between_corners(x: Value, axis: int, length: Size) -> Stretch:
    """Here `align_corners` sets only the distance between samples. The first is half of it from the edge."""
    old = x.shape[axis]
    if length == old:
        return Stretch(axis, length)
    if not isinstance(old, int) or not isinstance(length, int):
        raise UnsupportedError("antialiasing with align_corners needs fixed sizes; fix them with shapes=")
    step = (old - 1) / (length - 1) if length > 1 else 0
    return Stretch(axis, length, 1 / step if step else 1, step=x.graph.constant(step, F32))


translates("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    partial(interpolate, "linear")
)
translates("upsample_bicubic2d.vec")(partial(interpolate, "cubic"))
translates("_upsample_bilinear2d_aa.vec")(partial(interpolate, "linear", antialias=True))
translates("_upsample_bicubic2d_aa.vec")(partial(interpolate, "cubic", antialias=True))


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def sample_grid(x: Value, grid: Value, mode: int, border: int, align_corners: bool) -> Value:
    sampled = grid_sample(move_axis(x, 1, -1), grid, _INTERPOLATIONS[mode], _BORDERS[border], align_corners)
    return move_axis(sampled, -1, 1)
