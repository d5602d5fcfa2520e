"""The schedule of a nest on the vector cores: the shape of its tiles, its tasks, and the sweeps of each task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby

from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import Size, Symbol, ceil_div, largest, maximum, minimum, product, round_up
from tensorkiln.core.target import ASCEND
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Constant, Expr, Load, Opcode, Operation, walk
from tensorkiln.kernel.schedule import ScheduleError
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.accumulators import Accumulator, reduce_rows
from tensorkiln.schedules.ascend.barriers import with_barriers
from tensorkiln.schedules.ascend.chip import MOST_BUFFERS, REPEAT, UNIFIED_BUFFER_BYTES, VECTOR_CORES, NoAscendForm
from tensorkiln.schedules.ascend.formulas import Position
from tensorkiln.schedules.ascend.lifetimes import with_reused_temporaries
from tensorkiln.schedules.ascend.nests import Axes, Fold, Form, Total, VectorNest, loads_in
from tensorkiln.schedules.ascend.positions import position_value
from tensorkiln.schedules.ascend.program import Program
from tensorkiln.schedules.ascend.tiles import Phase, VectorOp
from tensorkiln.schedules.ascend.transfers import GATHERED_PITCH, LEAST_ELEMENTS, Transfers, gathered_rows
from tensorkiln.schedules.ascend.values import LEAST_PITCH, MOST_ROWS, Frame, Operand, TileValues, Value

_MOST_ELEMENTS = 8192
"""Of a tile. A reduction needs two floats for each repeat, which a buffer for a value with no columns can hold."""
_LEAST_SHARE = 512
"""Fewer elements are not worth another core."""
_WIDEST_COLUMNS = 512
"""When sweeping down columns. It leaves a tile several rows."""


def schedule_vector(nest: VectorNest) -> list[Phase]:
    """Rows that fit a tile are read once, and stay there. Longer ones are read in each sweep. The host picks."""
    if not (nest.form == Form.ROWS and len(nest.sweeps) == 1 and len(nest.sweeps[0]) == 1) or _gathers(nest):
        return [_fitted(nest, False)[0]]
    resident, capacity = _fitted(nest, True)
    fits = _fits(nest, capacity)
    return [resident] * (fits != 0) + ([] if fits == 1 else [_fitted(nest, False, 1 - fits)[0]])


def _fitted(nest: VectorNest, is_resident: bool, is_wanted: Size = 1) -> tuple[Phase, int]:
    """With the largest tiles whose buffers fit, and their capacity."""
    capacity = _MOST_ELEMENTS
    while capacity >= LEAST_ELEMENTS:
        wanted = _fits(nest, capacity) if is_resident else is_wanted
        phase = with_reused_temporaries(_Scheduler(nest, capacity, is_resident, wanted).phase())
        if phase.local_bytes <= UNIFIED_BUFFER_BYTES:
            assert sum(buffer.copies for buffer in phase.buffers) <= MOST_BUFFERS
            _check_cuts(nest, capacity)
            return with_barriers(phase), capacity
        estimate = capacity * UNIFIED_BUFFER_BYTES // phase.local_bytes // REPEAT * REPEAT
        capacity = estimate if capacity == LEAST_ELEMENTS else max(estimate, LEAST_ELEMENTS)
    raise NoAscendForm(f"{nest.name}, which needs more values at a time than the unified buffer holds,")


def _check_cuts(nest: VectorNest, capacity: int) -> None:
    most_rows = gathered_rows(capacity) if _gathers(nest) else MOST_ROWS
    for axis, cut in nest.cuts.items():
        if cut.is_parallel and axis not in nest.kept:
            raise ScheduleError(f"on {ASCEND}, {cut.loop} cannot be parallel, since one core has the totals along it")
        if axis not in nest.column_axes:
            cut.check(1, most_rows if axis in nest.row_axes else 1)
        elif _gathers(nest):
            cut.check(GATHERED_PITCH, GATHERED_PITCH)
        else:
            cut.check(LEAST_PITCH, _widest(nest, capacity))


def _widest(nest: VectorNest, capacity: int) -> int:
    """The largest pitch that leaves room for the rows that a user's schedule asks for."""
    return capacity // min(nest.cut_along(nest.row_axes) or 1, MOST_ROWS) // LEAST_PITCH * LEAST_PITCH


