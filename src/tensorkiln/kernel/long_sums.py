"""Long float32 sums, added in blocks so that their error does not grow with their length.

Each addition rounds at the size of the sum so far, so an accumulator that takes millions of terms drops most of the
digits of the later ones. Between blocks, it is therefore emptied into a *carry*. What that addition rounds off stays
in the accumulator, as in Kahan's summation, so the number of blocks does not matter either.

A short sum has no blocks and no carry. One of symbolic length has loops for both cases, so that it costs no more.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Size, Symbol, ceil_div, highest, index, lowest, minimum
from tensorkiln.kernel.algorithm import Monoid, Reducer
from tensorkiln.kernel.expr import Expr, Load, Opcode, Operation, constant, equal, select
from tensorkiln.kernel.statements import Allocate, Block, Buffer, For, If, LoopKind, Store, when

_BLOCK_TERMS = 1024
"""For each accumulator. As many like terms err by about 5e-7 of their sum, and carrying costs six operations."""
_LONGEST_PLAIN_PRODUCT = 8192
"""A layer's products differ in sign, so their sum stays small, and its microkernel has no register to spare."""

Sweep: TypeAlias = Callable[[Callable[[Load, Size], Store]], Block]
"""The loops that make a store for each accumulator, given that and its number."""


def by_length(
    reducer: Monoid, term: Expr, terms: Size, plain: Callable[[], Block], in_blocks: Callable[[], Block]
) -> Block:
    """The loops of a reduction that gives each accumulator so many terms: both kinds, if its length is left open."""
    is_product = isinstance(term, Operation) and term.opcode == Opcode.MUL and term.operands[0] is not term.operands[1]
    longest = _LONGEST_PLAIN_PRODUCT if is_product else _BLOCK_TERMS
    if reducer != Reducer.SUM or term.dtype != F32 or highest(terms) <= longest:
        return plain()
    return (If((), in_blocks()),) if lowest(terms) > longest else (If((longest - terms,), plain(), in_blocks()),)


@dataclass(frozen=True)
class Blocks:
    """The two loops that take the place of one."""

    block: Symbol
    step: Symbol
    length: int
    """The steps in a whole block."""
    terms: Size
    """What a whole block gives each accumulator."""

    @staticmethod
    def of(variable: Symbol, terms: Size) -> Blocks | None:
        """For a loop that adds `terms` in each iteration, unless all its iterations fit in one block."""
        extent = variable.high + 1
        if highest(extent * terms) <= _BLOCK_TERMS:
            return None
        length = max(_BLOCK_TERMS // highest(terms), 1)
        block = index(f"{variable.name}.block", ceil_div(extent, length))
        steps = length if extent % length == 0 else minimum(length, extent - block * length)
        return Blocks(block, index(f"{variable.name}.step", steps), length, length * terms)

    @property
    def position(self) -> Size:
        """The value of the loop's own variable."""
        return self.block * self.length + (self.step if self.length > 1 else 0)


class Carry:
    """What the blocks so far have added up to, for each of `count` accumulators."""

    def __init__(self, name: str, count: int) -> None:
        self._totals, self._next = (Buffer(f"{name}.{part}", F32, count, is_padded=True) for part in ("carry", "next"))

    def around(self, adding: Block, sweep: Sweep) -> Block:
        """All the reduction's loops, after which the whole sums are in the accumulators."""
        return (
            Allocate(self._totals, None),
            *sweep(lambda _, n: Store(self._totals, n, constant(F32, 0))),
            *adding,
            *sweep(lambda own, n: Store(own.buffer, own.offset, self._total(n) + own)),
        )

    def loops(self, blocks: Blocks, body: Block, sweep: Sweep) -> Block:
        """`body` is an iteration at `blocks.position`."""
        block, step = blocks.block, blocks.step
        steps = (For(step, step.high + 1, LoopKind.SERIAL, 1, body),) if blocks.length > 1 else body
        # With symbolic sizes a block may be far shorter than its bound, and then several go by between carries.
        passes_a_multiple = blocks.terms - 1 - block * blocks.terms % _BLOCK_TERMS
        carrying = when([block - 1, passes_a_multiple], self._carry(sweep))
        return (For(block, block.high + 1, LoopKind.SERIAL, 1, (*carrying, *steps)),)

    def _carry(self, sweep: Sweep) -> Block:
        def keep_what_is_lost(own: Load, n: Size) -> Store:
            after = Load(F32, self._next, n)
            is_finite = equal(after - after, 0)
            return Store(own.buffer, own.offset, select(is_finite, self._total(n) - after + own, 0))

        return (
            Allocate(self._next, None),
            *sweep(lambda own, n: Store(self._next, n, self._total(n) + own)),
            *sweep(keep_what_is_lost),
            *sweep(lambda _, n: Store(self._totals, n, Load(F32, self._next, n))),
        )

    def _total(self, number: Size) -> Expr:
        return Load(F32, self._totals, number)
