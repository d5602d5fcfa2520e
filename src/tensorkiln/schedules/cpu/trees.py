"""The family for ensembles of decision trees.

A task takes a block of rows through one tree after another, so that a tree's upper levels stay in cache. Each step is
made for all the rows in turn: their walks are independent, so the processor overlaps the loads that each waits for.
A single row has no such company, and goes down several trees at once instead.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.symbolic import at_most
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.family import Specialization, Streaming

_ROWS = 64
"""Enough to hide the latency of a step, while their features fit in L1 up to about a hundred each."""
_MOST_FEATURES = 1 << 16
"""In a block. Wider rows make for fewer, so that a task's copy of them stays in L2."""
_FEW_ROWS, _TREES = 2, 32
"""A step waits about three times as long as it takes to issue. So up to two rows, walks in this many trees overlap."""


@dataclass(frozen=True)
class TreeWalks(Streaming):
    name = "trees"
    across_trees: Stage
    """The same as `core`, by the other algorithm."""
    features: Stage

    def schedule(self, config: float) -> Schedule:
        rows, width = self.features.shape
        if at_most(rows, _FEW_ROWS):
            return self._in_blocks(self.across_trees, 1, _TREES)
        return self._in_blocks(self.core, max(int(min(_ROWS, _MOST_FEATURES // sized(width)) * config), 1), 1)

    def specialization(self, config: float) -> Specialization | None:
        rows = self.features.shape[0]
        if at_most(rows, _FEW_ROWS) or at_most(_FEW_ROWS + 1, rows):
            return None
        return Specialization(_FEW_ROWS - rows, self._in_blocks(self.across_trees, 1, _TREES))

    def _in_blocks(self, votes: Stage, rows: int, trees: int) -> Schedule:
        out = self.epilogue.after(votes)
        s = Schedule(out)
        tasks, _ = s.split(s.loops(out)[0], rows)
        s.parallel(tasks)
        row, group, column, tree = s.loops(votes)
        blocks, within = s.split(tree, trees)
        s.reorder(group, blocks, within, row, column)
        if votes.shape[-1] != 1:
            s.vectorize(column, self.lanes(votes.dtype))
        (nodes,) = (stage for stage in s.stages if stage.updates)
        s.compute_at(self.features, tasks)
        s.compute_at(votes, tasks)
        s.compute_at(nodes, blocks)
        return s
