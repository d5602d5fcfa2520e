"""Resampling, one axis at a time.

Positions and weights are built as graph values, so they fold into tables when the sizes are fixed and are computed
at run time when they are not. They are float32, as in the frameworks, which decides the ties of nearest sampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, I64, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, ceil_div, maximum, minimum
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import along_axis, require_sizes, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.elementwise import add, cast, divide, less, multiply, subtract, where
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reduce import reduce as reduce_axes
from tensorkiln.ops.primitives.reindex import broadcast_to, reindex

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Alignment: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
]

_LONGEST_SCALED_SIDE = 1 << 16
_LONGEST_SCALED_SIGNAL = 1 << 24
"""Up to here float32 holds every length. Checking them all takes a tenth of a second, so images stop earlier."""
_WIDEST_FILTER = 1024


@dataclass(frozen=True)
class Sampling:
    interpolation: Interpolation
    alignment: Alignment
    rounding: Rounding | None = "floor"
    """None: up where the axis shrinks, and else down."""
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    """Samples beyond the edge get no weight. Otherwise they repeat the edge."""
    extrapolation: float = 0.0
    """The result where a cropped region is outside the input."""


@dataclass(frozen=True)
class Stretch:
    axis: int
    length: Size
    scale: Value | float | None = None
    """A float32 scalar if only a run knows it. None: the ratio of the lengths."""
    region: tuple[float, float] = (0.0, 1.0)
    step: Value | None = None
    """A float32 scalar that positions are multiplied by, since a division by the scale rounds otherwise."""


def scaled_length(x: Value, axis: int, scale: Value | float) -> Size:
    """The floor of the length times the scale, multiplied in float32."""
    length = x.shape[axis]
    if isinstance(scale, Value):
        x.graph.add_check(less(0, scale), "a scale must be positive")
        return x.graph.measure(cast(ew.minimum(multiply(_real(x.graph, length), scale), 2.0**32), I64), "size")
    if not 0 < scale < math.inf:
        raise ModelError(f"a scale must be positive, not {scale}")
    if scale % 1 == 0:
        return length * int(scale)
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    ratio, limit = as_fraction(scale, F32, _LONGEST_SCALED_SIGNAL if x.rank <= 3 else _LONGEST_SCALED_SIDE)
    if ratio != scale:
        x.graph.require(limit - 1 - length, f"a scale of {scale:g} needs {length} to be fixed, or below {limit}")
    return length * ratio.numerator // ratio.denominator


@cache
def as_fraction(scale: float, precision: DType, longest: int = _LONGEST_SCALED_SIDE) -> tuple[Fraction, int]:
    """Sizes have no floats. This is the fraction that a scale stands for, and below which length the two agree."""
    ratio = Fraction(scale).limit_denominator(_LONGEST_SCALED_SIDE)
    for start in range(0, longest, _LONGEST_SCALED_SIDE):
        lengths = np.arange(start, start + _LONGEST_SCALED_SIDE)
        products = lengths.astype(precision.numpy) * np.asarray(scale, precision.numpy)
        if (differs := np.floor(products) != lengths * ratio.numerator // ratio.denominator).any():
            return ratio, start + int(differs.argmax())
    return ratio, longest


def resize(x: Value, stretches: Sequence[Stretch], sampling: Sampling) -> Value:
    graph, outside = x.graph, []
    is_crop = sampling.alignment == "tf_crop_and_resize"
    for stretch in stretches:
        axis, old = stretch.axis, x.shape[stretch.axis]
        if stretch.length == old and stretch.scale in (None, 1) and stretch.region == (0, 1):
            continue
        require_sizes(graph, [stretch.length])
        graph.require(old - minimum(stretch.length, 1), f"cannot resize the empty axis {axis} of {x.type}")
        if old == 1 and not is_crop:
            x = broadcast_to(x, (*x.shape[:axis], stretch.length, *x.shape[axis + 1 :]))
            continue
        if factor := _repeat_factor(graph, old, stretch, sampling):
            x = _repeat(x, axis, factor)
            continue
        at = _source_positions(graph, old, stretch, sampling.alignment)
        if sampling.interpolation == "nearest":
            x = graph.add(Gather(axis), x, _nearest(at, sampling.rounding, _scale_of(graph, old, stretch)))
        else:
            x = _interpolate(x, at, stretch, sampling)
        if is_crop:
            outside.append(along_axis(ew.bit_or(less(at, 0), less(_real(graph, old - 1), at)), x, axis))
    return where(reduce(ew.bit_or, outside), sampling.extrapolation, x) if outside else x


def _real(graph: Graph, size: Size) -> Value:
    return cast(graph.sizes(size), F32)


def _repeat(x: Value, axis: int, factor: int) -> Value:
    shape = (*x.shape[:axis], x.shape[axis] * factor, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda *i: (*i[:axis], i[axis] // factor, *i[axis + 1 :]))


def _repeat_factor(graph: Graph, old: Size, stretch: Stretch, sampling: Sampling) -> int | None:
    """How often each element is repeated, if that is all that happens."""
    factor = stretch.length // old if old != 0 else 0
    if (
        not isinstance(factor, int)
        or factor < 1
        or factor * old != stretch.length
        or stretch.scale not in (None, factor)
    ):
        return None
    if sampling.interpolation != "nearest" or sampling.alignment in ("align_corners", "tf_crop_and_resize"):
        return None
    # The other alignments treat every element alike, so an axis of two shows what they do to any.
    at = _source_positions(graph, 2, Stretch(0, 2 * factor, step=stretch.step), sampling.alignment)
    probe = _nearest(at, sampling.rounding, graph.constant(factor, F32)).data
    return factor if probe is not None and (probe == np.arange(2 * factor) // factor).all() else None


def _scale_of(graph: Graph, old: Size, stretch: Stretch) -> Value:
    if stretch.scale is None:
        return divide(_real(graph, stretch.length), _real(graph, old))
    return stretch.scale if isinstance(stretch.scale, Value) else graph.constant(stretch.scale, F32)


def _source_positions(graph: Graph, old: Size, stretch: Stretch, alignment: Alignment) -> Value:
    """Where each element of the result lies on the input's axis."""
    at, before, after = cast(positions(graph, stretch.length), F32), _real(graph, old), _real(graph, stretch.length)
    scale = _scale_of(graph, old, stretch)

    def unscaled(position: Value) -> Value:
        return multiply(position, stretch.step) if stretch.step else divide(position, scale)

    centered = subtract(unscaled(add(at, 0.5)), 0.5)
    span, steps, is_single = subtract(before, 1), subtract(after, 1), less(after, 2)
    match alignment:
        case "half_pixel":
            return centered
        case "half_pixel_symmetric":
            # Measured from the centre, a position that should be whole comes out whole.
            return add(unscaled(subtract(at, multiply(steps, 0.5))), multiply(span, 0.5))
        case "pytorch_half_pixel":
            return where(is_single, 0, centered)
        case "tf_half_pixel_for_nn":
            return unscaled(add(at, 0.5))
        case "asymmetric":
            return unscaled(at)
        case "align_corners":
            return where(is_single, 0, divide(multiply(at, span), steps))
        case "tf_crop_and_resize":
            start, end = stretch.region
            spread = add(multiply(span, start), divide(multiply(multiply(at, end - start), span), steps))
            return where(is_single, multiply(span, (start + end) / 2), spread)


