"""Temporaries that are never live together share a buffer."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tensorkiln.schedules.ascend.tiles import (
    Block,
    For,
    LocalBuffer,
    Phase,
    Scope,
    Tile,
    Vector,
    View,
    tiles_of,
    with_tiles,
)


def with_reused_temporaries(phase: Phase) -> Phase:
    """A linear scan. A call's result may take the place of an operand that it reads last."""
    lifetimes, in_place = _lifetimes((*phase.setup, For(phase.task, phase.tasks, phase.body)))
    homes: dict[Tile, Tile] = {}
    busy_until: dict[Tile, int] = {}
    for tile, (start, end) in sorted(lifetimes.items(), key=lambda item: item[1]):
        free = (home for home, last in busy_until.items() if last < start + (start in in_place))
        fitting = (home for home in free if (home.dtype, home.buffer.bytes) == (tile.dtype, tile.buffer.bytes))
        name = f"t{len(busy_until)}"
        homes[tile] = next(fitting, Tile(name, tile.dtype, LocalBuffer(name, Scope.VECCALC, tile.buffer.bytes)))
        busy_until[homes[tile]] = end

    def rehoused(block: Block) -> Block:
        return tuple(with_tiles(statement, lambda tile: homes.get(tile, tile)) for statement in block)

    return replace(phase, setup=rehoused(phase.setup), body=rehoused(phase.body))


def _lifetimes(block: Block) -> tuple[dict[Tile, tuple[int, int]], set[int]]:
    """The first and last moment of each temporary, and the moments of the calls that can work in place."""
    moments = itertools.count()
    spans: dict[Tile, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    in_place: set[int] = set()

    def visit(block: Block) -> None:
        for statement in block:
            now = next(moments)
            if isinstance(statement, For):
                visit(statement.body)
                loops.append((now, next(moments)))
            elif isinstance(statement, Vector):
                views = [each for each in (statement.result, *statement.operands) if isinstance(each, View)]
                in_place.update([now] if all(view.offset == 0 for view in views) else [])
            for tile in tiles_of(statement):
                if tile.buffer.scope == Scope.VECCALC:
                    spans[tile] = spans.get(tile, (now, now))[0], now

    visit(block)
    for tile, (start, end) in spans.items():
        # What enters or leaves a loop is live in all of it.
        crossed = [(first, last) for first, last in loops if (first < start < last) != (first < end < last)]
        spans[tile] = min([start, *(first for first, _ in crossed)]), max([end, *(last for _, last in crossed)])
    return spans, in_place
