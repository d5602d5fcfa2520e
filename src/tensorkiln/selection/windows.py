"""A window as the kernel families see it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorkiln.core.indexing import is_static, stride_along
from tensorkiln.core.symbolic import Shape, product, typical
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of
from tensorkiln.ops.primitives.window import ClampedWindow, Window, clamped
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.clamped import TapAxis, TapBounds
from tensorkiln.schedules.cpu.contraction import Halo
from tensorkiln.schedules.cpu.depthwise import Orders
from tensorkiln.schedules.family import Epilogue

_WORTH_CLAMPING = 0.7
"""The share of the taps that meet the image."""


def padded_source(sums: Stage) -> Stage:
    source = sums.sources[0]
    assert isinstance(source, Stage)
    return source


def halo_of(window: Window, row_length: int | None = None) -> Halo:
    (*_, down, across), (*_, height, width) = (1, *window.strides), (1, *window.reach)
    halo = Halo((down, across), (height, width), row_length)
    if isinstance(window, ClampedWindow):
        *_, rows, columns = map(sized, (1, *window.source_space))
        return replace(halo, most=(rows, columns))
    return halo


def orders_of(epilogue: Epilogue, x: Tensor, result_shape: Shape) -> Orders:
    axes = axes_of(result_shape)
    _, offset = epilogue.apply(axes, Tensor("element", x.dtype, ())[()])
    written = next((n for n, axis in enumerate(axes) if stride_along(offset, axis) == 1), len(axes) - 1)
    read = Access(alias("source", x)).contiguous_axis()
    return Orders((read - len(axes), sized(product(x.shape))), (written - len(axes), sized(product(result_shape))))


def window_forms(window: Window, shape: Shape) -> Iterator[Window]:
    """With its padding stored, or clamped. Stored wide padding has no bound on its waste, so it needs a known size."""
    if is_static(shape[1:-1]) or not window.has_wide_padding:
        yield window
    other = clamped(window, shape)
    if window.has_wide_padding or tap_bounds(other, (0,) * len(shape)).visited(1) < _WORTH_CLAMPING:
        yield other


def tap_bounds(window: ClampedWindow, position: Shape) -> TapBounds:
    _, *counts, _ = window.result_shape((1, *window.space, 1), 1)
    befores = (typical(before) for before, _ in window.padding)
    steps = window.size, window.strides, window.dilations
    axes = map(TapAxis, *steps, befores, map(sized, window.space), map(sized, counts))
    return TapBounds(tuple(axes), window.bounds(position))
