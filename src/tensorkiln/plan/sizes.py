"""The size program: the arithmetic that prepare does to turn dimensions into shapes and offsets."""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

Slot = int
"""The number of an instruction, which stands for its result."""


class Opcode(IntEnum):
    CONSTANT = 0
    """The number `a`."""
    DIMENSION = 1
    """The caller's dimension number `a`."""
    ADD = 2
    MUL = 3
    DIV = 4
    """Rounds down. A divisor below 1 counts as 1."""
    MOD = 5
    """The remainder of DIV, never negative."""
    MIN = 6
    MAX = 7


class Instruction(NamedTuple):
    """From ADD on, `a` and `b` are earlier slots."""

    opcode: Opcode
    a: int
    b: int = 0


_MEANINGS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MUL: operator.mul,
    Opcode.DIV: lambda a, b: a // max(b, 1),
    Opcode.MOD: lambda a, b: a % max(b, 1),
    Opcode.MIN: min,
    Opcode.MAX: max,
}


class SizeProgram:
    """Straight-line int64 code. Equal instructions share a slot, and constants are folded."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._slots: dict[Instruction, Slot] = {}

    def constant(self, number: int) -> Slot:
        return self._emit(Instruction(Opcode.CONSTANT, number))

    def dimension(self, number: int) -> Slot:
        return self._emit(Instruction(Opcode.DIMENSION, number))

    def apply(self, opcode: Opcode, a: Slot, b: Slot) -> Slot:
        first, second = self.instructions[a], self.instructions[b]
        if first.opcode == second.opcode == Opcode.CONSTANT:
            return self.constant(_MEANINGS[opcode](first.a, second.a))
        return self._emit(Instruction(opcode, a, b))

    def evaluate(self, dimensions: list[int]) -> list[int]:
        """Every slot's value, as prepare computes it."""
        values: list[int] = []
        for opcode, a, b in self.instructions:
            if opcode in _MEANINGS:
                values.append(_MEANINGS[opcode](values[a], values[b]))
            else:
                values.append(a if opcode == Opcode.CONSTANT else dimensions[a])
        return values

    def upper_bounds(self, dimensions: Sequence[tuple[int, int]]) -> list[int]:
        """For each slot, a value that it cannot pass while the dimensions are in these ranges. Unknowns may be any."""
        ranges: list[tuple[int, int]] = []
        for opcode, a, b in self.instructions:
            if opcode == Opcode.CONSTANT:
                ranges.append((a, a))
            elif opcode == Opcode.DIMENSION:
                ranges.append(dimensions[a] if a < len(dimensions) else (-(2**63), 2**63))
            elif opcode == Opcode.MOD:
                ranges.append((0, max(ranges[b][1], 1) - 1))
            else:  # Each of the others is monotonic in either operand.
                corners = [_MEANINGS[opcode](x, y) for x in ranges[a] for y in ranges[b]]
                ranges.append((min(corners), max(corners)))
        return [high for _, high in ranges]

    def _emit(self, instruction: Instruction) -> Slot:
        if instruction not in self._slots:
            self._slots[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._slots[instruction]
