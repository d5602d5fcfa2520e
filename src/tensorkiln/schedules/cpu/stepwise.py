"""The family for algorithms with updates: scans, scatters, sorts and suppression.

An update's loops keep their order, so there is little to choose. Its leading independent axes become tasks, and its
last axis vectors if that is independent.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import ceil_div, symbols_of
from tensorkiln.kernel.algorithm import Stage, reads
from tensorkiln.kernel.expr import Case, Expr, walk
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.family import Streaming


@dataclass(frozen=True)
class Steps(Streaming):
    name = "steps"

    def schedule(self, config: float) -> Schedule:
        s = Schedule(self.epilogue.after_updates(self.core))
        for update in (stage for stage in s.stages if isinstance(stage, Update)):
            # An update may go one element at a time, and read each many times. Arithmetic is better done beforehand.
            for source in (read.tensor for read in reads(*update.formulas)):
                if isinstance(source, Stage) and source not in s.placements and _is_worth_storing(source):
                    s.compute_root(source)
        for stage, body in Placement(s).bodies.items():
            schedule_in_order(s, stage, list(walk(body)), self.lanes, config)
        return s


def schedule_in_order(
    s: Schedule, stage: Stage, nodes: list[Expr], lanes_of: Callable[[DType], int], config: float
) -> None:
    loops = [(loop, size) for loop, size in zip(s.loops(stage), stage.shape, strict=True) if size != 1]
    if not loops:
        return
    last, extent = loops[-1]
    shared = stage.task_axes if isinstance(stage, Update) else stage.axes
    outer = sum(loop.origin in shared for loop, _ in loops)
    if isinstance(stage, Update) and last.is_reduction:
        if any(isinstance(node, Case) and last.origin in symbols_of(node.position) for node in nodes):
            s.unroll(last)
    elif last is s.loops(stage)[-1]:
        lanes = min(lanes_of(node.dtype) for node in nodes)
        loops[-1] = (s.vectorize(last, lanes)[0], ceil_div(extent, lanes))
    if outer:
        cycles = (2 + len(nodes) / 3) * math.prod(sized(size) for _, size in loops[outer:])
        skipped = s.loops(stage)[: s.loops(stage).index(loops[outer - 1][0])]
        sizes = dict(loops)
        spread(s, [*((loop, sizes.get(loop, 1)) for loop in skipped), loops[outer - 1]], cycles / config)


def _is_worth_storing(stage: Stage) -> bool:
    access = Access(stage)
    return bool(stage.axes and access.reads) and access.viewed is None
