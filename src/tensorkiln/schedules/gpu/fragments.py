"""The microkernel: a warp's part of a block's tile, as fragments in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.core.dtypes import F16, U32
from tensorkiln.core.indexing import unflatten
from tensorkiln.core.symbolic import Size, index
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.block_program import Array, BlockProgram
from tensorkiln.kernel.builtins import from_half
from tensorkiln.kernel.expr import Expr, Load, constant
from tensorkiln.kernel.matrix_instructions import Fragment, MatrixInstruction
from tensorkiln.kernel.statements import Intrinsic
from tensorkiln.schedules.gpu.staging import SharedTile

_MATRIX_LINES = 8
"""`ldmatrix` loads up to four matrices of this many lines, each of which gives every lane one register."""


@dataclass(frozen=True)
class Warp:
    program: BlockProgram
    instruction: MatrixInstruction
    lane: Size

    def load_left(self, tile: SharedTile, step: Size, row: Size, rows: int, term: Size) -> Array:
        return self._load(self.instruction.left, tile, step, row, rows, term)

    def load_right(self, tile: SharedTile, step: Size, column: Size, columns: int, term: Size) -> Array:
        return self._load(self.instruction.right, tile, step, column, columns, term)

    def _load(self, fragment: Fragment, tile: SharedTile, step: Size, first: Size, lines: int, term: Size) -> Array:
        """The fragments of `lines` lines from `first`, for one instruction's depth from `term`."""
        program, instruction, count = self.program, self.instruction, lines // fragment.lines
        dtype = U32 if instruction.uses_tensor_cores else instruction.accumulator
        registers = program.registers(f"{tile.name}.fragments", dtype, count, fragment.registers)

        def place(lane: Size, number: Size, register: Size, down: Size = 0, across: Size = 0) -> Load:
            line, offset = fragment.place(lane, register)
            return tile.at(step, first + number * fragment.lines + line + down, term + offset + across)

        if not instruction.uses_tensor_cores:
            number, register = registers.axes
            element: Expr = place(self.lane, number, register)
            with program.unrolled(number):
                program.store(
                    registers[number, register], from_half(element) if element.dtype == F16 else element, register
                )
            return registers
        together = math.gcd(count * fragment.registers, 4)
        load, within = index("load", count * fragment.registers // together), self.lane % _MATRIX_LINES
        matrix = unflatten(load * together + self.lane // _MATRIX_LINES % together, registers.shape)
        name = "load_matrices" if tile.shape.is_depth_major else "load_transposed_matrices"
        moved = (within, 0) if tile.shape.is_depth_major else (0, within)
        with program.unrolled(load):
            places = registers[unflatten(load * together, registers.shape)], place(0, *matrix, *moved)
            program.emit(Intrinsic(name, (together,), places))
        return registers


class Accumulators:
    """`rows` by `columns` totals.

    A fragment gives a lane only one or two columns side by side, too few for a wide store. But if the right operand's
    columns are dealt to the fragments as `column_in` says, a lane has `run` of them.
    """

    def __init__(self, warp: Warp, name: str, rows: int, columns: int, run: int | None = None) -> None:
        self.warp, self.instruction = warp, (instruction := warp.instruction)
        self.run = run or instruction.adjacent_columns
        across, adjacent = columns // instruction.columns, instruction.adjacent_columns
        shape = (rows // instruction.rows, across, instruction.total.registers)
        self.registers = warp.program.registers(name, instruction.accumulator, *shape)
        warp.program.assign(self.registers, lambda *_: constant(instruction.accumulator, 0))
        self.own_rows, self.own_columns = shape[0] * shape[2] // adjacent, across * adjacent
        """How many each lane has elements of."""

    def add_product(self, left: Array, right: Array) -> None:
        program, totals, instruction = self.warp.program, self.registers, self.instruction
        (down, across, _), term = totals.axes, left.axes[-1]
        if instruction.uses_tensor_cores:
            with program.unrolled(down, across):
                program.emit(
                    Intrinsic(instruction.name, (), (totals[down, across, 0], left[down, 0], right[across, 0]))
                )
            return
        with program.unrolled(term, down, across):
            product = instruction.times(left[down, term], right[across, term])
            program.store(totals[down, across, 0], Reducer.SUM.combine(totals[down, across, 0], product))

    def column_in(self, line: Size) -> Size:
        """The column that a line of the right operand's tile must hold."""
        width, adjacent = self.instruction.columns, self.instruction.adjacent_columns
        dealt = self.run // adjacent
        group, fragment, owner, within = unflatten(line, (1, dealt, width // adjacent, adjacent))
        return group * dealt * width + owner * self.run + fragment * adjacent + within

    def own(self, row: Size, column: Size) -> Load:
        """By their numbers among the lane's own rows and columns."""
        adjacent = self.instruction.adjacent_columns
        down, half = unflatten(row, (1, self.instruction.total.registers // adjacent))
        return self.registers[down, column // adjacent, half * adjacent + column % adjacent]

    def row_of(self, own_row: Size) -> Size:
        instruction = self.instruction
        down, half = unflatten(own_row, (1, instruction.total.registers // instruction.adjacent_columns))
        return down * instruction.rows + instruction.total.place(self.warp.lane, half * instruction.adjacent_columns)[0]

    def column_of(self, own_column: Size) -> Size:
        instruction = self.instruction
        owners = instruction.columns // instruction.adjacent_columns
        owner = instruction.total.place(self.warp.lane, 0)[1] // instruction.adjacent_columns
        return (own_column // self.run * owners + owner) * self.run + own_column % self.run
