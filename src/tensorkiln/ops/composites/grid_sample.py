"""Sampling an image at positions that the network computes."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import pick
from tensorkiln.ops.composites.resize import Interpolation, filter_weight
from tensorkiln.ops.composites.shaping import require_sizes, split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.elementwise import absolute, add, cast, divide, floor, multiply, subtract, where
from tensorkiln.ops.primitives.reindex import reshape, with_shape

Border: TypeAlias = Literal["zeros", "border", "reflection"]


class _Tap(NamedTuple):
    position: Value
    """Always on the axis."""
    is_inside: Value
    weight: Value


def grid_sample(x: Value, grid: Value, interpolation: Interpolation, border: Border, align_corners: bool) -> Value:
    """`x` is channels last. The grid's last axis holds coordinates from -1 to 1, the innermost axis of `x` first."""
    count, message = x.rank - 2, f"the grid {grid.type} does not fit {x.type}"
    if count < 1 or grid.rank != x.rank or grid.shape[-1] != count or not grid.dtype.is_float:
        raise ModelError(message)
    if not x.dtype.is_float or count > 3:
        raise UnsupportedError("only floating-point images of up to three axes can be sampled")
    x.graph.require_equal(x.shape[0], grid.shape[0], message)
    coordinates = [reshape(column, grid.shape[:-1]) for column in split(grid, count + 1, [1] * count)]
    pixels = []
    for at, size in zip(reversed(coordinates), x.shape[1:-1], strict=True):
        span, start = _extent(at, size, align_corners)
        pixels.append(add(multiply(multiply(add(at, 1), 0.5), span), start))
    return sample_at(x, pixels, interpolation, border, align_corners)


def affine_grid(theta: Value, batch: Size, space: Shape, align_corners: bool) -> Value:
    """The grid on which `grid_sample` applies `[batch, axes, axes + 1]` matrices to the coordinates of an image."""
    graph, count = theta.graph, len(space)
    require_sizes(graph, space)
    theta = with_shape(theta, (batch, count, count + 1), f"{theta.type} does not fit {batch} images of {list(space)}")
    *factors, grid = (reshape(column, (batch, *[1] * count, count)) for column in split(theta, 2, [1] * (count + 1)))
    for axis, (size, factor) in enumerate(zip(space, reversed(factors), strict=True), 1):
        at = cast(positions(graph, size, axis, count + 2), theta.dtype)
        span, start = _extent(at, size, align_corners)
        coordinate = subtract(divide(multiply(subtract(at, start), 2), ew.maximum(span, 1)), 1)
        grid = add(multiply(coordinate, factor), grid)
    return grid


def sample_at(
    x: Value,
    pixels: Sequence[Value],
    interpolation: Interpolation,
    border: Border = "zeros",
    align_corners: bool = True,
) -> Value:
    """`x` is channels last. For each of its spatial axes there is a tensor of positions, with the batch first."""
    taps = [
        _taps(at, size, interpolation, border, align_corners) for at, size in zip(pixels, x.shape[1:-1], strict=True)
    ]
    rank = pixels[0].rank
    batch, terms = positions(x.graph, pixels[0].shape[0], 0, rank), []
    for corner in itertools.product(*taps):
        sample = pick(x, [batch, *(tap.position for tap in corner)])
        if border == "zeros":
            sample = where(unsqueeze(reduce(ew.bit_and, (tap.is_inside for tap in corner)), [rank]), sample, 0)
        if interpolation != "nearest":
            weight = reduce(multiply, (tap.weight for tap in corner))
            sample = multiply(sample, unsqueeze(cast(weight, x.dtype), [rank]))
        terms.append(sample)
    return reduce(add, terms)


def _extent(at: Value, size: Size, align_corners: bool) -> tuple[Value, float]:
    """How many pixels lie between the coordinates -1 and 1, and where the first of these is."""
    return cast(at.graph.sizes(size - 1 if align_corners else size), at.dtype), 0 if align_corners else -0.5


def _taps(at: Value, size: Size, interpolation: Interpolation, border: Border, align_corners: bool) -> list[_Tap]:
    at.graph.require(size - 1, "cannot sample an empty image")
    last, (span, start) = cast(at.graph.sizes(size - 1), at.dtype), _extent(at, size, align_corners)

    def brought_inside(position: Value) -> Value:
        if border == "reflection":
            period, distance = ew.maximum(add(span, span), 1), absolute(subtract(position, start))
            phase = subtract(distance, multiply(floor(divide(distance, period)), period))
            position = add(ew.minimum(phase, subtract(period, phase)), start)
        return clip(position, 0, last)

    # The cubic filter treats each of its taps by itself, where the others move the sample as a whole.
    if border != "zeros" and interpolation != "cubic":
        at = brought_inside(at)
    offsets = range(2) if interpolation == "linear" else range(-1, 3)
    wholes = [ew.round_even(at)] if interpolation == "nearest" else [add(floor(at), offset) for offset in offsets]
    return [
        _Tap(
            cast(where(ew.is_nan(inside := brought_inside(whole)), 0, inside), I64),
            ew.equal(inside, whole),
            filter_weight(absolute(subtract(whole, at)), interpolation),
        )
        for whole in wholes
    ]
