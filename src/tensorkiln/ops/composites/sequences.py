"""Sequences of tensors. The graph has no such type: a sequence is an object of the import that stands for tensors.

One whose items are all known is a list, and costs nothing. Any other is two tensors, whose sizes a run finds out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import I64, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, ceil_div, minimum, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.analysis.measured import measured_sizes
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import checked, require_valid, take
from tensorkiln.ops.composites.shaping import clamped_slice, split, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, broadcast_to, move_axis, reshape, slice_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.scatter import put

_MOST_LISTED_PIECES = 64


class ItemType(NamedTuple):
    dtype: DType
    shape: tuple[Size | None, ...]
    """None where the items may differ."""


def common_type(types: Sequence[ItemType]) -> ItemType:
    if not types:
        raise ModelError("the sequence is empty")
    if len({(each.dtype, len(each.shape)) for each in types}) > 1:
        raise UnsupportedError("the items of a sequence that changes in a run must have one element type and one rank")
    axes = zip(*(each.shape for each in types), strict=True)
    return ItemType(types[0].dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))


class TensorSequence(ABC):
    """A position is an integer scalar, which counts from the end if it is negative."""

    @property
    @abstractmethod
    def length(self) -> Size: ...

    @property
    @abstractmethod
    def item_types(self) -> list[ItemType]:
        """Each item has one of these."""

    @abstractmethod
    def adopted_by(self, graph: Graph) -> TensorSequence: ...

    @abstractmethod
    def packed(self, item_type: ItemType) -> Packed:
        """The type must cover all of `item_types`."""

    def _in_general(self, *others: Value) -> Packed:
        return self.packed(common_type([*self.item_types, *(ItemType(x.dtype, x.shape) for x in others)]))

    def at(self, position: Value) -> Value:
        return self._in_general().at(position)

    def spliced(self, position: Value | None, removed: int, added: Sequence[Value]) -> TensorSequence:
        """With some items from a position on replaced by others. The default is the last position that there is."""
        return self._in_general(*added).spliced(position, removed, added)

    def joined(self, axis: int, is_new_axis: bool) -> Value:
        return self._in_general().joined(axis, is_new_axis)


@dataclass(frozen=True)
class Listed(TensorSequence):
    graph: Graph
    items: tuple[Value, ...]

    @property
    def length(self) -> int:
        return len(self.items)

    @property
    def item_types(self) -> list[ItemType]:
        return [ItemType(x.dtype, x.shape) for x in self.items]

    def adopted_by(self, graph: Graph) -> Listed:
        return self if graph is self.graph else Listed(graph, tuple(map(graph.adopt, self.items)))

    def packed(self, item_type: ItemType) -> Packed:
        graph, flat = self.graph, [reshape(x, (x.type.elements,)) for x in self.items]
        rows = [unsqueeze(graph.sizes([*x.shape, x.type.elements]), [0]) for x in self.items]
        elements = concat([graph.constant([], item_type.dtype), *flat], 0)
        return Packed(
            elements, concat([graph.constant(np.empty((0, len(item_type.shape) + 1)), I64), *rows], 0), item_type
        )

    def _number(self, position: float, last: int) -> int:
        if not -self.length <= position <= last:
            raise ModelError(f"position {position} is out of range for a sequence of {self.length}")
        return int(position + self.length if position < 0 else position)

    def at(self, position: Value) -> Value:
        if position.scalar is not None:
            return self.items[self._number(position.scalar, self.length - 1)]
        is_uniform = None not in common_type(self.item_types).shape
        return take(self.joined(0, True), reshape(position, ()), 0) if is_uniform else super().at(position)

    def spliced(self, position: Value | None, removed: int, added: Sequence[Value]) -> TensorSequence:
        last = self.length - removed
        if (known := last if position is None else position.scalar) is None:
            return super().spliced(position, removed, added)
        start = self._number(known, last)
        return replace(self, items=(*self.items[:start], *added, *self.items[start + removed :]))

    def joined(self, axis: int, is_new_axis: bool) -> Value:
        if not self.items:
            raise ModelError("the sequence is empty")
        axis = normalize_axis(axis, self.items[0].rank + is_new_axis)
        return concat([unsqueeze(x, [axis]) if is_new_axis else x for x in self.items], axis)


@dataclass(frozen=True)
class Packed(TensorSequence):
    elements: Value
    """A vector of those of each item in turn."""
    shapes: Value
    """A row for each item: its shape, and then its number of elements."""
    item_type: ItemType

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]

    @property
    def item_types(self) -> list[ItemType]:
        return [self.item_type]

    def adopted_by(self, graph: Graph) -> Packed:
        return Packed(graph.adopt(self.elements), graph.adopt(self.shapes), self.item_type)

    def packed(self, item_type: ItemType) -> Packed:
        return replace(self, item_type=item_type)

    def _column(self, axis: int) -> Value:
        return take(self.shapes, self.shapes.graph.sizes(axis), 1)

    def at(self, position: Value) -> Value:
        graph, number = position.graph, checked(position, self.length)
        shape = [
            graph.measure(graph.add(Gather(0), self._column(axis), number), "size") if size is None else size
            for axis, size in enumerate(self.item_type.shape)
        ]
        if None not in self.item_type.shape:
            return graph.add(Gather(0), reshape(self.elements, (self.length, *shape)), reshape(number, ()))
        return reshape(_run_from(self.elements, 0, _total_before(self._column(-1), number), product(shape)), shape)

    def spliced(self, position: Value | None, removed: int, added: Sequence[Value]) -> Packed:
        graph, item_type = self.elements.graph, self._in_general(*added).item_type
        new = Listed(graph, tuple(added)).packed(item_type)
        if position is None and not removed:
            return Packed(concat([self.elements, new.elements], 0), concat([self.shapes, new.shapes], 0), item_type)
        start = graph.sizes(self.length - 1) if position is None else ew.cast(position, I64)
        start = ew.where(ew.less(start, 0), ew.add(start, graph.sizes(self.length)), start)
        require_valid(start, self.length + 1 - removed, "a position is out of range for its sequence")
        bounds = start, ew.add(start, removed)

        def around(old: Value, middle: Value, cuts: Sequence[Value]) -> Value:
            before, after = (graph.measure(ew.maximum(cut, 0), "cut") for cut in cuts)
            return concat([clamped_slice(old, 0, 0, before), middle, clamped_slice(old, 0, after, old.shape[0])], 0)

        elements = around(self.elements, new.elements, [_total_before(self._column(-1), bound) for bound in bounds])
        return Packed(elements, around(self.shapes, new.shapes, bounds), item_type)

    def _common_size(self, axis: int) -> Size:
        if (known := self.item_type.shape[axis]) is not None:
            return known
        graph, column = self.shapes.graph, self._column(axis)
        least, most = (reshape(reduce(extreme, column, [0]), ()) for extreme in (Reducer.MIN, Reducer.MAX))
        graph.add_check(ew.equal(least, most), f"the items of a sequence differ on axis {axis}")
        return graph.measure(ew.maximum(most, 0), "size")

    def joined(self, axis: int, is_new_axis: bool) -> Value:
        graph, rank = self.elements.graph, len(self.item_type.shape)
        graph.require(self.length - 1, "the sequence is empty")
        axis = normalize_axis(axis, rank + is_new_axis)
        if is_new_axis:
            return move_axis(reshape(self.elements, (self.length, *map(self._common_size, range(rank)))), 0, axis)
        before, after = ([*map(self._common_size, axes)] for axes in (range(axis), range(axis + 1, rank)))
        if (each := self.item_type.shape[axis]) is not None:
            return reshape(self.joined(axis, True), (*before, self.length * each, *after))
        lengths, outer = self._column(axis), product(before)
        total = graph.measure(reshape(reduce(Reducer.SUM, lengths, [0]), ()), "size")
        rows = reshape(self.elements, (outer * total, product(after)))
        ordered = rows if outer == 1 else graph.add(Gather(0), rows, _packed_rows(lengths, outer, total))
        return reshape(ordered, (*before, total, *after))


@dataclass(frozen=True)
class Pieces(TensorSequence):
    """A tensor, cut along an axis. A piece is read where it lies."""

    x: Value
    axis: int
    lengths: Value | Size
    """A vector of them all, or that of every piece but the last."""
    keeps_axis: bool

    @property
    def length(self) -> Size:
        whole = self.x.shape[self.axis]
        return self.lengths.shape[0] if isinstance(self.lengths, Value) else ceil_div(whole, self.lengths)

    @property
    def item_types(self) -> list[ItemType]:
        is_even = not isinstance(self.lengths, Value) and self.x.shape[self.axis] % self.lengths == 0
        own = [self.lengths if is_even and not isinstance(self.lengths, Value) else None] * self.keeps_axis
        return [ItemType(self.x.dtype, (*self.x.shape[: self.axis], *own, *self.x.shape[self.axis + 1 :]))]

    def adopted_by(self, graph: Graph) -> Pieces:
        lengths = graph.adopt(self.lengths) if isinstance(self.lengths, Value) else self.lengths
        return replace(self, x=graph.adopt(self.x), lengths=lengths)

    def _all_lengths(self) -> Value:
        if isinstance(self.lengths, Value):
            return self.lengths
        each, whole = self.x.graph.sizes(self.lengths), self.x.graph.sizes(self.x.shape[self.axis])
        return ew.minimum(ew.subtract(whole, ew.multiply(positions(self.x.graph, self.length), each)), each)

    def packed(self, item_type: ItemType) -> Packed:
        x, axis, graph = self.x, self.axis, self.x.graph
        before, whole, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        lengths, outer, inner = self._all_lengths(), product(before), product(after)
        rows = reshape(x, (outer * whole, inner))
        if outer != 1:
            places = broadcast_to(reshape(_packed_rows(lengths, outer, whole), (outer * whole, 1)), rows.shape)
            rows = put(rows, places, rows, 0)
        own = unsqueeze(lengths, [1])
        first, last = ([full(graph.sizes(size), own.shape) for size in sizes] for sizes in (before, after))
        columns = [*first, *[own] * self.keeps_axis, *last, ew.multiply(own, graph.sizes(outer * inner))]
        return Packed(reshape(rows, (x.type.elements,)), concat(columns, 1), item_type)

    def at(self, position: Value) -> Value:
        x, axis, graph = self.x, self.axis, self.x.graph
        if self.lengths == 1:
            return take(x, reshape(position, (1,) * self.keeps_axis), axis)
        lengths, number = self._all_lengths(), checked(position, self.length)
        known = self.item_types[0].shape[axis]
        length = graph.measure(graph.add(Gather(0), lengths, number), "size", x.shape[axis]) if known is None else known
        return _run_from(x, axis, _total_before(lengths, number), length)


def split_to_sequence(x: Value, axis: int, lengths: Value | None, keeps_axis: bool) -> TensorSequence:
    """`lengths` has one for each piece, or is a scalar that defaults to 1. Only with a scalar 1 can the axis go."""
    graph, whole, has_list = x.graph, x.shape[axis], lengths is not None and lengths.rank > 0
    if lengths and lengths.rank and isinstance(lengths.op, Reindex) and (repeated := lengths.operands[0]).scalar:
        graph.require_equal(lengths.shape[0] * int(repeated.scalar), whole, f"the pieces must add up to {whole}")
        lengths = reshape(repeated, ())
    if lengths is not None and lengths.rank:
        if isinstance(count := lengths.shape[0], int) and count <= _MOST_LISTED_PIECES:
            return Listed(graph, tuple(split(x, axis, measured_sizes(lengths, "size"))))
        lengths = ew.cast(lengths, I64)
        require_valid(lengths, whole + 1, f"cannot split axis {axis} of {x.type} into pieces of these lengths")
        is_whole = ew.equal(reduce(Reducer.SUM, lengths, [0]), graph.sizes(whole))
        graph.add_check(is_whole, f"the lengths of the pieces must add up to {whole}")
        return Pieces(x, axis, lengths, True)
    each = 1 if lengths is None else graph.measure(ew.cast(lengths, I64), "size", least=1)
    keeps_axis = keeps_axis or each != 1 or has_list
    if not isinstance(count := ceil_div(whole, each), int) or count > _MOST_LISTED_PIECES:
        return Pieces(x, axis, each, keeps_axis)
    pieces = (slice_axis(x, axis, n * each, minimum(each, whole - n * each)) for n in range(count))
    return Listed(graph, tuple(piece if keeps_axis else squeeze(piece, [axis]) for piece in pieces))


def _total_before(lengths: Value, number: Value) -> Value:
    earlier = ew.where(ew.less(positions(lengths.graph, lengths.shape[0]), ew.cast(number, I64)), lengths, 0)
    return reshape(reduce(Reducer.SUM, earlier, [0]), ())


def _run_from(x: Value, axis: int, start: Value, length: Size) -> Value:
    return x.graph.add(Gather(axis), x, ew.add(positions(x.graph, length), start))


def _packed_rows(lengths: Value, outer: Size, total: Size) -> Value:
    """For each row of `[outer, total]`, its place once the pieces of the second axis are stored one after another."""
    graph, at = lengths.graph, positions(lengths.graph, total, 1, 2)
    ends = unsqueeze(scan(Reducer.SUM, lengths, 0), [1])
    start = reduce(Reducer.MAX, ew.where(ew.less_equal(ends, at), ends, 0), [0])
    end = reduce(Reducer.MIN, ew.where(ew.less(at, ends), ends, graph.sizes(total)), [0])
    within = ew.add(ew.multiply(positions(graph, outer, 0, 2), ew.subtract(end, start)), ew.subtract(at, start))
    return ew.add(ew.multiply(start, graph.sizes(outer)), within)