def _nearest(at: Value, rounding: Rounding | None, scale: Value) -> Value:
    match rounding:
        case None:
            whole = where(less(scale, 1), ew.ceil(at), ew.floor(at))
        case "floor":
            whole = ew.floor(at)
        case "ceil":
            whole = ew.ceil(at)
        case "round_prefer_floor":
            whole = ew.ceil(subtract(at, 0.5))
        case "round_prefer_ceil":
            whole = ew.floor(add(at, 0.5))
    return cast(whole, I64)


def _interpolate(x: Value, at: Value, stretch: Stretch, sampling: Sampling) -> Value:
    if not x.dtype.is_float:
        raise UnsupportedError(f"{sampling.interpolation} interpolation is not implemented for {x.dtype.value}")
    old, support = x.shape[stretch.axis], 1 if sampling.interpolation == "linear" else 2
    scale = _known_scale(old, stretch) if sampling.antialias else 1
    if scale is None:
        return _filter_of_any_width(x, at, stretch, sampling, support)
    narrowing = min(scale, 1)
    radius = math.ceil(support / narrowing)
    if 2 * radius > _WIDEST_FILTER:
        raise UnsupportedError(f"an antialiasing filter may span at most {_WIDEST_FILTER} elements")
    taps = [add(ew.floor(at), offset) for offset in range(1 - radius, radius + 1)]
    weights = [_tap_weight(tap, at, old, narrowing, sampling) for tap in taps]
    if sampling.exclude_outside or narrowing < 1:
        total = reduce(add, weights)
        weights = [divide(weight, total) for weight in weights]
    # A gather moves a position outside the axis to its nearer end, which repeats the edge.
    samples = [x.graph.add(Gather(stretch.axis), x, cast(tap, I64)) for tap in taps]
    factors = [along_axis(cast(weight, x.dtype), samples[0], stretch.axis) for weight in weights]
    return reduce(add, map(_weighted if narrowing < 1 else multiply, samples, factors))


