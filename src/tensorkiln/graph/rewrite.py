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
    rules = (fold_constants, *rules)
    with graph.deriving_from(()):
        while pending:
            value = pending.popleft()
            declined.pop(value, None)
            graph.origins = value.origins
            for rule in rules if value.is_live and value.operands and value is not graph.results else ():
                outcome = rule(value)
                if isinstance(outcome, Value) and outcome is not value:
                    users, created = graph.replace(value, outcome), graph.prune()
                    if revisit:
                        pending.extendleft(reversed(created))
                        pending.extend(users)
                    break
                if graph.created:
                    graph.prune()
                if isinstance(outcome, Declined):
                    declined[value] = NearMiss(rule.__name__, value.origins, outcome.reason)
    return [miss for value, miss in declined.items() if value.is_live]


def fold_constants(value: Value) -> Value | None:
    # Most nodes have an operand that is computed, and such a node folds only if it is empty.
    is_computed = any(operand.operands for operand in value.operands) and 0 not in value.shape
    return None if is_computed else value.graph.fold(value.op, value.operands, value.type)
