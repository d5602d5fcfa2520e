"""The family of users' algorithms: their own schedule as far as it goes, and an automatic one for the rest.

Each reduction gets a consumer, a plain stage that reads it element for element, and is computed in the registers of
that stage's innermost loops. A stage is stored where computing it again would cost more. The stored stages are then
grouped into tasks (strips.py), and each is given its inner loops (stage_loops.py).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.core.symbolic import Atom, Quotient, Symbol, symbols_of, terms_of
from tensorkiln.kernel.algorithm import Stage, extent_of
from tensorkiln.kernel.expr import Expr, Guard, Operation, Read, walk
from tensorkiln.kernel.instructions import Dot, Word
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule, ScheduleError, Scheduler
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.consumers import follow_consumer, schedule_with_consumers
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.recasting import DotProductWanted, Recasting, fills_registers
from tensorkiln.schedules.cpu.stage_loops import StageLoops, channel_axis, instructions, keeps_pixels_whole
from tensorkiln.schedules.cpu.strips import Grouping, Strips
from tensorkiln.schedules.cpu.update_loops import schedule_update
from tensorkiln.schedules.family import KernelFamily
from tensorkiln.schedules.sites import Site, Sites, reads_each_once

_STORE_INSTRUCTIONS = 3
"""For each reader of a stored stage: the store, another pass over the row, and the chance of going through memory."""


@dataclass(frozen=True)
class Automatic(KernelFamily[Grouping]):
    name = "custom"
    core: Stage
    scheduler: Scheduler | None

    def configs(self) -> Iterator[Grouping]:
        yield from (Grouping(scale) for scale in (1.0, 0.25, 4.0))
        if self.scheduler is None:
            yield from (Grouping(cache=0.25), Grouping(cache=4.0), Grouping(cache=0.0))
            yield from (Grouping(inlining=0.25), Grouping(inlining=4.0))

    def cycles(self, config: Grouping) -> float:
        """It only ranks the configs, by how far each is from what the estimates inside the schedule assume."""
        changes = sum(abs(math.log(max(setting, 0.1))) for setting in vars(config).values())
        return math.prod(map(sized, self.core.shape)) / self.lanes(self.core.dtype) * (2 + changes / 10)

    def describe(self, config: Grouping) -> str:
        changed = (f"{name}={value}" for name, value in vars(config).items() if name == "scale" or value != 1)
        return " ".join([self.name, *changed])

    def schedule(self, config: Grouping) -> Schedule:
        s, consumers, own = self._as_the_user_says()
        loops = {
            stage: StageLoops(self.target, stage, consumers)
            for stage in s.stages
            if not (stage.reducer or isinstance(stage, Update))
        }
        _store_what_repeats(s, consumers, loops, own, config.inlining)
        bodies = Placement(s, is_complete=False).bodies
        strips, is_flat = Strips(s, self.target, bodies, loops, own, config), keeps_pixels_whole(bodies, own)
        for stage in reversed(bodies):
            if stage in own or stage.reducer:
                continue
            if isinstance(stage, Update):
                schedule_update(s, self.target, stage, bodies[stage], config.scale)
            else:
                loops[stage].schedule(s, bodies[stage], strips.place(stage), is_flat)
        for total, consumer in consumers.items():
            if total in bodies and s.placements[total] is None:
                lanes = 0 if consumer in own else loops[consumer].row_lanes
                keeps_loops = total in own and bool(lanes or _has_own_tile(s, total))
                follow_consumer(s, total, consumer, keeps_loops, lanes)
            if total in own and isinstance(total.body, Dot):
                self._check_dot_product(s, total, consumer)
        _keep_guards_at_edges(s, bodies, consumers)
        return s

    def _check_dot_product(self, s: Schedule, total: Stage, consumer: Stage) -> None:
        if not (self.target.is_scalar or fills_registers(s, total, self.target)):
            raise ScheduleError(
                f"the dot products of {total.name} take whole registers, so it or {consumer.name} must be vectorized "
                f"along {total.axes[-1].name} by {self.target.lanes(total.dtype)} lanes"
            )

    def _as_the_user_says(self) -> tuple[Schedule, dict[Stage, Stage], set[Stage]]:
        """The schedule so far, the consumers, and the stages that the user has spoken of."""

        def attempt(recasting: Recasting) -> tuple[Schedule, dict[Stage, Stage], set[Stage]]:
            core = recasting.apply(self.core, self.target)
            out = self.epilogue.after_updates(core) if core.updates else self.epilogue.joined(core)
            s, consumers = schedule_with_consumers(out)
            stages = {stage.name: stage for stage in s.stages}
            try:
                return s, consumers, self.scheduler(s, stages, self.target) if self.scheduler else set()
            except DotProductWanted as wanted:
                return attempt(recasting.with_words(wanted.name, self.core))

        recasting = Recasting.of(self.core, is_unscheduled=self.scheduler is None)
        if self.scheduler and recasting != Recasting():
            recasting = recasting.beside(*attempt(Recasting()), self.target)
        return attempt(recasting)


def _has_own_tile(s: Schedule, total: Stage) -> bool:
    """Whether a user has done more to a reduction than to split, reorder and unroll the loops over its terms."""
    kept, loops = s.axis_loops(total)[: len(total.axes)], s.loops(total)
    hosts = {*s.placements.values(), *(loop for rule in s.prefetches for loop in (rule.after, rule.during))}
    is_changed = loops[: len(kept)] != kept or any(loop.kind != LoopKind.SERIAL or loop in hosts for loop in kept)
    return is_changed or total in s.layouts or any(loop.has_partial_totals for loop in loops)


def _store_what_repeats(
    s: Schedule, consumers: Mapping[Stage, Stage], loops: Mapping[Stage, StageLoops], own: set[Stage], inlining: float
) -> None:
    """Readers first, so that each stage is judged by the reads that are left once those after it are inlined.

    Under a user's schedule a stage is inlined unless the schedule says otherwise, but the model's own arithmetic in
    front of the operator is not the user's to place.
    """
    sites = Sites()
    for stage in reversed(s.stages):
        is_input = isinstance(stage.body, Read) and stage.body.indices == stage.axes
        if isinstance(stage.body, Word):
            s.placements.setdefault(stage, None)
        elif stage not in s.placements and (not own or is_input):
            body = Access(stage).body if own and reads_each_once(stage) else stage.body
            if _is_worth_storing(stage, body, sites.of(stage), inlining):
                s.compute_root(stage)
        for reader, read in sites.of(stage) if stage not in own and not (stage.reducer or stage.updates) else ():
            if (
                reader in consumers
                and consumers[reader] not in own
                and (layout := loops[consumers[reader]].layout_for(read))
            ):
                s.compute_root(stage)
                s.store_as(stage, layout)
        if stage in s.placements and stage not in (*own, *s.layouts) and not (stage.reducer or stage.updates):
            _store_along_columns(s, stage, sites.of(stage), consumers, loops)
        (sites.store if stage in s.placements else sites.inline)(stage)


def _store_along_columns(
    s: Schedule,
    stage: Stage,
    sites: Sequence[Site],
    consumers: Mapping[Stage, Stage],
    loops: Mapping[Stage, StageLoops],
) -> None:
    """Turn a table that every row reads, such as a resize's weights for each column, to lie along the vectors."""
    places: set[int | None] = set()
    for reader, read in sites:
        arranged = loops.get(consumers.get(reader, reader))
        is_shared = not read.symbols >= {axis for axis in reader.axes[: channel_axis(reader)] if axis.high != 0}
        places.add(arranged.place_of_column(reader, read) if arranged and is_shared else None)
    match list(places):
        case [int(place)] if place != loops[stage].column:
            s.store_as(stage, Layout((*(other for other in range(len(stage.axes)) if other != place), place)))


