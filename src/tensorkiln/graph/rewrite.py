"""The rewrite driver: small named rules, applied from a worklist until none fires."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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


@dataclass
class RewriteLog:
    """Numbers the rewrites of a compile from 1, across its passes. A search over `budget` finds the first wrong one."""

    budget: int | None = None
    """How many rewrites may be made."""
    entries: list[str] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.budget is not None and len(self.entries) >= self.budget

    def record(self, rule: Rule, value: Value) -> None:
        source = f"  # {', '.join(map(ascii, value.origins))}" if value.origins else ""
        self.entries.append(f"rewrite {len(self.entries) + 1}: {rule.__name__} replaces {value}{source}")

    def __str__(self) -> str:
        return "".join(f"{entry}\n" for entry in self.entries)


def rewrite(graph: Graph, rules: Sequence[Rule], revisit: bool = True, log: RewriteLog | None = None) -> list[NearMiss]:
    """Apply the first rule that fires to each value, operands first.

    With `revisit`, new nodes and the users of replaced ones are tried again, so the rules must not undo each other.
    Rules that a correct result needs are run with no `log`, so that no budget stops them. Nor does one stop folding.
    """
    graph.prune()
    pending = deque(graph.order())
    declined: dict[Value, NearMiss] = {}
    with graph.deriving_from(()):
        while pending:
            value = pending.popleft()
            declined.pop(value, None)
            graph.origins = value.origins
            # A rule may change the graph before it returns, so the budget is consulted first.
            allowed = (fold_constants,) if log and log.is_full else (fold_constants, *rules)
            for rule in allowed if value.is_live and value.operands and value is not graph.results else ():
                outcome = rule(value)
                if isinstance(outcome, Value) and outcome is not value:
                    if log and rule is not fold_constants:
                        log.record(rule, value)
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
