"""A second copy of a block, without the guards, for when all of them hold."""

from collections.abc import Set
from dataclasses import replace
from functools import partial

from tensorkiln.core.symbolic import Size, Symbol, at_most, symbols_of, terms_of
from tensorkiln.kernel.expr import Expr, Guard, Load, Lookup, guard, transform, walk
from tensorkiln.kernel.likely import Likely
from tensorkiln.kernel.spans import Span, SpanFinder
from tensorkiln.kernel.statements import (
    Block,
    Fetch,
    For,
    If,
    Let,
    LoopKind,
    Statement,
    Store,
    statements_in,
    with_blocks,
)


def specialized(block: Block, loop_variables: Set[Symbol], clamps: bool) -> Block:
    """With `clamps`, the copy also does without those between the lanes of a vector."""
    statements = list(statements_in(guarded := _with_clamps_as_guards(block) if clamps else block))
    nodes = list(walk(*(statement.value for statement in statements if isinstance(statement, Store))))
    margins = [node.margin for node in nodes if isinstance(node, Guard)]
    margins += [margin for s in statements if isinstance(s, If) and s.is_guard for margin in s.margins]

    inner = {loop.variable: Span.whole(loop.extent) for loop in statements if isinstance(loop, For)}
    unknown = {node.position for node in nodes if isinstance(node, Lookup)} | inner.keys()
    unknown |= {statement.variable for statement in statements if isinstance(statement, Let | Fetch)}
    find = SpanFinder(inner, loop_variables)
    dropped: set[Size] = set()
    tightest: dict[Size, int] = {}  # Of margins that differ by a constant, the smallest decides.
    for margin in margins:
        span = find(margin)
        if span and unknown.isdisjoint(symbols_of(span.start)) and not at_most(span.start, -1):
            dropped.add(margin)
            shift = terms_of(span.start).get((), 0)
            tightest[span.start - shift] = min(shift, tightest.get(span.start - shift, shift))
    if not dropped:
        return block
    return (If(tuple(base + shift for base, shift in tightest.items()), _without(dropped, guarded), block),)


def _with_clamps_as_guards(block: Block) -> Block:
    """Where an index is clamped or wraps between the lanes of a vector, a plain load behind guards comes first."""

    def guarded(lane: Symbol, node: Expr) -> Expr:
        margins: list[Size] = []

        def assume(margin: Size) -> bool:
            margins.append(margin)
            return True

        if not isinstance(node, Load):
            return node
        plain = Likely(lane, assume).value(node)
        return guard(margins, plain, node)

    def changed(statement: Statement) -> Statement:
        match statement:
            case For(lane, _, LoopKind.VECTOR, _, (Store() as store,)):
                return replace(statement, body=(replace(store, value=transform(store.value, partial(guarded, lane))),))
        return with_blocks(statement, _with_clamps_as_guards)

    return tuple(map(changed, block))


def _without(margins: Set[Size], block: Block) -> Block:
    def unguard(node: Expr) -> Expr:
        return node.inside if isinstance(node, Guard) and node.margin in margins else node

    result: list[Statement] = []
    for statement in block:
        match statement:
            case Store():
                result.append(replace(statement, value=transform(statement.value, unguard)))
            case If() if statement.is_guard and margins >= set(statement.margins):
                result.extend(_without(margins, statement.then))
            case _:
                result.append(with_blocks(statement, lambda inner: _without(margins, inner)))
    return tuple(result)