def _filter_of_any_width(x: Value, at: Value, stretch: Stretch, sampling: Sampling, support: int) -> Value:
    """Antialiasing by a ratio of symbolic sizes. The number of taps is one too, so they get an axis."""
    graph, axis, old, at = x.graph, stretch.axis, x.shape[stretch.axis], unsqueeze(at, [1])
    radius = maximum(ceil_div(support * old, maximum(stretch.length, 1)), support)
    taps = add(ew.floor(at), cast(add(positions(graph, 2 * radius), graph.sizes(1 - radius)), F32))
    weights = _tap_weight(
        taps, at, old, ew.minimum(divide(_real(graph, stretch.length), _real(graph, old)), 1), sampling
    )
    weights = cast(divide(weights, reduce_axes(Reducer.SUM, weights, [1])), x.dtype)
    samples = graph.add(Gather(axis), x, cast(taps, I64))
    terms = _weighted(samples, unsqueeze(weights, range(2, samples.rank - axis)))
    return squeeze(reduce_axes(Reducer.SUM, terms, [axis + 1]), [axis + 1])


def _weighted(samples: Value, weights: Value) -> Value:
    """An antialiasing filter has room for the most taps that any position needs, and gives the spare ones no weight."""
    terms = multiply(samples, weights)
    return where(ew.equal(weights, 0), 0, terms) if samples.graph.strict_math else terms


def _tap_weight(tap: Value, at: Value, old: Size, narrowing: Value | float, sampling: Sampling) -> Value:
    distance = multiply(ew.absolute(subtract(tap, at)), narrowing)
    weight = filter_weight(distance, sampling.interpolation, sampling.cubic_coefficient)
    if not sampling.exclude_outside:
        return weight
    return where(ew.bit_or(less(tap, 0), less(_real(tap.graph, old - 1), tap)), 0, weight)


def _known_scale(old: Size, stretch: Stretch) -> float | None:
    if stretch.scale is None and isinstance(old, int) and isinstance(stretch.length, int):
        return stretch.length / old if stretch.length else 1
    if isinstance(stretch.scale, Value):
        raise UnsupportedError("antialiasing needs sizes, or scales that are known at compile time")
    return stretch.scale


def filter_weight(distance: Value, interpolation: Interpolation, a: float = -0.75) -> Value:
    """The weight of a sample: a triangle, or Keys's cubic with the coefficient `a`."""
    if interpolation == "linear":
        return ew.maximum(subtract(1, distance), 0)
    near, far = (
        reduce(lambda total, c: add(multiply(total, distance), c), rest, distance.graph.constant(first, distance.dtype))
        for first, *rest in ((a + 2, -(a + 3), 0, 1), (a, -5 * a, 8 * a, -4 * a))
    )
    return where(less(distance, 1), near, where(less(distance, 2), far, 0))