def _fits(nest: VectorNest, capacity: int) -> Size:
    """1 if a row is neither empty nor longer than a tile, and otherwise 0."""
    length = extent_of(nest.sweeps[0][0])
    return _clamp(minimum(length, (nest.cut_along(nest.column_axes) or _widest(nest, capacity)) + 1 - length), 0, 1)


def _clamp(size: Size, low: int, high: int) -> Size:
    return minimum(maximum(size, low), high)


def _gathers(nest: VectorNest) -> bool:
    """Whether some load's columns are not consecutive."""
    sweeps = [*(fold.axes for fold in nest.folds), nest.swept]
    return any(
        stride_along(load.offset, column) not in (0, 1)
        for formula, swept in zip(nest.formulas, sweeps, strict=True)
        for column in (swept if nest.form == Form.ROWS else nest.kept)[-1:]
        for load in loads_in(formula)
    )


class _Scheduler:
    def __init__(self, nest: VectorNest, capacity: int, is_resident: bool, is_wanted: Size) -> None:
        self._nest, self._is_resident, self._is_wanted = nest, is_resident, is_wanted
        self._program = Program()
        self._pitches, self._rows = self._tile_shape(capacity)
        axes = {*nest.kept, *(axis for sweep in nest.sweeps for axis in sweep)}
        self._values = TileValues(self._program, capacity, largest([LEAST_PITCH, *self._pitches.values()]))
        self._transfers = Transfers(self._values, axes)

    def _tile_shape(self, capacity: int) -> tuple[dict[Symbol, Size], Size]:
        """The pitch for each axis that columns run along, and the rows. Tiles shrink so that every core gets one."""
        nest, program = self._nest, self._program
        share = ceil_div(product(map(extent_of, nest.kept)), VECTOR_CORES)
        rows, widest = nest.cut_along(nest.row_axes), _widest(nest, capacity)
        if _gathers(nest):
            return dict.fromkeys(nest.column_axes, GATHERED_PITCH), rows or gathered_rows(capacity)
        widths = {axis: extent_of(axis) for axis in nest.column_axes}
        if nest.form != Form.ROWS:
            share = maximum(share, _LEAST_SHARE if nest.form == Form.MAP else REPEAT)
            widths = {axis: minimum(width, share) for axis, width in widths.items()}
            widest = widest if nest.form == Form.MAP else min(widest, _WIDEST_COLUMNS)
        pitches = {
            axis: nest.cut_along((axis,))
            or program.parameter("pitch", _clamp(round_up(width, LEAST_PITCH), LEAST_PITCH, widest))
            for axis, width in widths.items()
        }
        if rows or not nest.row_axes:
            return pitches, rows or 1
        pitch = largest(pitches.values())
        wanted = {Form.MAP: share // pitch, Form.ROWS: share, Form.COLUMNS: MOST_ROWS}[nest.form]
        return pitches, program.parameter("height", _clamp(minimum(capacity // pitch, wanted), 1, MOST_ROWS))

    def phase(self) -> Phase:
        nest, values = self._nest, self._values
        with values.inside(self._task_frame()):
            for numbers in self._passes():
                self._fold(numbers)
            with self._sweeping(nest.swept, [nest.formula]):
                self._evaluate(nest.formula)
                self._transfers.store(values.frame.known[nest.formula], nest.target)
        return self._program.finish(nest.name, tiles.Unit.VECTOR)

    def _task_frame(self) -> Frame:
        nest, outer = self._nest, list(self._nest.kept)
        column = outer.pop() if outer and nest.form != Form.ROWS else None
        row = outer.pop() if outer and nest.form != Form.COLUMNS else None
        lengths = ({row: self._rows} if row else {}) | ({column: self._pitches[column]} if column else {})
        self._program.share_out([(axis, lengths.get(axis, 1)) for axis in nest.kept], self._is_wanted)
        frame = Frame(is_innermost=self._is_resident or not nest.sweeps)
        frame = self._with_rows(frame, row) if row else frame
        if self._is_resident:
            (column,) = nest.sweeps[0]
            self._program.emit(tiles.Let(column, 0))
            return replace(frame, column=column, columns=extent_of(column), pitch=self._pitches[column])
        return self._with_columns(frame, column) if column else frame

    def _with_rows(self, frame: Frame, axis: Symbol) -> Frame:
        return replace(frame, row=axis, rows=self._program.ragged("rows", axis, self._rows))

    def _with_columns(self, frame: Frame, axis: Symbol) -> Frame:
        pitch = self._pitches[axis]
        return replace(frame, column=axis, columns=self._program.ragged("columns", axis, pitch), pitch=pitch)

    def _passes(self) -> list[list[int]]:
        """The numbers of the folds that share each sweep: those over the same axes that do not wait for each other."""
        nest, levels = self._nest, list[int]()
        for fold in nest.folds:
            earlier = [levels[node.number] for node in walk(fold.term) if isinstance(node, Total)]
            levels.append(max(earlier, default=0) + 1)

        def sweep_of(number: int) -> tuple[int, int]:
            return levels[number], nest.sweeps.index(nest.folds[number].axes)

        return [list(numbers) for _, numbers in groupby(sorted(range(len(levels)), key=sweep_of), sweep_of)]

    @contextmanager
    def _sweeping(self, axes: Axes, formulas: Sequence[Expr]) -> Iterator[None]:
        """What is the same all along the sweep is computed before it."""
        if self._is_resident or not axes:
            yield
            return
        for formula in formulas:
            self._evaluate(formula, invariant_in=axes)
        *outer, last = axes
        with ExitStack() as loops:
            for axis in outer:
                loops.enter_context(self._program.loop(axis))
            loops.enter_context(self._program.loop(last, self._step(last)))
            frame = (self._with_columns if self._nest.form == Form.ROWS else self._with_rows)(self._values.frame, last)
            with self._values.inside(replace(frame, is_innermost=True)):
                yield

    def _evaluate(self, formula: Expr, invariant_in: Axes = ()) -> None:
        """All of it, or only the parts that do not depend on some axes. A comparison is left to its selection."""
        known = self._values.frame.known
        for node in walk(formula, enter=lambda node: node not in known):
            if node not in known and node.dtype != BOOL and node.symbols.isdisjoint(invariant_in):
                known[node] = self._value_of(node)

    def _value_of(self, node: Expr) -> Operand:
        values, known = self._values, self._values.frame.known
        match node:
            case Constant():
                return float(node.value)
            case Position():
                return position_value(values, node.size)
            case Load():
                return self._transfers.load(node)
            case Builtin():
                return values.apply(VectorOp(node.name), known[node.operands[0]])
            case Operation(opcode=Opcode.NEG):
                return values.apply(VectorOp.MUL, known[node.operands[0]], -1.0)
            case Operation(opcode=Opcode.SELECT, operands=(Operation() as comparison, yes, no)):
                a, b = (known[side] for side in comparison.operands)
                return values.select(VectorOp(comparison.opcode.value), a, b, known[yes], known[no])
        assert isinstance(node, Operation)
        return values.apply(VectorOp(node.opcode.value), *(known[operand] for operand in node.operands))

    def _terms(self, formula: Expr) -> Value:
        self._evaluate(formula)
        return self._values.spread(self._values.frame.known[formula], True, True)

    def _fold(self, numbers: Sequence[int]) -> None:
        folds, values = [self._nest.folds[number] for number in numbers], self._values
        if self._is_resident:
            totals = [reduce_rows(values, fold.reducer, self._terms(fold.term)) for fold in folds]
        else:
            totals = self._swept(folds)
        values.frame.known.update(zip(map(Total, numbers), totals, strict=True))

    def _swept(self, folds: Sequence[Fold]) -> list[Value]:
        *outer, last = axes = folds[0].axes
        is_along_rows, length = self._nest.form == Form.ROWS, self._step(last)
        steps = [*map(extent_of, outer), ceil_div(extent_of(last), length)]
        rows = self._rows if is_along_rows else maximum(minimum(self._rows, extent_of(last)), 1)
        totals = [Accumulator(self._values, fold.reducer, is_along_rows, rows, product(steps)) for fold in folds]
        with self._sweeping(axes, [fold.term for fold in folds]):
            for fold, total in zip(folds, totals, strict=True):
                total.add(self._terms(fold.term), flatten([*outer, last // length], steps))
        return [total.finish() for total in totals]

    def _step(self, swept: Symbol) -> Size:
        return self._pitches[swept] if self._nest.form == Form.ROWS else self._rows
