"""The vector unit may overlap its calls. A barrier goes between two that touch one tile, unless both only read it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.schedules.ascend.tiles import (
    Barrier,
    Block,
    For,
    Phase,
    Queue,
    Reduce,
    Statement,
    Step,
    Tile,
    VectorWork,
    statements_in,
    tiles_of,
)


@dataclass(frozen=True)
class _Accesses:
    touched: frozenset[Tile] = frozenset()
    written: frozenset[Tile] = frozenset()

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.touched | other.touched, self.written | other.written)

    def conflicts_with(self, other: _Accesses) -> bool:
        return bool(self.written & other.touched or self.touched & other.written)


def with_barriers(phase: Phase) -> Phase:
    setup, pending = _ordered(phase.setup, _Accesses())
    return replace(phase, setup=setup, body=_repeated(phase.body, pending)[0])


def _accesses(block: Block) -> _Accesses:
    accesses = _Accesses()
    for statement in statements_in(block):
        if isinstance(statement, VectorWork):
            written = [statement.result.tile, *([statement.work.tile] if isinstance(statement, Reduce) else [])]
            accesses |= _Accesses(frozenset(tiles_of(statement)), frozenset(written))
    return accesses


def _ordered(block: Block, pending: _Accesses) -> tuple[Block, _Accesses]:
    """`pending` is what may still be under way before the block, and the same is returned for its end."""
    result: list[Statement] = []
    for statement in block:
        if statement == Barrier.VECTOR:
            pending = _Accesses()
        elif isinstance(statement, Queue) and statement.step == Step.ALLOCATE:
            pending = _Accesses(pending.touched - {statement.tile}, pending.written - {statement.tile})
        elif isinstance(statement, For) and not statement.is_disjoint:
            body, pending = _repeated(statement.body, pending)
            statement = replace(statement, body=body)
        else:
            if pending.conflicts_with(own := _accesses((statement,))):
                result.append(Barrier.VECTOR)
                pending = _Accesses()
            pending |= own
        result.append(statement)
    return tuple(result), pending


def _repeated(body: Block, before: _Accesses) -> tuple[Block, _Accesses]:
    """An iteration follows either what came before the loop or another iteration, and there may be none."""
    body, after = _ordered(body, before)
    return _ordered(body, before | after)[0], before | after
