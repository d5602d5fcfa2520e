"""The size program: the arithmetic that prepare does to turn dimensions into shapes and offsets."""

import operator
from collections.abc import Callable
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

    def _emit(self, instruction: Instruction) -> Slot:
        if instruction not in self._slots:
            self._slots[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._slots[instruction]
