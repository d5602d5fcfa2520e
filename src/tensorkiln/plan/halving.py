"""`weights="float16"`: how a weight is stored in half the bytes, and the kernels that widen it when the model opens.

float16 spans far fewer powers of two than float32, and a folded scale may put any channel anywhere. So a weight that
leaves its range is seen as it is stored, as `[panels, rows, columns]`, and gets a power of two for each row and for
each column of each panel. A slice along any of the weight's own axes is made of whole rows or of whole columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import F16, F32, Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Symbol, highest, symbol
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.layout import Layout
from tensorkiln.ops.primitives.conversions import widened
from tensorkiln.ops.primitives.elementwise import multiply
from tensorkiln.ops.primitives.halves import keep_their_digits
from tensorkiln.plan.storing import beside, divided, parts, store

_FEWEST_HALVED = 1024
"""Smaller weights, such as most biases, keep their precision. They are a tiny share of a file."""
_SCALED_PEAK_EXPONENT = 14
"""A scaled peak is from 2^14 to 2^15, which leaves the most room below it and cannot round to infinity."""
_MOST_LOST_SHARE = 1e-5
"""Of normally distributed weights, about 1e-8 are so far below their peak. A mask with a bias in it has far more."""

_HALVES = symbol("halves", 0, LARGEST_DIMENSION, 1 << 20)
_PANELS, _ROWS, _COLUMNS = (
    symbol(name, 1, LARGEST_DIMENSION, size) for name, size in (("panels", 64), ("rows", 1024), ("columns", 16))
)


def widening_groups() -> list[Group]:
    """The kernels that turn any weight back into float32: without scales, and with them."""
    graph = Graph()
    plain = widened(graph.add_input("halves", TensorType(F16, (_HALVES,))))
    wide = widened(graph.add_input("scaled", TensorType(F16, (_PANELS, _ROWS, _COLUMNS))))
    by_row = multiply(wide, graph.add_input("row_scales", TensorType(F32, (_ROWS, 1))))
    by_column = multiply(by_row, graph.add_input("column_scales", TensorType(F32, (_PANELS, 1, _COLUMNS))))
    return [Group(None, (), (plain,)), Group(None, (), (wide, by_row, by_column))]


@dataclass(frozen=True)
class Halved:
    """A call of the kernel of one of the `widening_groups`."""

    group: int
    sizes: Mapping[Symbol, int]
    inputs: Sequence[tuple[int, Callable[[Array], None]]]
    """For each, its bytes in the weight pool and what fills them."""


def halved(data: Array, layout: Layout) -> Halved | None:
    """None for a weight that is to stay as it is. Infinities and NaNs, as in a mask, survive."""
    count = highest(layout.size(data.shape))
    if data.dtype != np.float32 or data.size < _FEWEST_HALVED or count > LARGEST_DIMENSION:
        return None
    panel_axes, column_axes = _panel_and_column_axes(data, layout)
    row_axes = tuple(axis for axis in range(data.ndim) if axis not in column_axes)
    column_peaks, row_peaks = _peaks(data, [row_axes, column_axes])
    if keep_their_digits(column_peaks) and keep_their_digits(row_peaks):
        return Halved(0, {_HALVES: count}, [_pooled(data, layout, F16.numpy)])

    column_scales = _power_of_two(column_peaks, 0)
    (scaled_row_peaks,) = _peaks(data, [column_axes], [column_scales])
    row_scales = _power_of_two(scaled_row_peaks, -_SCALED_PEAK_EXPONENT)
    divisors = column_scales, row_scales
    inputs = [
        _pooled(data, layout, F16.numpy, divisors),
        _pooled(row_scales, Layout(layout.order), F32.numpy),
        _pooled(column_scales, layout, F32.numpy),
    ]
    is_smaller = sum(size for size, _ in inputs) < count * F32.bytes
    may_round_to_infinity = column_peaks.max() > np.finfo(np.float32).max / 2
    if not is_smaller or may_round_to_infinity or _loses_small_numbers(data, divisors):
        return None
    stored = static_shape(layout.stored_shape(data.shape))
    panels = math.prod(stored[:panel_axes])
    return Halved(1, {_PANELS: panels, _ROWS: row_scales.size, _COLUMNS: count // panels // row_scales.size}, inputs)


def _panel_and_column_axes(data: Array, layout: Layout) -> tuple[int, tuple[int, ...]]:
    """How many of the stored axes number the panels, and the weight's axes that together pick a column."""
    if layout.panel_axis is None or layout.panel_width == 1:
        return 0, tuple(axis for axis in layout.order if data.shape[axis] > 1)[-1:]
    outer = layout.order.index(layout.panel_axis) + 1
    return outer, layout.order[:outer]


def _pooled(
    data: Array, layout: Layout, dtype: np.dtype[np.generic], divisors: Sequence[Array] = ()
) -> tuple[int, Callable[[Array], None]]:
    return highest(layout.size(data.shape)) * dtype.itemsize, partial(store, data, layout, dtype, divisors=divisors)


def _peaks(data: Array, over: Sequence[tuple[int, ...]], divisors: Sequence[Array] = ()) -> list[Array]:
    """The largest finite magnitudes, over each set of axes."""
    found = [np.zeros([1 if n in axes else size for n, size in enumerate(data.shape)], np.float32) for axes in over]
    for where, part in parts(data):
        sizes = np.abs(divided(part, divisors, where))
        np.copyto(sizes, 0, where=~np.isfinite(sizes))
        for axes, peaks in zip(over, found, strict=True):
            np.maximum(own := beside(peaks, where), sizes.max(axes, keepdims=True), out=own)
    return found


def _power_of_two(peaks: Array, shift: int) -> Array:
    """That below each peak, times `2 ** shift`. It is never subnormal, since a GPU may flush those."""
    exponents = np.frexp(peaks)[1] - 1 + shift
    return np.asarray(np.ldexp(np.float32(1), np.maximum(exponents, np.finfo(np.float32).minexp)))


def _loses_small_numbers(data: Array, divisors: Sequence[Array]) -> bool:
    """Whether making room for the peaks costs numbers the digits that they would have in float16 as they are."""
    lost, least = 0, np.finfo(np.float16).smallest_normal
    for where, part in parts(data):
        sizes = np.abs(part)
        lost += int(np.count_nonzero((sizes >= least) & (divided(sizes, divisors, where) < least)))
    return bool(lost > _MOST_LOST_SHARE * data.size)
