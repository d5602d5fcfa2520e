"""Products and convolutions in the forms that CUTLASS reads: each operand is an address and a few strides.

An operand that lies in memory like that is read in place. Any other, such as one with elementwise work inlined into
it, is first stored by a kernel of its own. That pads its terms with zeros, so that they come in whole accesses.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorkiln.core.dtypes import F16, F32
from tensorkiln.core.gpu import Gpu
from tensorkiln.core.indexing import flatten, is_aligned_run, static_shape, stride_along, unflatten
from tensorkiln.core.symbolic import Shape, Size, Symbol, at_most, index, recombine, round_up, symbols_of
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, define, extent_of
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES, Formulas
from tensorkiln.kernel.builtins import from_half
from tensorkiln.kernel.expr import Expr, Load, Read, guard, substitute
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.matrix_instructions import MatrixInstruction
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.gpu.products import Roles, as_operand, extent, inlined, instruction_for


@dataclass(frozen=True)
class Factor:
    """An operand. Its stage's first axis is the batch, and its last the terms."""

    stage: Stage
    is_copied: bool = False
    is_depth_major: bool = True
    """Its terms lie side by side. Otherwise its lines do."""
    layout: tuple[Tensor, Layout] | None = None
    """How the weights that it reads in place must be stored."""

    @staticmethod
    def of(name: str, axes: Sequence[Symbol], value: Expr, alignment: int, orders: Sequence[bool]) -> Factor:
        """`value` is an element, of the type that is multiplied. `orders` are what `is_depth_major` may be in place."""
        batch, *lines, term = axes
        depth = extent_of(term)
        if batch not in value.symbols:
            batch = index(batch.name, 1)
        padded = index(term.name, round_up(depth, alignment))
        own, value = (batch, *lines, padded), substitute(value, {term: padded})
        if isinstance(value, Read) and value.tensor.is_constant:
            # Multiply-adds read a term's lines together, so a tile that lies the other way has to be transposed.
            is_depth_major = alignment > 1 or False not in orders
            extents = {**{axis: extent_of(axis) for axis in own}, padded: depth}
            if layout := _packing(value, own if is_depth_major else (batch, padded, *lines), extents, alignment):
                return Factor(define(name, own, value), False, is_depth_major, (value.tensor, layout))
        elif isinstance(value, Read) and depth % alignment == 0:
            offset = flatten(value.indices, value.tensor.shape)
            for is_depth_major in orders:
                if _is_strided(offset, own, padded if is_depth_major else lines[-1], alignment):
                    return Factor(define(name, own, value), is_depth_major=is_depth_major)
        return Factor(define(name, own, guard([depth - 1 - padded], value, 0)), is_copied=True)

    def __getitem__(self, indices: Shape) -> Expr:
        """As a float32."""
        batch, *rest = indices
        element = self.stage[batch if self.stage.shape[0] != 1 else 0, *rest]
        return from_half(element) if element.dtype == F16 else element

    def place(self, formulas: Formulas) -> Load:
        """Of the element on its stage's axes."""
        place = formulas.resolve(self.stage[self.stage.axes])
        assert isinstance(place, Load)
        return Load(place.dtype, place.buffer, recombine(place.offset))

    def strides(self, formulas: Formulas) -> Shape:
        """Along each axis after the batch."""
        offset = self.place(formulas).offset
        strides = [stride_along(offset, axis) for axis in self.stage.axes[1:]]
        assert None not in strides, f"{self.stage.name} is read at {offset}"
        return tuple(stride for stride in strides if stride is not None)


def _is_strided(offset: Size, axes: Sequence[Symbol], run: Symbol, alignment: int) -> bool:
    """Whether it steps evenly along each axis after the batch, and along `run` through whole, aligned accesses."""
    strides = [stride_along(offset, axis) for axis in axes[1:]]
    is_even = all(x is not None and at_most(0, x) and symbols_of(x).isdisjoint(axes) for x in strides)
    return is_even and extent_of(run) % alignment == 0 and is_aligned_run(offset, run, alignment)


def _packing(weights: Read, axes: Sequence[Symbol], extents: Mapping[Symbol, Size], alignment: int) -> Layout | None:
    """In the order of the axes, with the last one padded, if the weights are read whole and as they are."""
    at, places = weights.indices, [0, *axes]
    moving = [each for each in at if each != 0]
    read = tuple(extents.get(each) if isinstance(each, Symbol) else 1 if each == 0 else None for each in at)
    if read != weights.tensor.shape or len({*moving}) < len(moving) or axes[-1] not in at:
        return None
    order = tuple(sorted(range(len(at)), key=lambda axis: places.index(at[axis])))
    return Layout(order, order[-1], alignment)


class Call(NamedTuple):
    """What a function of codegen/gpu/prelude_cutlass.h takes besides its tile."""

    constants: tuple[int, ...]
    sizes: Shape


@dataclass(frozen=True)
class Layer(ABC):
    """For each of a batch, `left` times `right`. The batch, the rows and the columns make up the result's position."""

    function: ClassVar[str]
    roles: Roles
    instruction: MatrixInstruction
    alignment: int
    """How many of an operand's elements are loaded at once."""
    left: Factor
    right: Factor

    @property
    def extents(self) -> Shape:
        """The batch, the rows and the columns."""
        return tuple(map(extent, (self.roles.batch, self.roles.rows, self.roles.columns)))

    @property
    def depth(self) -> Size:
        """The terms of one tap."""
        return self.right.stage.shape[-1]

    @property
    def taps(self) -> tuple[Symbol, ...]:
        return self.right.stage.axes[2:-1]

    def position(self, batch: Size, row: Size, column: Size) -> Shape:
        return self.roles.position(batch, row, column)

    def sums(self, parts: int, length: Size) -> Stage:
        """By part, batch, row and column. A part has `length` of each tap's terms."""
        part, batch, row, column = axes = axes_of((parts, *self.extents), "sums")
        term = index("term", length)
        at = part * length + term
        product = self.left_element(batch, row, at) * self.right[batch, column, *self.taps, at]
        return define(
            "sums", axes, Reduction(Reducer.SUM, (*self.taps, term), guard([self.depth - 1 - at], product, 0))
        )

    @abstractmethod
    def left_element(self, batch: Size, row: Size, term: Size) -> Expr: ...

    @abstractmethod
    def call(self, formulas: Formulas) -> Call: ...


