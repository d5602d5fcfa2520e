"""The ways to compute a convolution, of floats or of bytes, as Winograd's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorkiln.algorithms import integer_winograd
from tensorkiln.algorithms.winograd import AxisTiling, tilings_with, winograd, worthwhile_tilings
from tensorkiln.core.dtypes import F32, I16
from tensorkiln.core.symbolic import Shape, at_most, product, symbols_of
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, alias
from tensorkiln.kernel.expr import Guard
from tensorkiln.kernel.instructions import dot_product_for, multiply_add_for
from tensorkiln.ops.primitives.integer import IntegerConv
from tensorkiln.ops.primitives.window import Window
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.winograd import SourceStaging, TileGrid, Winograd
from tensorkiln.schedules.family import Epilogue
from tensorkiln.selection.integer import Words
from tensorkiln.selection.operands import is_view

_FEWEST_CHANNELS = 8
"""With fewer, the transforms' vectors would be part empty."""
_CHEAP_NODES = 8
"""Tiles overlap, so an inlined input is computed about twice."""
_WIDEST_SPAN = {1: 64, 2: 12, 3: 8}
"""By the number of axes, for one of unknown size. A smaller image would leave most of a dilated tile empty."""


def winograd_convolutions(
    target: Target, epilogue: Epilogue, window: Window, x: Tensor, filters: Tensor
) -> Iterator[Winograd]:
    groups, *_, inputs, outputs = filters.shape
    if not (at_most(_FEWEST_CHANNELS, inputs) and filters.is_constant and x.dtype == F32):
        return
    source, result = alias("source", x), window.result_shape(x.shape, groups * outputs)
    staging, direct = _staging_of(source, window), _direct_products(window, result)
    for tilings in worthwhile_tilings(window):
        if all(
            _suits_any_size(each, len(tilings))
            for each, n in zip(tilings, result[1:], strict=False)
            if not isinstance(n, int)
        ):
            stages, grids = winograd(source, filters, window, tilings), _grids(window, tilings, x.shape, result)
            yield Winograd(target, epilogue, multiply_add_for(target), *stages, direct, source, staging, *grids)


def exact_winograd_convolutions(
    target: Target, epilogue: Epilogue, op: IntegerConv, x: Tensor, filters: Tensor, fill: Tensor
) -> Iterator[Winograd]:
    words, window = Words(dot_product_for(target, I16)), op.window
    is_plain = filters.shape[0] == 1 and max(window.strides + window.dilations) == 1 and len(window.size) <= 2
    if not (is_plain and max(window.size) > 1 and at_most(_FEWEST_CHANNELS, x.shape[-1] // 2)):
        return
    source, pairs = words.activations(x), words.weights(filters, x, borrowing=True)
    result = window.result_shape(x.shape, filters.shape[-1])
    staging = SourceStaging.INLINE if is_view(alias("bytes", x), contiguous=True) else SourceStaging.STEP
    direct = _direct_products(window, result)
    for points in (count for count in integer_winograd.POINT_COUNTS if count > max(window.size)):
        if transforms := integer_winograd.exact_transforms(points, window.size, op.result_bits):
            tilings = tilings_with(transforms, window)
            stages = winograd(source, pairs, window, tilings, words.instruction, words.fill(fill[()]))
            grids = _grids(window, tilings, source.shape, result)
            yield Winograd(target, epilogue, words.instruction, *stages, direct, source, staging, *grids)


def _staging_of(source: Stage, window: Window) -> SourceStaging:
    access, channel = Access(source), source.axes[-1]
    if access.contiguous_axis() != len(source.axes) - 1:
        return SourceStaging.STEP
    if any(isinstance(node, Guard) and channel in symbols_of(node.margin) for node in access.nodes):
        # A concatenation. A dilated tile's pixels lie too far apart to copy all between them.
        return SourceStaging.TILE if max(window.dilations) == 1 else SourceStaging.STEP
    return SourceStaging.INLINE if len(access.nodes) <= _CHEAP_NODES else SourceStaging.STEP


def _suits_any_size(tiling: AxisTiling, rank: int) -> bool:
    return tiling.dilation == 1 or tiling.span <= _WIDEST_SPAN.get(rank, 0)


def _grids(window: Window, tilings: Sequence[AxisTiling], source: Shape, result: Shape) -> tuple[TileGrid, TileGrid]:
    """Dilated tiles interleave, but on average they advance as others do."""
    grid = (result[0], *map(AxisTiling.count, tilings, result[1:-1]))
    outputs = tuple(each.transform.outputs for each in tilings)
    strides = tuple(count * each.stride for count, each in zip(outputs, tilings, strict=True))
    reach = tuple(stride + max(each.size - each.stride, 0) for stride, each in zip(strides, tilings, strict=True))
    *outer, last = (-before for before, _ in window.padding)
    # Along a row, a tile's first pixels are those of the tile before.
    starts = (*outer, last + (reach[-1] - strides[-1]) * tilings[-1].dilation)
    return TileGrid(source, grid, strides, starts, reach), TileGrid(result, grid, outputs, (0,) * len(outputs), outputs)


def _direct_products(window: Window, result: Shape) -> int:
    return sized(product(result[:-1])) * math.prod(window.size)
