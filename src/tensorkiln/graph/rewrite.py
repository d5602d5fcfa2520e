"""The rewrite driver: small named rules, applied from a worklist until none fires."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.graph.graph import Graph, Value


@dataclass(frozen=True)
class Declined:
    """A rule nearly applied. The reason is for a user who wonders why it did not."""

    reason: str


@dataclass(frozen=True)
class NearMiss:
    rule: str
    nodes: tuple[str, ...]
    reason: str


Rule: TypeAlias = Callable[[Value], Value | Declined | None]
"""Given a value, builds an equal and better one. It may leave unused nodes behind."""


def rewrite(graph: Graph, rules: Sequence[Rule], revisit: bool = True) -> list[NearMiss]:
    """Apply the first rule that fires to each value, operands first.

    With `revisit`, new nodes and the users of replaced ones are tried again, so the rules must not undo each other.
    """
    graph.prune()
    pending = deque(graph.order())
    declined: dict[Value, NearMiss] = {}
    while pending:
        value = pending.popleft()
        declined.pop(value, None)
        for rule in (fold_constants, *rules) if value.is_live and value.operands and value is not graph.results else ():
            with graph.deriving_from(value.origins):
                outcome = rule(value)
            if isinstance(outcome, Value) and outcome is not value:
                users, created = graph.replace(value, outcome), graph.prune()
                if revisit:
                    pending.extendleft(reversed(created))
                    pending.extend(users)
                break
            graph.prune()
            if isinstance(outcome, Declined):
                declined[value] = NearMiss(rule.__name__, value.origins, outcome.reason)
    return [miss for value, miss in declined.items() if value.is_live]


def fold_constants(value: Value) -> Value | None:
    return value.graph.fold(value.op, value.operands, value.type)