def _is_worth_storing(stage: Stage, body: Expr, sites: Sequence[Site], inlining: float) -> bool:
    reused = [reader for reader, read in sites if _is_reused(reader, read)]
    if not any(isinstance(node, Operation) for node in walk(body)):
        return any(reader.reducer for reader in reused) and _has_boundary(body)
    # A pixel's channels are computed side by side, so each is computed once however many of them read it.
    times = len({(reader, read.indices[: channel_axis(stage)]) for reader, read in sites})
    storing = times + _STORE_INSTRUCTIONS * len({reader for reader, _ in sites})
    # Of an axis that is read at a position from data, a stored stage computes all, and an inlined one only that.
    spare = min((_looked_up_positions(reader, read) for reader, read in sites), default=1)
    return bool(reused) or (times - spare) * instructions(body) > inlining * storing


def _looked_up_positions(reader: Stage, read: Read) -> int:
    free = (at for at in read.indices if isinstance(at, Symbol) and at not in reader.axes + reader.reduced)
    return math.prod(sized(extent_of(at)) for at in free)


def _is_reused(reader: Stage, read: Read) -> bool:
    """Whether the reader's loops come to one element more than once."""
    axes = reader.axes if reader.reducer or isinstance(reader, Update) else reader.axes[: channel_axis(reader)]
    moving = {axis for axis in axes + reader.reduced if axis.high != 0}
    atoms = (atom for at in read.indices for monomial in terms_of(at) for atom in monomial)
    return (
        not moving <= read.symbols
        or any(len(symbols_of(at) & moving) > 1 for at in read.indices)
        or any(isinstance(atom, Quotient) and not moving.isdisjoint(atom.symbols) for atom in atoms)
    )


def _has_boundary(body: Expr) -> bool:
    def is_folded(at: object) -> bool:
        return isinstance(at, Atom) and at not in at.symbols and not isinstance(at, Quotient)

    return any(isinstance(node, Guard) or any(map(is_folded, node.sizes)) for node in walk(body))


def _keep_guards_at_edges(s: Schedule, bodies: Mapping[Stage, Expr], consumers: Mapping[Stage, Stage]) -> None:
    """A boundary condition that differs between lanes makes a vector scalar, so the interior gets code without any.

    Vectors with a shifted tail have no need of this, and ignore it.
    """
    for stage, body in bodies.items():
        consumer = consumers.get(stage, stage)
        real = [loop for loop in s.loops(consumer) if loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL)]
        has_vectors = any(loop.kind == LoopKind.VECTOR for each in (stage, consumer) for loop in s.loops(each))
        if real and has_vectors and not isinstance(consumer, Update) and _has_boundary(body):
            s.specialize(real[-1], clamps=True)
