"""The GPU family for scans, scatters, sorts, and other algorithms with updates.

Each stored stage is a launch with a thread for each element. An update gets a thread for each position on the axes
that can run apart, and that thread does the other axes in order. So no result depends on the order of the threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from tensorkiln.core.indexing import unflatten
from tensorkiln.core.symbolic import Substitution, index, product
from tensorkiln.kernel.algorithm import Stage, extent_of
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Operation, substitute, walk
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.kernel.threads import MOST_THREADS
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.consumers import follow_consumer, schedule_with_consumers
from tensorkiln.schedules.family import Streaming


@dataclass(frozen=True)
class DeviceSteps(Streaming):
    name = "steps"

    def configs(self) -> Iterator[float]:
        return iter((1.0,))

    def schedule(self, config: float) -> Schedule:
        # A total needs a consumer.
        out = self.epilogue.after(self.core) if self.core.reducer else self.epilogue.after_updates(self.core)
        s, consumers = schedule_with_consumers(copied(out, {}, wrap=lambda _, stage: _with_thread_axes(stage)))
        _store_what_is_read_often(s)
        bodies = Placement(s, is_complete=False).bodies
        for stage in bodies:
            if not stage.reducer:
                _among_threads(s, s.loops(stage)[:1] if isinstance(stage, Update) else s.loops(stage))
        for total, consumer in consumers.items():
            if total in bodies:
                follow_consumer(s, total, consumer, keeps_loops=True, lanes=0)
        return s


def _store_what_is_read_often(s: Schedule) -> None:
    """A total reads its terms once for each element that they count in. Their arithmetic is better done beforehand."""
    expand = Placement(s, is_complete=False).expand
    for total in (stage for stage in s.stages if stage.reducer):
        for source in total.sources:
            if not isinstance(source, Stage) or source in s.placements:
                continue
            if any(isinstance(node, Operation) for node in walk(expand(source.body))):
                s.compute_root(source)


def _among_threads(s: Schedule, loops: list[Loop]) -> None:
    if loops:
        blocks, threads = s.split(reduce(s.fuse, loops), MOST_THREADS)
        s.parallel(blocks)
        s.bind(threads)


def _with_thread_axes(stage: Stage) -> Stage:
    stage.updates[:] = map(_thread_axis_first, stage.updates)
    return stage


def _thread_axis_first(update: Update) -> Update:
    """The same update, with the axes that can run apart fused into one outside all others."""
    apart = [axis for axis in update.axes if axis in update.task_axes or axis in update.slicing_axes]
    extents = [extent_of(axis) for axis in apart]
    thread = index("apart", product(extents))
    axes = (thread, *(axis for axis in update.axes if axis not in apart))
    places = dict(zip(apart, unflatten(thread, extents), strict=True))
    decisions = tuple(
        replace(
            each,
            depth=1 + sum(axis not in apart for axis in update.axes[: each.depth]),
            value=substitute(each.value, places),
        )
        for each in update.decisions
    )
    return replace(
        update,
        shape=tuple(map(extent_of, axes)),
        axes=axes,
        body=substitute(update.body, places),
        target=tuple(map(Substitution(places), update.target)),
        independent=frozenset({thread}),
        decisions=decisions,
    )