@dataclass(frozen=True)
class Product(Layer):
    function = "cutlass_product"

    @staticmethod
    def of(total: Stage, gpu: Gpu) -> Product:
        """`total` is a sum of `left * right`, and its last two axes are those of a matrix."""
        (*leading, down, across), (left, right) = total.axes, total.body.children
        batches = tuple(axis for axis in leading if axis in right.symbols and axis.high != 0)
        roles = Roles(total.axes, batches, (*(axis for axis in leading if axis not in batches), down), (across,))
        batch, row, column = _flat_axes(roles)
        moved, (term,) = dict(zip(total.axes, roles.position(batch, row, column), strict=True)), total.reduced
        values = [substitute(inlined(total, factor).body, moved) for factor in (left, right)]
        instruction = instruction_for(values, gpu)
        alignment = _alignment(instruction, extent_of(term))
        factors = (
            Factor.of(name, (batch, line, term), as_operand(value, instruction), alignment, (True, False))
            for name, line, value in zip(("left", "right"), (row, column), values, strict=True)
        )
        return Product(roles, instruction, alignment, *factors)

    def left_element(self, batch: Size, row: Size, term: Size) -> Expr:
        return self.left[batch, row, term]

    def call(self, formulas: Formulas) -> Call:
        factors = self.left, self.right
        strides = (factor.strides(formulas)[0 if factor.is_depth_major else 1] for factor in factors)
        return Call(tuple(int(factor.is_depth_major) for factor in factors), (*self.extents[1:], *strides))


class Slide(NamedTuple):
    """How a window moves along one axis."""

    positions: Size
    taps: int = 1
    padding: Size = 0
    """Before the image."""
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Convolution(Layer):
    """Its groups are the batch."""

    function = "cutlass_convolution"
    slides: tuple[Slide, Slide]

    @staticmethod
    def of(image: Tensor, filters: Tensor, slides: Sequence[Slide], gpu: Gpu) -> Convolution:
        """The roles' axes are those of the result, with its channels cut into a group and an output."""
        groups, *_, inputs, outputs = static_shape(filters.shape)
        axes = axes_of((image.shape[0], *(each.positions for each in slides), groups, outputs))
        roles = Roles(axes, axes[-2:-1], axes[:-2], axes[-1:])
        (group, _, output), channel = _flat_axes(roles), index("channel", inputs)
        missing = 2 - len(slides)  # A line of samples is an image of one row.
        down, across = [Slide(1)] * missing + list(slides)
        pixel = axes_of((image.shape[0], *[1] * missing, *image.shape[1:-1]), "pixel")
        taps = axes_of((down.taps, across.taps), "tap")
        reads = (
            ((group, *pixel, channel), image[pixel[0], *pixel[1 + missing :], group * inputs + channel]),
            ((group, output, *taps, channel), filters[group, *taps[missing:], channel, output]),
        )
        values = [Access(define("factor", own, read)).body for own, read in reads]
        instruction = instruction_for(values, gpu)
        alignment = _alignment(instruction, inputs)
        pixels, weights = (as_operand(value, instruction) for value in values)
        left = Factor.of("image", reads[0][0], pixels, alignment, (True,))
        right = Factor.of("filters", reads[1][0], weights, alignment, ())  # A view's taps may be unevenly spaced.
        return Convolution(roles, instruction, alignment, left, right, (down, across))

    def position(self, batch: Size, row: Size, column: Size) -> Shape:
        *pixel, group, output = self.roles.position(batch, row, column)
        return *pixel, group * self.extents[-1] + output

    def left_element(self, batch: Size, row: Size, term: Size) -> Expr:
        images, *space = self.left.stage.shape[1:-1]
        image, *places = unflatten(row, (images, *(each.positions for each in self.slides)))
        moves = zip(places, self.taps, self.slides, strict=True)
        under = [at * each.stride + tap * each.dilation - each.padding for at, tap, each in moves]
        margins = [*under, *(size - 1 - at for size, at in zip(space, under, strict=True))]
        return guard(margins, self.left[batch, image, *under, term], 0)

    def call(self, formulas: Formulas) -> Call:
        moves = (size for both in zip(*self.slides, strict=True) for size in both)
        by_filter, by_line, by_tap, _ = self.right.strides(formulas)
        strides = *self.left.strides(formulas)[:-1], by_filter, by_tap if self.slides[1].taps > 1 else by_line
        return Call((), (self.extents[2], *self.left.stage.shape[1:-1], *moves, *strides))


def _flat_axes(roles: Roles) -> tuple[Symbol, Symbol, Symbol]:
    return index("batch", extent(roles.batch)), index("row", extent(roles.rows)), index("column", extent(roles.columns))


def _alignment(instruction: MatrixInstruction, depth: Size) -> int:
    """CUTLASS loads float32 one by one. Halves come in the widest accesses, or in half those if that spares a copy."""
    widest = WIDEST_ACCESS_BYTES // F16.bytes
    return 1 if instruction.operand == F32 else widest // 2 if depth % widest == widest // 2 else widest
