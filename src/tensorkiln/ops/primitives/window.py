"""Sliding windows over channels-last tensors, `[batch, *space, channels]`: convolution and pooling."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.core.dtypes import Array, dtype_of
from tensorkiln.core.errors import ModelError, SymbolicSizeError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import (
    Shape,
    Size,
    Symbol,
    at_most,
    ceil_div,
    highest,
    index,
    lowest,
    maximum,
    minimum,
    typical,
)
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, axes_of, compute
from tensorkiln.kernel.expr import Operand
from tensorkiln.ops.primitives.movement import Padding, padded, padded_shape
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.reindex import reindex, reshape, respell, slice_axis, transpose

_WIDE_PADDING, _WIDE_DILATED = 32, 8


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    def __post_init__(self) -> None:
        if len({len(self.size), len(self.strides), len(self.dilations), len(self.padding)}) != 1:
            raise ModelError("the kernel shape, strides, dilations and pads must have the same number of axes")
        if min(self.size + self.strides + self.dilations, default=0) < 1:
            raise ModelError("the kernel shape, strides and dilations must be positive")

    def __str__(self) -> str:
        parts = {"": self.size, "stride ": self.strides, "dilation ": self.dilations}
        shown = [label + "x".join(map(str, sizes)) for label, sizes in parts.items() if not label or max(sizes) > 1]
        return " ".join(shown + [f"padding {list(self.padding)}"] * self.is_padded)

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.padding)

    @property
    def has_wide_padding(self) -> bool:
        """So wide that on a small image most taps would lie in it."""
        axes = zip(self.padding, self.dilations, strict=True)
        return any(typical(n) >= (_WIDE_DILATED if d > 1 else _WIDE_PADDING) for pair, d in axes for n in pair)

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    @property
    def taps(self) -> tuple[Symbol, ...]:
        return axes_of(self.size, "tap")

    def slack(self, shape: Shape) -> Shape:
        """How far the window can move along each spatial axis."""
        space = padded_shape(shape[1:-1], self.padding)
        return tuple(size - reach for size, reach in zip(space, self.reach, strict=True))

    def result_shape(self, shape: Shape, channels: Size) -> Shape:
        return (
            shape[0],
            *(room // stride + 1 for room, stride in zip(self.slack(shape), self.strides, strict=True)),
            channels,
        )

    def source(self, x: Tensor, fill: Operand) -> Stage:
        return padded(x, ((0, 0), *self.padding, (0, 0)), fill)

    def under_taps(self, position: Sequence[Size]) -> Shape:
        """The batch and spatial index in the padded source, for a position in the result."""
        moves = zip(position[1:-1], self.strides, self.taps, self.dilations, strict=True)
        return (position[0], *(at * stride + tap * dilation for at, stride, tap, dilation in moves))

    def taps_inside(self, axis: int, length: Size, position: Size) -> tuple[Size, Size]:
        """Along a spatial axis of this length: where the taps that meet the image would start and stop."""
        first = self.padding[axis][0] - position * self.strides[axis]
        return ceil_div(first, self.dilations[axis]), ceil_div(first + length, self.dilations[axis])

    def shifted(self, dimensions: Dimensions, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap, with the elements that pass under it."""
        x = np.pad(x, [(0, 0), *(dimensions.shape(pair) for pair in self.padding), (0, 0)], constant_values=fill)
        for tap in itertools.product(*map(range, self.size)):
            moves = zip(tap, self.dilations, x.shape[1:-1], self.reach, self.strides, strict=True)
            yield tap, x[:, *(slice(t * d, t * d + size - reach + 1, stride) for t, d, size, reach, stride in moves)]


@dataclass(frozen=True)
class ClampedWindow(Window):
    """The same window on a source with one pixel of padding, to which the taps that lie further out are moved."""

    space: Shape

    @property
    def _border(self) -> Padding:
        return tuple((minimum(before, 1), minimum(after, 1)) for before, after in self.padding)

    @property
    def source_space(self) -> Shape:
        return padded_shape(self.space, self._border)

    def source(self, x: Tensor, fill: Operand) -> Stage:
        return padded(x, ((0, 0), *self._border, (0, 0)), fill)

    def under_taps(self, position: Sequence[Size]) -> Shape:
        image, *places = super().under_taps(position)
        axes = zip(places, self.padding, self._border, self.source_space, strict=True)
        return image, *(minimum(maximum(at - wide[0] + thin[0], 0), size - 1) for at, wide, thin, size in axes)

    def bounds(self, position: Sequence[Size]) -> list[tuple[Size, Size]]:
        """Of each axis's taps, for a position in the result."""
        return [self.taps_inside(axis, length, position[1 + axis]) for axis, length in enumerate(self.space)]


def clamped(window: Window, shape: Shape) -> ClampedWindow:
    return ClampedWindow(window.size, window.strides, window.dilations, window.padding, shape[1:-1])


@dataclass(frozen=True)
class Windowed(Op):
    window: Window

    @property
    def sizes(self) -> Shape:
        return tuple(amount for pair in self.window.padding for amount in pair)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.window.result_shape(operands[0].shape, operands[0].shape[-1]))


