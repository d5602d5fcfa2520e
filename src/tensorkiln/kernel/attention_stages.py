"""The parts of attention's algorithm by name: its operator makes them, and each back end's family places them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.core.symbolic import Size, at_most, typical
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.expr import Expr, Index, select


@dataclass(frozen=True)
class KeyWindow:
    """Query `n` sees the keys from `n + first` to `n + last`. None leaves that end open."""

    first: Size | None = None
    last: Size | None = None

    @property
    def ends(self) -> tuple[Size, ...]:
        return tuple(end for end in (self.first, self.last) if end is not None)

    def bounds(self, query: Size, keys: Size) -> tuple[Size, Size]:
        """Where a query's keys start and stop. Either may lie outside the keys that there are."""
        return 0 if self.first is None else query + self.first, keys if self.last is None else query + self.last + 1

    def typical_keys(self, queries: Size, keys: Size, block: int = 1) -> int:
        """How many the block of queries in the middle sees between them."""
        start, stop = map(typical, self.bounds(typical(queries) // 2, keys))
        return max(min(stop + block // 2, typical(keys)) - max(start - block // 2, 0), 1)

    def applied(self, logit: Expr, query: Size, key: Size, keys: Size) -> Expr:
        return hidden_outside(logit, key, *self.bounds(query, keys))


def hidden_outside(logit: Expr, key: Size, start: Size, stop: Size) -> Expr:
    """By selects, since a guard that differs between lanes would compute each lane apart."""
    for margin in (key - start, stop - 1 - key):
        if not at_most(0, margin):
            logit = select(Index(margin) < 0, -math.inf, logit)
    return logit


@dataclass(frozen=True, kw_only=True)
class AttentionStages:
    queries: Stage
    keys: Stage
    values: Stage
    scores: Stage
    logits: Stage
    scale: Stage
    mixed: Stage
    result: Stage
    window: KeyWindow
    """Outside it the logits are minus infinity, so a schedule need not go there."""


@dataclass(frozen=True, kw_only=True)
class ChunkStages:
    """Each chunk of the keys has a softmax of its own. These have an axis for the chunk after that of the query."""

    start: Size
    """The chunk's first key, in terms of those axes."""
    logits: Stage
    peak: Stage
    weights: Stage
    total: Stage
    mixed: Stage
    parts: Stage
    """For each feature, a tuple of the peak, the total and the mixed value."""
    merged: Stage
    """The same over all the chunks."""
    result: Stage
