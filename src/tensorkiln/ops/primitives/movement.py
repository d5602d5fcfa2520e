"""The data movement that no single index map expresses: padding, concatenation, gathering, and counting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.core.dtypes import I64, U8, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import flatten, is_static
from tensorkiln.core.symbolic import Shape, Size, at_most
from tensorkiln.graph.graph import Value
from tensorkiln.graph.leaves import KnownSizes
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, compute, tensors_behind
from tensorkiln.kernel.expr import Expr, Index, Operand, case, guard, lookup
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reindex import respell

Padding = tuple[tuple[Size, Size], ...]
"""How many elements go before and after each axis. None is negative."""
_MOST_PARTS = 16
"""A concatenation of over twice as many is joined in rounds, this many at a time, so that no node or kernel is wide."""


def padded_shape(shape: Shape, padding: Padding) -> Shape:
    return tuple(before + size + after for size, (before, after) in zip(shape, padding, strict=True))


def padded(x: Tensor, padding: Padding, fill: Operand) -> Stage:
    def element(*position: Size) -> Expr:
        inner = [at - before for at, (before, _) in zip(position, padding, strict=True)]
        margins = [margin for at, size in zip(inner, x.shape, strict=True) for margin in (at, size - 1 - at)]
        return guard(margins, x[inner], fill)

    return compute("padded", padded_shape(x.shape, padding), element)


@dataclass(frozen=True)
class Pad(Primitive):
    """Surrounds the first operand with the second, a scalar."""

    padding: Padding

    @property
    def sizes(self) -> Shape:
        return tuple(amount for pair in self.padding for amount in pair)

    def infer(self, *operands: TensorType) -> TensorType:
        x, fill = operands
        if fill != TensorType(x.dtype, ()):
            raise ModelError(f"cannot pad {x} with {fill}")
        return TensorType(x.dtype, padded_shape(x.shape, self.padding))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.pad(
            operands[0], np.array([dimensions.shape(pair) for pair in self.padding]), constant_values=operands[1]
        )

    def algorithm(self, *operands: Tensor) -> Stage:
        return padded(operands[0], self.padding, operands[1][()])


def pad(x: Value, padding: Sequence[tuple[Size, Size]], fill: Value | float = 0) -> Value:
    if all(pair == (0, 0) for pair in padding):
        return x
    return x.graph.add(Pad(tuple(padding)), x, fill if isinstance(fill, Value) else x.graph.constant(fill, x.dtype))


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def _shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][: self.axis], sum(shape[self.axis] for shape in shapes), *shapes[0][self.axis + 1 :])

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self._shape([operand.shape for operand in operands]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def evaluate_sizes(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def algorithm(self, *operands: Tensor) -> Stage:
        def element(parts: Sequence[Tensor], position: Sequence[Size]) -> Expr:
            """A binary search, so that many parts cost few tests."""
            if len(parts) == 1:
                return parts[0][position]
            first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            shifted = list(position)
            shifted[self.axis] -= sum(part.shape[self.axis] for part in first)
            return guard([shifted[self.axis]], element(second, shifted), element(first, position))

        return compute("joined", self._shape([part.shape for part in operands]), lambda *i: element(operands, i))


def part_at(joined: Value, position: Sequence[Size]) -> tuple[Value, Shape] | None:
    """If this is a concatenation, the part that provably holds the element at `position`, and its position there."""
    if isinstance(joined.op, Concat):
        axis, at = joined.op.axis, position[joined.op.axis]
        for part in joined.operands:
            if at_most(0, at) and at_most(at + 1, part.shape[axis]):
                return part, (*position[:axis], at, *position[axis + 1 :])
            at -= part.shape[axis]
    return None


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    for part in parts:
        message = f"cannot concatenate {first.type} and {part.type} along axis {axis}"
        if part.rank != first.rank or part.dtype != first.dtype:
            raise ModelError(message)
        for other in set(range(first.rank)) - {axis}:
            first.graph.require_equal(first.shape[other], part.shape[other], message)
    filled = [part for part in parts if part.shape[axis] != 0] or [first]
    # Sizes that prepare finds equal may be written differently, and kernels need one spelling.
    filled = [respell(part, (*first.shape[:axis], part.shape[axis], *first.shape[axis + 1 :])) for part in filled]
    if len(filled) > 2 * _MOST_PARTS:
        return concat([concat(filled[at : at + _MOST_PARTS], axis) for at in range(0, len(filled), _MOST_PARTS)], axis)
    return filled[0] if len(filled) == 1 else first.graph.add(Concat(axis), *filled)


@dataclass(frozen=True)
class Gather(Primitive):
    """Picks positions on one axis, as `numpy.take`. A position outside the axis is moved to its nearer end."""

    axis: int

    def _shape(self, table: Shape, positions: Shape) -> Shape:
        return (*table[: self.axis], *positions, *table[self.axis + 1 :])

    def infer(self, *operands: TensorType) -> TensorType:
        table, positions = operands
        if not positions.dtype.is_integer:
            raise ModelError(f"indices must be integers, not {positions}")
        return TensorType(table.dtype, self._shape(table.shape, positions.shape))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        table, positions = operands
        if table.shape[self.axis] == 0:
            return np.zeros(dimensions.shape(self._shape(table.shape, positions.shape)), table.dtype)
        return np.asarray(np.take(table, positions.astype(np.int64), self.axis, mode="clip"), table.dtype)

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        return self.evaluate(Dimensions({}), *operands) if is_static(operands[1].ravel().tolist()) else None

    def algorithm(self, *operands: Tensor) -> Stage:
        table, positions = operands

        def element(*i: Size) -> Expr:
            before, picked, after = i[: self.axis], i[self.axis : end], i[end:]
            # Gathers nest only through their tables, so the length of that chain tells their positions apart.
            name = f"picked{len(tensors_behind(table))}"
            return lookup(name, positions[picked], table.shape[self.axis], lambda at: table[*before, at, *after])

        end = self.axis + len(positions.shape)
        return compute("gathered", self._shape(table.shape, positions.shape), element)


def is_table_lookup(value: Value) -> bool:
    """Whether it is a function of one byte, its last operand, by a table of the results."""
    if value.op != Gather(0):
        return False
    table, positions = value.operands
    return table.data is not None and table.rank == 1 and positions.dtype == U8


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2 and so on."""

    length: Size = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, (self.length,))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.arange(dimensions.size(self.length))

    def algorithm(self, *operands: Tensor) -> Stage:
        return compute("iota", (self.length,), Index)


def sizes_algorithm(op: KnownSizes) -> Stage:
    options = [Index(size).cast(op.type.dtype) for size in op.elements]
    return compute("sizes", op.type.shape, lambda *i: case(flatten(i, op.type.shape), options))
