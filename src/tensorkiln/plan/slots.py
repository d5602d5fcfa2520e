"""Symbolic sizes and arena offsets as instructions of the size program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import starmap

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import (
    Binary,
    Maximum,
    Minimum,
    Monomial,
    Quotient,
    Remainder,
    Size,
    Symbol,
    lowest,
    round_up,
    terms_of,
)
from tensorkiln.plan.arena import Allocation
from tensorkiln.plan.sizes import Opcode, SizeProgram, Slot
from tensorkiln.plan.weights import ALIGNMENT

_OPCODES = {Quotient: Opcode.DIV, Remainder: Opcode.MOD, Minimum: Opcode.MIN, Maximum: Opcode.MAX}
_LARGEST = 2**62


class Slots:
    def __init__(self, dimensions: Sequence[Symbol]) -> None:
        self.program = SizeProgram()
        self._numbers = {symbol: number for number, symbol in enumerate(dimensions)}
        self._known: dict[Size, Slot] = {symbol: self.program.dimension(n) for n, symbol in enumerate(dimensions)}

    @property
    def formulas(self) -> dict[Slot, Size]:
        return {slot: size for size, slot in self._known.items()}

    def number_of(self, dimension: Symbol) -> int:
        return self._numbers[dimension]

    def of(self, size: Size) -> Slot:
        if size not in self._known:
            assert not isinstance(size, Symbol), f"{size} is not a dimension of the model"
            if isinstance(size, int):
                if abs(size) > _LARGEST:
                    raise ModelError(f"the model needs a size of {size}, which is too large to address")
                slot = self.program.constant(size)
            elif isinstance(size, Binary):
                slot = self.program.apply(_OPCODES[type(size)], self.of(size.left), self.of(size.right))
            else:
                slot = self._fold(Opcode.ADD, starmap(self._term, terms_of(size).items()))
            self._known[size] = slot
        return self._known[size]

    def largest(self, slots: Iterable[Slot]) -> Slot:
        """Of sizes, so 0 if there are none."""
        return self._fold(Opcode.MAX, dict.fromkeys(slots) or [self.of(0)])

    def offsets(
        self, arrangement: Mapping[Allocation, Sequence[Allocation]], alignment: int = ALIGNMENT
    ) -> tuple[dict[Allocation, Slot], Slot]:
        """Each allocation's offset, and the size of the arena."""
        starts: dict[Allocation, Slot] = {}
        ends: dict[Allocation, Slot] = {}
        for allocation, below in arrangement.items():
            starts[allocation] = self.largest(ends[other] for other in below)
            size = self._aligned(allocation.bytes, alignment)
            if lowest(allocation.bytes) < 0:  # In a branch that is not taken, it may well be.
                size = self.largest([size, self.of(0)])
            ends[allocation] = self.program.apply(Opcode.ADD, starts[allocation], size)
        return starts, self.largest(ends.values())

    def _aligned(self, size: Size, alignment: int) -> Slot:
        if all(factor % alignment == 0 for monomial, factor in terms_of(size).items() if monomial):
            return self.of(round_up(size, alignment))
        # Left to prepare, since a symbolic division tries proofs that seldom succeed.
        apply, unit = self.program.apply, self.of(alignment)
        return apply(Opcode.MUL, apply(Opcode.DIV, self.of(size + alignment - 1), unit), unit)

    def _term(self, monomial: Monomial, factor: int) -> Slot:
        factors: Sequence[Size] = monomial if monomial and factor == 1 else (*monomial, factor)
        return self._fold(Opcode.MUL, map(self.of, factors))

    def _fold(self, opcode: Opcode, slots: Iterable[Slot]) -> Slot:
        return reduce(partial(self.program.apply, opcode), slots)
