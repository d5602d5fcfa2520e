"""Winograd convolution: a tile of outputs in fewer multiplications, by a bilinear algorithm along each axis.

An algorithm takes a few taps. A filter that is longer, or has a stride that the algorithm does not, is cut into
*parts*, whose products are summed like those of further channels. With a dilation, a tile's pixels lie that far apart.
A NaN or an infinity in the input spreads over its whole tile.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.algorithms.bilinear import POINT_COUNTS, Bilinear, Polyphase, ToomCook
from tensorkiln.core.indexing import flatten, unflatten
from tensorkiln.core.symbolic import Shape, Size, ceil_div, highest, index, product
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, compute, define
from tensorkiln.kernel.expr import Expr, Operand, case, guard
from tensorkiln.ops.primitives.movement import padded
from tensorkiln.ops.primitives.window import Window

_MOST_POINTS = 6**3
"""Of a tile. With more, the error would pass that of 8 points on two axes, and a tile would not fit in L1."""


@dataclass(frozen=True)
class AxisTiling:
    """How one spatial axis is cut into tiles, and the filter along it into parts."""

    transform: Bilinear
    size: int
    stride: int
    dilation: int

    @property
    def _phases(self) -> int:
        """A part has every so many taps."""
        return self.stride // self.transform.stride

    @property
    def parts(self) -> int:
        return self._phases * -(-self.size // (self._phases * self.transform.taps))

    @property
    def products(self) -> float:
        """For each output."""
        return self.parts * self.transform.points / self.transform.outputs

    @property
    def span(self) -> int:
        """The outputs that as many tiles as the dilation cover between them."""
        return self.transform.outputs * self.dilation

    def count(self, outputs: Size) -> Size:
        return ceil_div(outputs, self.span) * self.dilation

    def output(self, tile: Size, step: Size) -> Size:
        return tile // self.dilation * self.span + tile % self.dilation + step * self.dilation

    def tap(self, part: Size, step: Size) -> Size:
        """It may lie past the filter's end."""
        return (part // self._phases * self.transform.taps + step) * self._phases + part % self._phases

    def pixel(self, tile: Size, part: Size, step: Size) -> Size:
        """In the padded image."""
        return self.output(tile, 0) * self.stride + self.tap(part, step) * self.dilation


def tilings_with(transforms: Sequence[Bilinear], window: Window) -> list[AxisTiling]:
    return list(map(AxisTiling, transforms, window.size, window.strides, window.dilations))


def worthwhile_tilings(window: Window) -> Iterator[list[AxisTiling]]:
    """For each number of points, the algorithms that multiply least. A volume's depth may take fewer points."""
    axes = list(zip(window.size, window.strides, window.dilations, strict=True))
    for points in POINT_COUNTS:
        last_two = [_best_tiling(points, *axis) for axis in axes[-2:]]
        for outer in dict.fromkeys(tuple(_best_tiling(n, *axis) for axis in axes[:-2]) for n in (1, 4, min(points, 6))):
            tilings = [*outer, *last_two]
            if 1 < highest(product(each.transform.points for each in tilings)) <= _MOST_POINTS:
                yield tilings


def _best_tiling(points: int, size: int, stride: int, dilation: int) -> AxisTiling:
    """The identity comes first, so it is taken unless another saves products. Each part costs a transform too."""
    transforms: list[Bilinear] = [ToomCook(1, 1), *(ToomCook(points - taps + 1, taps) for taps in range(2, points))]
    if stride > 1 and size == stride + 1 and points > 1:
        transforms = [Polyphase(ToomCook(points - 1, 2), stride)]
    options = [AxisTiling(each, size, stride, dilation) for each in transforms]
    return min(options, key=lambda option: (option.products, option.parts))


class WinogradStages(NamedTuple):
    """Each chain starts with its plain source, and has one more stage for each transformed axis."""

    filters: list[Stage]
    """`[*points, group, part, inputs, outputs]`."""
    inputs: list[Stage]
    """`[*points, group, tile, part, inputs]`."""
    sums: Stage
    outputs: list[Stage]
    """`[*points, group, tile, outputs]`, and in the end `[*pixel in the tile, group, tile, outputs]`."""
    position: Shape
    """Where an element of the last stage is in the convolution's result, ..."""
    margins: Shape
    """... if none of these is negative. Tiles overhang the image."""


def winograd(
    x: Tensor,
    filters: Tensor,
    window: Window,
    tilings: Sequence[AxisTiling],
    times: Times = operator.mul,
    fill: Operand = 0,
) -> WinogradStages:
    """What `Conv` computes."""
    groups, *_, channels, outputs = filters.shape
    images, *space, _ = window.result_shape(x.shape, outputs)
    grid = (images, *(each.count(size) for each, size in zip(tilings, space, strict=True)))
    transforms, parts = [each.transform for each in tilings], [each.parts for each in tilings]
    ends = (
        each.pixel(n - 1, each.parts - 1, each.transform.points - 1) for each, n in zip(tilings, grid[1:], strict=True)
    )
    sides = zip(window.padding, x.shape[1:-1], ends, strict=True)
    source = padded(x, ((0, 0), *((before, end + 1 - before - size) for (before, _), size, end in sides), (0, 0)), fill)

    def tap(*i: Size) -> Expr:
        *steps, group, part, channel, output = i
        at = list(map(AxisTiling.tap, tilings, unflatten(part, parts), steps))
        margins = [size - 1 - place for size, place in zip(window.size, at, strict=True)]
        return guard(margins, filters[group, *at, channel, output], 0)

    def pixel(*i: Size) -> Expr:
        *steps, group, tile, part, channel = i
        image, *corner = unflatten(tile, grid)
        at = map(AxisTiling.pixel, tilings, corner, unflatten(part, parts), steps)
        return source[image, *at, group * channels + channel]

    points, terms = tuple(each.points for each in transforms), (product(parts), channels)
    taps = compute("taps", (*(each.taps for each in transforms), groups, *terms, outputs), tap)
    patches = compute("patches", (*points, groups, product(grid), *terms), pixel)
    left = _along_each_axis("spectrum", patches, transforms, lambda t, line: t.of_input(line))
    right = _along_each_axis("response", taps, transforms, lambda t, line: t.of_filter(line))
    term = tuple(map(index, ("part", "channel"), terms))

    def dot(*i: Size) -> Reduction:
        return Reduction(Reducer.SUM, term, times(left[-1][*i[:-1], *term], right[-1][*i[:-2], *term, i[-1]]))

    sums = compute("sums", (*points, groups, product(grid), outputs), dot)
    products = compute("products", sums.shape, lambda *i: sums[i])
    results = _along_each_axis("pixels", products, transforms, lambda t, line: t.to_outputs(line))
    *steps, group, tile, output = results[-1].axes
    image, *corner = unflatten(tile, grid)
    at = list(map(AxisTiling.output, tilings, corner, steps))
    margins = tuple(size - 1 - place for size, place in zip(space, at, strict=True))
    return WinogradStages(
        right, left, sums, results, (image, *at, flatten((group, output), (groups, outputs))), margins
    )


def _along_each_axis(
    name: str, source: Stage, transforms: Sequence[Bilinear], apply: Callable[[Bilinear, list[Expr]], list[Expr]]
) -> list[Stage]:
    def along(before: Stage, axis: int, transform: Bilinear) -> Stage:
        length = highest(before.shape[axis])
        outer, inner = before.axes[:axis], before.axes[axis + 1 :]
        line = apply(transform, [before[*outer, n, *inner] for n in range(length)])
        position = index(before.axes[axis].name, len(line))
        return define(name, (*outer, position, *inner), case(position, line))

    chain = [source]
    for axis, transform in enumerate(transforms):
        if transform.points > 1:
            chain.append(along(chain[-1], axis, transform))
    return chain
