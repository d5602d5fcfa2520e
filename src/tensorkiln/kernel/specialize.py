"""A second copy of a block, without the guards, for when all of them hold."""

from collections.abc import Set
from dataclasses import replace

from tensorkiln.core.symbolic import Size, Symbol, at_most, symbols_of, terms_of
from tensorkiln.kernel.expr import Expr, Guard, Lookup, transform, walk
from tensorkiln.kernel.spans import Span, SpanFinder
from tensorkiln.kernel.statements import Block, For, If, Statement, Store, statements_in, with_blocks


def specialized(block: Block, loop_variables: Set[Symbol]) -> Block:
    statements = list(statements_in(block))
    nodes = list(walk(*(statement.value for statement in statements if isinstance(statement, Store))))
    margins = [node.margin for node in nodes if isinstance(node, Guard)]
    margins += [margin for s in statements if isinstance(s, If) and s.is_guard for margin in s.margins]

    inner = {loop.variable: Span.whole(loop.extent) for loop in statements if isinstance(loop, For)}
    unknown = {node.position for node in nodes if isinstance(node, Lookup)} | inner.keys()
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
    return (If(tuple(base + shift for base, shift in tightest.items()), _without(dropped, block), block),)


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