@dataclass(frozen=True)
class Conv(Windowed, Primitive):
    """The filters are `[groups, *window, inputs per group, outputs per group]`."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, filters = operands
        return TensorType(x.dtype, self.window.result_shape(x.shape, filters.shape[0] * filters.shape[-1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, filters = operands
        groups, *_, inputs, outputs = filters.shape
        total: Array = np.zeros((), x.dtype)
        for tap, under in self.window.shifted(dimensions, x, 0):
            rows = under.reshape(math.prod(under.shape[:-1]), groups, inputs).transpose(1, 0, 2)
            total = total + (rows @ np.moveaxis(filters, 0, -3)[tap]).transpose(1, 0, 2).reshape(
                *under.shape[:-1], groups * outputs
            )
        return total

    def algorithm(self, *operands: Tensor, times: Times = operator.mul, fill: Operand = 0) -> Stage:
        x, filters = operands
        groups, *_, inputs, outputs = filters.shape
        source, taps, channel = self.window.source(x, fill), self.window.taps, index("channel", inputs)

        def element(*i: Size) -> Reduction:
            group, output = i[-1] // outputs, i[-1] % outputs
            pixel = source[*self.window.under_taps(i), group * inputs + channel]
            term = times(pixel, filters[group, *taps, channel, output])
            return Reduction(Reducer.SUM, (*taps, channel), term)

        return compute("sum", self.window.result_shape(x.shape, groups * outputs), element)


@dataclass(frozen=True)
class Depthwise(Windowed, Primitive):
    """A convolution of each channel by itself. The filters are `[*window, channels]`."""

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, filters = operands
        return np.asarray(sum(under * filters[tap] for tap, under in self.window.shifted(dimensions, x, 0)))

    def algorithm(self, *operands: Tensor) -> Stage:
        x, filters = operands
        source, taps = self.window.source(x, 0), self.window.taps

        def element(*i: Size) -> Reduction:
            return Reduction(Reducer.SUM, taps, source[*self.window.under_taps(i), i[-1]] * filters[*taps, i[-1]])

        return compute("sum", self.window.result_shape(x.shape, x.shape[-1]), element)


@dataclass(frozen=True)
class Pool(Windowed, Primitive):
    """Padding holds the reducer's identity."""

    reducer: Reducer

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,) = operands
        layers = [under for _, under in self.window.shifted(dimensions, x, self.reducer.identity(dtype_of(x)).value)]
        return np.asarray(UFUNCS[self.reducer].reduce(np.stack(layers)))

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,) = operands
        source = self.window.source(x, self.reducer.identity(x.dtype).value)

        def element(*i: Size) -> Reduction:
            return Reduction(self.reducer, self.window.taps, source[*self.window.under_taps(i), i[-1]])

        return compute("pooled", self.window.result_shape(x.shape, x.shape[-1]), element)


def _require_fit(x: Value, window: Window) -> None:
    if x.rank != len(window.size) + 2:
        raise ModelError(
            f"a window with {len(window.size)} axes needs a tensor of rank {len(window.size) + 2}, not {x.rank}"
        )
    for room in window.slack(x.shape):
        x.graph.require(room, f"a window of {window} does not fit in an image of size {list(x.shape[1:-1])}")


def slide(op: Conv | Depthwise | Pool, x: Value, *filters: Value) -> Value:
    """Add the operator, without the first and last taps of each axis that meet nothing but padding."""
    window, counts = op.window, op.window.result_shape(x.shape, 0)[1:-1]
    size, padding = list(window.size), list(window.padding)
    for axis, count in enumerate(counts):
        length, (before, after), dilation = x.shape[1 + axis], padding[axis], window.dilations[axis]
        first = max(lowest(window.taps_inside(axis, length, count - 1)[0]), 0)
        stop = min(highest(window.taps_inside(axis, length, 0)[1]), size[axis])
        if 0 < stop - first < size[axis]:
            before, after = before - first * dilation, after - (size[axis] - stop) * dilation
            start, kept = maximum(-before, 0), length + minimum(before, 0) + minimum(after, 0)
            if at_most(1, kept):
                x = slice_axis(x, 1 + axis, start, kept)
                filters = tuple(slice_axis(each, axis + isinstance(op, Conv), first, stop - first) for each in filters)
                size[axis], padding[axis] = stop - first, (maximum(before, 0), maximum(after, 0))
    return x.graph.add(replace(op, window=replace(window, size=tuple(size), padding=tuple(padding))), x, *filters)


def conv(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    """`x` is channels last, and the filters are `[outputs, inputs per group, *window]`."""
    _require_fit(x, window)
    if not is_static(filters.shape):
        raise SymbolicSizeError(f"the filters of a convolution must have a fixed shape, not {filters.type}")
    outputs, inputs, *size = static_shape(filters.shape)
    message = (
        f"filters {filters.type} in {groups} groups do not fit a {window} window on {x.shape[-1]} {x.dtype} channels"
    )
    if groups < 1 or outputs % groups or tuple(size) != window.size or filters.dtype != x.dtype:
        raise ModelError(message)
    x.graph.require_equal(x.shape[-1], groups * inputs, message)
    x = respell(x, (*x.shape[:-1], groups * inputs))
    space = range(len(size))
    if inputs == 1 and groups > 1:
        repeated = reindex(x, (*x.shape[:-1], outputs), lambda *i: (*i[:-1], i[-1] // (outputs // groups)))
        taps_first = transpose(reshape(filters, (outputs, *size)), (*(1 + axis for axis in space), 0))
        return slide(Depthwise(window), repeated, taps_first)
    grouped = reshape(filters, (groups, outputs // groups, inputs, *size))
    return slide(Conv(window), x, transpose(grouped, (0, *(3 + axis for axis in space), 2, 1)))


def pool(reducer: Reducer, x: Value, window: Window) -> Value:
    """`x` is channels last."""
    _require_fit(x, window)
    return slide(Pool(window, reducer), x)
