"""Values on a vector core: arithmetic as calls on whole tiles.

A value has rows only if it varies from row to row, and columns likewise, so what is the same along an axis is
computed once. It is spread out when it meets a value that does vary. Each row is padded to the pitch, and each
call to whole repeats. What the padding holds is computed with, but never stored or reduced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from tensorkiln.core.dtypes import BOOL, F32, DType
from tensorkiln.core.symbolic import Size, Substitution, Symbol, round_up
from tensorkiln.kernel.expr import Expr
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.chip import REPEAT
from tensorkiln.schedules.ascend.program import Program
from tensorkiln.schedules.ascend.tiles import Converted, LocalBuffer, Scope, Tile, Vector, VectorOp, View

LEAST_PITCH = 16
"""A block of float16. It is also the pitch of a value with no columns, so that each of its rows is aligned."""
MOST_ROWS = 64


@dataclass(frozen=True)
class Value:
    tile: Tile
    has_rows: bool
    has_columns: bool


Operand: TypeAlias = Value | float | Converted


@dataclass
class Frame:
    """The tile that a part of a task works on. Its axes hold its first position, and its sizes leave out the tail."""

    row: Symbol | None = None
    rows: Size = 1
    column: Symbol | None = None
    columns: Size = 1
    pitch: Size = LEAST_PITCH
    is_innermost: bool = True
    known: dict[Expr, Operand] = field(default_factory=dict)
    spread: dict[tuple[Value, bool, bool], Value] = field(default_factory=dict)
    counts: dict[Size, Size] = field(default_factory=dict)
    held: list[Tile] = field(default_factory=list)
    """Loads that are read in their queues' buffers, until the frame ends."""

    def pitch_of(self, has_columns: bool) -> Size:
        return self.pitch if has_columns else LEAST_PITCH

    def in_row(self, size: Size, row: Size) -> Size:
        return size if self.row is None else Substitution({self.row: self.row + row})(size)


class TileValues:
    def __init__(self, program: Program, capacity: int, widest: Size) -> None:
        """`capacity` is the number of elements in a tile's buffer, and `widest` the largest pitch."""
        self.program, self.capacity, self.frame = program, capacity, Frame()
        self._widest = widest

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, replace(frame, known=dict(self.frame.known), spread={}, counts={}, held=[])
        yield
        self.program.free(*self.frame.held)
        self.frame = outer

    def room(self, has_columns: bool, dtype: DType) -> int:
        """The bytes of a buffer for such a value."""
        elements = self.capacity if has_columns else MOST_ROWS * LEAST_PITCH
        return elements * dtype.bytes if dtype != BOOL else -(-elements // 256) * 32

    def temporary(self, has_rows: bool, has_columns: bool, dtype: DType = F32) -> Value:
        name = self.program.name("value")
        buffer = LocalBuffer(name, Scope.VECCALC, self.room(has_columns, dtype))
        return Value(Tile(name, dtype, buffer), has_rows, has_columns)

    def count(self, value: Value) -> Size:
        elements = (self.frame.rows if value.has_rows else 1) * self.frame.pitch_of(value.has_columns)
        if elements not in self.frame.counts:
            self.frame.counts[elements] = self.program.let("count", round_up(elements, REPEAT))
        return self.frame.counts[elements]

    @cached_property
    def iota(self) -> Value:
        """The number of each column."""
        iota = self.temporary(False, True)
        self.program.setup.append(tiles.Iota(View(iota.tile), self._widest))
        return iota

    def fill(self, scalar: tiles.Scalar, has_rows: bool, has_columns: bool) -> Value:
        result = self.temporary(has_rows, has_columns)
        self.program.emit(Vector(VectorOp.FILL, View(result.tile), (scalar,), self.count(result)))
        return result

    def apply(self, op: VectorOp, *operands: Operand) -> Value:
        if op == VectorOp.SUB and not isinstance(subtrahend := operands[1], Value):
            negated = Converted(-subtrahend.size) if isinstance(subtrahend, Converted) else -subtrahend
            op, operands = VectorOp.ADD, (operands[0], negated)
        scalar: tuple[tiles.Scalar, ...] = ()
        if op in tiles.TAKE_A_SCALAR:
            first, second = operands if isinstance(operands[0], Value) else operands[::-1]
            if not isinstance(second, Value):
                operands, scalar = (first,), (second,)
        result = self._result_of(operands)
        self.program.emit(Vector(op, View(result.tile), (*self._views(operands, result), *scalar), self.count(result)))
        return result

    def select(self, comparison: VectorOp, a: Operand, b: Operand, yes: Operand, no: Operand) -> Value:
        result = self._result_of((a, b, yes, no))
        mask, count = View(self.temporary(result.has_rows, result.has_columns, BOOL).tile), self.count(result)
        self.program.emit(Vector(comparison, mask, self._views((a, b), result), count))
        self.program.emit(Vector(VectorOp.SELECT, View(result.tile), (mask, *self._views((yes, no), result)), count))
        return result

    def spread(self, operand: Operand, has_rows: bool, has_columns: bool) -> Value:
        if not isinstance(operand, Value):
            return self.fill(operand, has_rows, has_columns)
        if operand.has_columns == has_columns and (operand.has_rows == has_rows or self.frame.rows == 1):
            return replace(operand, has_rows=has_rows)
        if (key := (operand, has_rows, has_columns)) not in self.frame.spread:
            self.frame.spread[key] = self._broadcast(operand, has_rows, has_columns)
        return self.frame.spread[key]

    def by_row(
        self, op: VectorOp, has_columns: bool, operands: Callable[[Size], tuple[View | tiles.Scalar, ...]]
    ) -> Value:
        result, pitch = self.temporary(True, has_columns), self.frame.pitch_of(has_columns)
        with self.program.repeat("row", self.frame.rows, is_disjoint=True) as row:
            self.program.emit(Vector(op, View(result.tile, row * pitch), operands(row), pitch))
        return result

    def _result_of(self, operands: Sequence[Operand]) -> Value:
        values = [operand for operand in operands if isinstance(operand, Value)]
        return self.temporary(any(value.has_rows for value in values), any(value.has_columns for value in values))

    def _views(self, operands: Sequence[Operand], like: Value) -> tuple[View, ...]:
        return tuple(View(self.spread(operand, like.has_rows, like.has_columns).tile) for operand in operands)

    def _broadcast(self, value: Value, has_rows: bool, has_columns: bool) -> Value:
        if value.has_columns:
            return self.by_row(VectorOp.MUL, True, lambda row: (View(value.tile), 1.0))
        self.program.emit(tiles.Barrier.SCALAR)
        if value.has_rows:
            return self.by_row(VectorOp.FILL, True, lambda row: (tiles.Element(View(value.tile, row * LEAST_PITCH)),))
        return self.fill(tiles.Element(View(value.tile)), has_rows, has_columns)
