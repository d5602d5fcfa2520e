"""The family of users' algorithms: their own schedule as far as it goes, and an automatic one for the rest.

Each reduction gets a consumer, a plain stage that reads it element for element, and is computed in the registers of
that stage's innermost loops. A stage that would be computed more than once is stored. If it moves with the rows of a
root stage, each task computes the part that it needs, so that it stays in cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads, tensors_behind
from tensorkiln.kernel.expr import Expr, Guard, Operation, Read, transform, walk
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Loop, Schedule, Scheduler
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.consumers import follow_consumer, reads_of, schedule_with_consumers
from tensorkiln.schedules.costs import TASK_WORK_CYCLES, sized
from tensorkiln.schedules.cpu.stage_loops import StageLoops
from tensorkiln.schedules.cpu.stepwise import schedule_in_order
from tensorkiln.schedules.family import Streaming

_SHARED_ROWS = 24
"""For a task whose rows share work: a multiple of each tile's height, and a halo of two rows adds under a tenth."""


@dataclass(frozen=True)
class Automatic(Streaming):
    name = "custom"
    scheduler: Scheduler | None

    def schedule(self, config: float) -> Schedule:
        s, consumers = schedule_with_consumers(self.epilogue.joined(self.core))
        own = self.scheduler(s, {stage.name: stage for stage in s.stages}, self.target) if self.scheduler else set()
        loops = {
            stage: StageLoops(self.target, stage, consumers)
            for stage in s.stages
            if not (stage.reducer or isinstance(stage, Update))
        }
        _store_what_repeats(s, consumers, loops, own)
        bodies = Placement(s, is_complete=False).bodies
        tasks = _Tasks(s, bodies, own)
        for stage in reversed(bodies):
            if isinstance(stage, Update) or stage.updates:
                schedule_in_order(s, stage, list(walk(bodies[stage])), self.lanes, config)
            elif stage not in own and not stage.reducer:
                loops[stage].schedule(s, *tasks.place(stage, loops, config))
        for total, consumer in consumers.items():
            if total in bodies and (total not in own or s.placements[total] is None):
                follow_consumer(
                    s,
                    total,
                    consumer,
                    keeps_loops=total in own,
                    lanes=0 if consumer in own else loops[consumer].row_lanes,
                )
        _keep_guards_at_edges(s, bodies, consumers)
        return s


def _store_what_repeats(
    s: Schedule, consumers: Mapping[Stage, Stage], loops: Mapping[Stage, StageLoops], own: set[Stage]
) -> None:
    """Readers first, so that each stage is judged by the reads that are left once those after it are inlined.

    Under a user's schedule a stage is inlined unless the schedule says otherwise, but the model's own arithmetic in
    front of the operator is not the user's to place.
    """
    formulas: dict[Stage, list[Expr]] = {}
    for stage in reversed(s.stages):
        sites = [(reader, read) for reader, fs in formulas.items() for f in fs for read in reads_of(stage, f)]
        is_input = isinstance(stage.body, Read) and stage.body.indices == stage.axes
        if stage not in s.placements and (not own or is_input) and _is_worth_storing(stage, sites, is_input):
            s.compute_root(stage)
        for reader, read in sites if stage not in own and not stage.reducer else ():
            if (
                reader in consumers
                and consumers[reader] not in own
                and (layout := loops[consumers[reader]].layout_for(read))
            ):
                s.compute_root(stage)
                s.store_as(stage, layout)
        if stage in s.placements:
            formulas[stage] = stage.formulas
            continue

        def inline(node: Expr, stage: Stage = stage) -> Expr:
            return stage.at(node.indices) if isinstance(node, Read) and node.tensor is stage else node

        formulas = {reader: [transform(formula, inline) for formula in each] for reader, each in formulas.items()}


def _is_worth_storing(stage: Stage, sites: Sequence[tuple[Stage, Read]], is_input: bool) -> bool:
    nodes = Access(stage).nodes if is_input else list(walk(stage.body))
    reused = [reader for reader, read in sites if _is_reused(reader, read)]
    if any(isinstance(node, Operation) for node in nodes):
        return bool(reused) or len(sites) > 1
    return any(reader.reducer for reader in reused) and any(isinstance(node, Guard) for node in nodes)


