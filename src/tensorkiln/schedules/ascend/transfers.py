"""Moving a vector core's tiles from and to global memory, through its queues. Float16 is converted on the way."""

from __future__ import annotations

from collections.abc import Callable, Set
from functools import cached_property

from tensorkiln.core.dtypes import F32, I32, DType
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.ranges import range_of
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, index, maximum, minimum, symbols_of
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.kernel.expr import Load
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.chip import REPEAT, NoAscendForm
from tensorkiln.schedules.ascend.reach import reach
from tensorkiln.schedules.ascend.tiles import Converted, LocalBuffer, Scope, Tile, Vector, VectorOp, View, Window
from tensorkiln.schedules.ascend.values import LEAST_PITCH, MOST_ROWS, Operand, TileValues, Value

GATHERED_PITCH = REPEAT
"""That of a nest with a load whose columns are not consecutive."""
LEAST_ELEMENTS = GATHERED_PITCH * LEAST_PITCH
"""Of any tile's buffer."""
_MOST_HELD = 2
"""The hardware has flags for four input queues. One is for the loads after these, and one for those with no columns."""


def gathered_rows(capacity: int) -> int:
    """The most that such a nest's tile has. As it is copied in transposed, they are the pitch of that copy."""
    return min(capacity // GATHERED_PITCH // LEAST_PITCH * LEAST_PITCH, MOST_ROWS)


class Transfers:
    def __init__(self, values: TileValues, axes: Set[Symbol]) -> None:
        self._values, self._program, self._axes = values, values.program, axes
        self._queues: dict[str, LocalBuffer] = {}

    def load(self, load: Load) -> Value:
        frame, dtype = self._values.frame, load.buffer.dtype
        has_rows, has_columns = frame.row in load.symbols, frame.column in load.symbols
        if has_columns and (stride := self._stride(load, frame.column)) != 1:
            if stride is None or not at_most(0, stride):
                return self._load_uneven(load)
            return self._load_strided(load, stride)
        pitch = frame.pitch_of(has_columns)
        with self._program.producing("in", dtype, self._input_queue(has_columns, dtype)) as tile:
            self._copy_rows(load, lambda window, row: tiles.CopyIn(View(tile, row * pitch), window, pitch))
        if dtype == F32 and has_columns and frame.is_innermost and len(frame.held) < _MOST_HELD:
            frame.held.append(tile)
            return Value(tile, has_rows, has_columns)
        result = self._values.temporary(has_rows, has_columns)
        self._program.emit(_move(tile, result.tile, self._values.count(result)))
        self._program.free(tile)
        return result

    def store(self, operand: Operand, target: Load) -> None:
        program, frame, dtype = self._program, self._values.frame, target.buffer.dtype
        value = self._values.spread(operand, True, frame.column in target.symbols)
        last = program.block[-1] if program.block else None
        queue = self._queue("outputs", Scope.VECOUT, value.has_columns, dtype)
        if dtype == F32 and isinstance(last, Vector) and last.result == View(value.tile):
            # The call that made the value writes straight into the queue's buffer.
            program.block.pop()
            with program.producing("out", dtype, queue) as tile:
                program.emit(Vector(last.op, View(tile), last.operands, last.count))
        else:
            with program.producing("out", dtype, queue) as tile:
                program.emit(_move(value.tile, tile, self._values.count(value)))
        pitch = frame.pitch_of(value.has_columns)
        self._copy_rows(target, lambda window, row: tiles.CopyOut(window, View(tile, row * pitch), pitch))
        program.free(tile)

    def _copy_rows(self, load: Load, copy: Callable[[Window, Size], tiles.Statement]) -> None:
        """One copy takes them all if they are evenly spaced and do not overlap."""
        frame = self._values.frame
        rows, stride = frame.rows if frame.row in load.symbols else 1, self._stride(load, frame.row)
        columns, width = (frame.columns, extent_of(frame.column)) if frame.column in load.symbols else (1, 1)
        if rows != 1 and stride is not None and at_most(width, stride):
            self._program.emit(copy(Window(load.buffer, load.offset, rows, columns, stride), 0))
            return
        with self._program.repeat("row", rows) as row:
            self._program.emit(copy(Window(load.buffer, frame.in_row(load.offset, row), 1, columns, columns), row))

    def _load_strided(self, load: Load, stride: Size) -> Value:
        """Each column is copied in as a row, and the tile is then transposed."""
        values, program, frame = self._values, self._program, self._values.frame
        result, pitch = values.temporary(frame.row in load.symbols, True), gathered_rows(values.capacity)
        rows = frame.rows if result.has_rows else 1
        is_transposed = frame.row and self._stride(load, frame.row) == 1 and at_most(extent_of(frame.row), stride)
        together, parts = (rows, 1) if is_transposed else (1, rows)
        with program.repeat("row", parts) as row:
            window = Window(load.buffer, frame.in_row(load.offset, row), frame.columns, together, stride)
            gathered = View(result.tile, row * GATHERED_PITCH)
            self._gather(gathered, window, pitch, self._transposition, together * GATHERED_PITCH)
        return result

    def _load_uneven(self, load: Load) -> Value:
        """Each row copies the stretch that its columns lie in, and picks them from it, as for `x[j // 2]`."""
        values, program, frame = self._values, self._program, self._values.frame
        column = frame.column
        assert column
        if reach(load.offset, column, GATHERED_PITCH - 1) >= LEAST_ELEMENTS:
            apart = f"may lie over {LEAST_ELEMENTS} elements apart"
            raise NoAscendForm(f"an uneven read of {load.buffer.name}, whose neighbours along the last axis {apart},")
        low, high = range_of(load.offset, {column: (column, minimum(column + GATHERED_PITCH, extent_of(column)) - 1)})
        # The bounds may be loose, and so lie outside the tensor.
        start, end = maximum(low, 0), minimum(high + 1, load.buffer.size)
        lane = index("lane", frame.columns)
        place = Substitution({column: column + lane})(load.offset) - start
        shared = None if frame.row in symbols_of(place) else self._table(lane, place)
        result = values.temporary(frame.row in load.symbols, True)
        with program.repeat("row", frame.rows if result.has_rows else 1) as row:
            table = shared or self._table(lane, frame.in_row(place, row))
            length = program.let("stretch", frame.in_row(end - start, row))
            window = Window(load.buffer, frame.in_row(start, row), 1, length, length)
            self._gather(View(result.tile, row * GATHERED_PITCH), window, length, table, frame.columns)
        return result

    def _table(self, lane: Symbol, place: Size) -> View:
        """The scalar unit works out each lane's place, since floats would round the indices of a long axis."""
        table = self._values.temporary(False, False, I32).tile
        self._program.emit(tiles.Barrier.SCALAR)
        with self._program.loop(lane):
            self._program.emit(tiles.Assign(View(table, lane), place * F32.bytes))
        self._program.emit(tiles.Barrier.ASSIGNED)
        return View(table)

    def _gather(self, result: View, window: Window, pitch: Size, byte_offsets: View, count: Size) -> None:
        """The offsets are into the window's copy, as floats."""
        program, dtype = self._program, window.buffer.dtype
        with program.producing("in", dtype, self._input_queue(True, dtype)) as tile:
            program.emit(tiles.CopyIn(View(tile), window, pitch))
        source = tile if dtype == F32 else self._values.temporary(True, True).tile
        if source is not tile:
            program.emit(_move(tile, source, window.rows * pitch))
        program.emit(tiles.Gather(result, View(source), byte_offsets, count))
        program.free(tile)

    @cached_property
    def _transposition(self) -> View:
        """Where each element of a tile lies in its transpose, in bytes."""
        values = self._values
        pitch, iota = gathered_rows(values.capacity), View(values.iota.tile)
        first, offsets, table = (View(values.temporary(True, True, dtype).tile) for dtype in (F32, F32, I32))
        row = index("row", pitch)
        of_row = View(offsets.tile, row * GATHERED_PITCH)
        add = Vector(VectorOp.ADD, of_row, (first, Converted(row * F32.bytes)), GATHERED_PITCH)
        self._program.setup += [
            Vector(VectorOp.MUL, first, (iota, float(pitch * F32.bytes)), GATHERED_PITCH),
            tiles.For(row, pitch, (add,), is_disjoint=True),
            Vector(VectorOp.ROUND, table, (offsets,), pitch * GATHERED_PITCH),
        ]
        return table

    def _stride(self, load: Load, axis: Symbol | None) -> Size | None:
        """None unless it is the same everywhere."""
        stride = stride_along(load.offset, axis) if axis else 0
        return stride if stride is not None and symbols_of(stride).isdisjoint(self._axes) else None

    def _input_queue(self, has_columns: bool, dtype: DType) -> LocalBuffer:
        name = f"inputs{len(self._values.frame.held)}" if has_columns else "narrow_inputs"
        return self._queue(name, Scope.VECIN, has_columns, dtype)

    def _queue(self, name: str, scope: Scope, has_columns: bool, dtype: DType) -> LocalBuffer:
        queue = self._queues.setdefault(name, LocalBuffer(name, scope, 0))
        queue.bytes = max(queue.bytes, self._values.room(has_columns, dtype))
        return queue


def _move(source: Tile, result: Tile, count: Size) -> Vector:
    if source.dtype != result.dtype:
        return Vector(VectorOp.CONVERT, View(result), (View(source),), count)
    return Vector(VectorOp.MUL, View(result), (View(source), 1.0), count)