def _is_reused(reader: Stage, read: Read) -> bool:
    """Whether the reader's loops come to one element more than once."""
    moving = {axis for axis in reader.axes + reader.reduced if axis.high != 0}
    return not moving <= read.symbols or any(len(symbols_of(at) & moving) > 1 for at in read.indices)


class _Tasks:
    """Cuts each root stage into bands of rows, and moves into a band's task the stages that follow those rows."""

    def __init__(self, s: Schedule, bodies: Mapping[Stage, Expr], own: set[Stage]) -> None:
        self._s, self._bodies, self._own = s, bodies, own
        self._task_of: dict[Stage, Loop] = {}

    def place(self, stage: Stage, loops: Mapping[Stage, StageLoops], scale: float) -> tuple[list[Loop], bool]:
        """Returns a loop for each axis as far as it is left to arrange, and whether the stage is cut by its guards."""
        s, axes = self._s, self._s.loops(stage)
        if stage in self._task_of:
            s.compute_at(stage, self._task_of[stage])
            return axes, True
        long = [place for place, size in enumerate(stage.shape) if size != 1]
        if not long:
            return axes, False
        row = long[-1] if len(long) == 1 or loops[stage].row_lanes else long[-2]
        members = dict(self._followers(stage, [stage.axes[place] for place in long if place <= row]))
        cycles = sum(self._cycles_per_row(member, axes) for member, axes in members.items())
        height = max(int(TASK_WORK_CYCLES * scale / cycles), 1)
        is_plain = not any(member.reducer for member in members) and len(members) == 1
        unit = 1 if is_plain and row != long[-1] else loops[stage].width if row == long[-1] else _SHARED_ROWS
        bands, within = s.split(axes[row], -(-height // unit) * unit)
        s.parallel(*axes[:row], bands)
        self._task_of |= dict.fromkeys(members.keys() - {stage}, bands)
        return [*axes[:row], within, *axes[row + 1 :]], False

    def _followers(self, root: Stage, task_axes: Sequence[Symbol]) -> Iterator[tuple[Stage, Sequence[Symbol]]]:
        """The root and the stages that only its tasks read, each with its axes that move with the task's."""
        members = {root: task_axes}
        for stage in reversed(list(self._bodies)[: list(self._bodies).index(root)]):
            readers = [other for other in self._bodies if stage in _sources(other, self._bodies[other])]
            if stage in self._own or stage.updates or not readers or not members.keys() >= set(readers):
                continue
            moved = {
                tuple(_moved_by(axis, read) for axis in members[reader])
                for reader in readers
                for read in reads_of(stage, self._bodies[reader])
            }
            if len(moved) == 1 and -1 not in (places := moved.pop()):
                members[stage] = [stage.axes[place] for place in places]
        return iter(members.items())

    def _cycles_per_row(self, stage: Stage, task_axes: Sequence[Symbol]) -> float:
        elements = math.prod(sized(extent_of(axis)) for axis in stage.axes + stage.reduced if axis not in task_axes)
        return elements * (1 + len(list(walk(self._bodies[stage]))) / 3) / 8


def _sources(stage: Stage, body: Expr) -> list[Tensor]:
    """What decides an update's places is not in its body, so it counts as reading everything behind it."""
    return tensors_behind(*stage.sources) if isinstance(stage, Update) else [read.tensor for read in reads(body)]


def _moved_by(axis: Symbol, read: Read) -> int:
    """The one axis of the tensor along which the read moves forward with this index, or else -1."""
    places = [place for place, at in enumerate(read.indices) if axis in symbols_of(at)]
    stride = stride_along(read.indices[places[0]], axis) if len(places) == 1 else None
    return places[0] if isinstance(stride, int) and stride > 0 else -1


def _keep_guards_at_edges(s: Schedule, bodies: Mapping[Stage, Expr], consumers: Mapping[Stage, Stage]) -> None:
    """A guard that differs between lanes makes a vector scalar, so the interior gets code without any."""
    for stage, body in bodies.items():
        consumer = consumers.get(stage, stage)
        real = [loop for loop in s.loops(consumer) if loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL)]
        is_open = real and not isinstance(consumer, Update) and consumer not in s.partitioned
        if is_open and any(isinstance(node, Guard) for node in walk(body)):
            s.specialize(real[-1])
