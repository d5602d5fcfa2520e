"""Which stages are stored, where they are computed, and how much of each is needed there."""

from __future__ import annotations

from collections.abc import Mapping, Set

from tensorkiln.core.symbolic import Symbol, maximum, minimum, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Expr, Read, substitute, transform
from tensorkiln.kernel.footprints import Footprints
from tensorkiln.kernel.schedule import Loop, PrefetchRule, Schedule, ScheduleError
from tensorkiln.kernel.spans import Region, Span, SpanFinder
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.updates import Update, owner_of


class Placement:
    """A schedule's stored stages, with all others inlined into their bodies."""

    def __init__(self, schedule: Schedule, is_complete: bool = True) -> None:
        """Only a complete schedule is checked: in one that is not, a reader may have yet to move into its loop."""
        self._schedule = schedule
        self._inlined: dict[Tensor, Expr] = {}
        formulas: dict[Stage, list[Expr]] = {}
        for stage in schedule.stages:
            if stage in schedule.placements:
                formulas[stage] = [self.expand(formula) for formula in stage.formulas]
            else:
                self._inlined[stage] = self.expand(stage.body)

        # Simplifying a guard can remove the last read of a stage.
        self.bodies: dict[Stage, Expr] = {}
        readers: dict[Tensor, list[Stage]] = {schedule.output: []}
        for stage in reversed(formulas):
            if owner_of(stage) in readers:
                self.bodies = {stage: formulas[stage][0]} | self.bodies
                for read in reads(*formulas[stage]):
                    readers.setdefault(read.tensor, []).append(stage)
        self._owners = [stage for stage in self.bodies if not isinstance(stage, Update)]
        for stage in self.bodies if is_complete else ():
            self._check(stage, readers[owner_of(stage)])
        for rule in schedule.prefetches if is_complete else ():
            self._check_prefetch(rule)

    def expand(self, formula: Expr) -> Expr:
        """The formula with the bodies of the inlined stages in place of their reads."""

        def inline(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.tensor not in self._inlined:
                return node
            assert isinstance(node.tensor, Stage)
            moved = {axis: at for axis, at in zip(node.tensor.axes, node.indices, strict=True) if axis is not at}
            return substitute(self._inlined[node.tensor], moved)

        return transform(formula, inline)

    def roots(self) -> list[Stage]:
        outside = (stage for stage in self.bodies if stage not in self._schedule.inside_programs)
        return [stage for stage in outside if self._schedule.placements[stage] is None]

    def computed_at(self, loop: Loop) -> list[Stage]:
        """Without their updates, which follow each."""
        return [stage for stage in self._owners if self._schedule.placements[stage] is loop]

    def is_inside(self, stage: Stage, loop: Loop) -> bool:
        return self._runs_in(self._schedule.placements.get(stage), loop)

    def _runs_in(self, inner: Loop | None, outer: Loop) -> bool:
        while inner is not None and inner.stage is not outer.stage:
            inner = self._schedule.placements.get(inner.stage)
        nest = self._schedule.loops(outer.stage)
        return inner in nest and outer in nest[: nest.index(inner) + 1]

    def regions(
        self,
        loop: Loop,
        body: Expr,
        spans: Mapping[Symbol, Span],
        wanted: Set[Tensor],
        variables: Set[Symbol],
        limits: Mapping[Tensor, Region],
    ) -> dict[Tensor, Region]:
        """What one iteration of a loop reads of each wanted tensor, and of the stages inside it that lead there.

        `limits` are the regions found at the enclosing loops.
        """
        inside = [stage for stage in self._owners if self.is_inside(stage, loop)]
        first = min((self._schedule.tensors.index(tensor) for tensor in wanted), default=0)
        tracked = {stage for stage in inside if self._schedule.tensors.index(stage) > first} | wanted
        footprints = Footprints(tracked, variables)
        footprints.add(loop.stage, body, spans)
        for stage in reversed(inside):
            if stage in footprints.regions:
                region = footprints.settle(stage, limits.get(stage))
                for update in stage.updates:
                    footprints.regions[stage] = region = _widened_for(update, region)
                for update in stage.updates:
                    moving = dict(zip(update.axes, update_region(update, region), strict=True))
                    for formula in update.formulas:
                        footprints.add(stage, self.expand(formula), moving, update.fetched)
                footprints.add(stage, self.bodies[stage], self.axis_spans(stage, region, variables))
        return footprints.regions

    def axis_spans(self, stage: Stage, region: Region, variables: Set[Symbol]) -> dict[Symbol, Span]:
        """What each of a stage's axes runs over to compute a region, the reduced ones included."""
        kept = dict(zip(stage.axes, region, strict=True))
        spans = kept | {axis: Span.whole(extent_of(axis)) for axis in stage.reduced}
        for axis, (start, stop) in self._schedule.bounds.get(stage, {}).items():
            starts, stops = map(SpanFinder(kept, variables), (start, stop))
            if starts and stops:
                is_steady = symbols_of(stop - start).isdisjoint(stage.axes)
                most = maximum(stop - start + starts.most - 1, 0) if is_steady else extent_of(axis)
                # Even an empty span must not start past the axis, since producers' regions are placed by its start.
                first = minimum(starts.start, extent_of(axis))
                spans[axis] = Span(first, stops.stop - 1 - first, most).clipped(0, extent_of(axis))
        return spans

    def _check(self, stage: Stage, readers: list[Stage]) -> None:
        loop = self._schedule.placements[stage]
        if stage in self._schedule.windows:
            self._check_window(stage, loop, self._schedule.windows[stage])
        if loop is None:
            return
        if loop.stage not in self._schedule.placements:
            raise ScheduleError(f"{stage.name} is computed in a loop of {loop.stage.name}, which is inlined")
        if loop.kind == LoopKind.VECTOR:
            raise ScheduleError(f"nothing can be computed inside the vector loop {loop.name}")
        if stage in self._schedule.partitioned and any(a.is_rounded_up for a in self._schedule.axis_loops(stage)):
            raise ScheduleError(f"{stage.name} is partitioned, so rounding up a box would overwrite the next one")
        for reader in readers:
            if reader is not loop.stage and not self.is_inside(reader, loop):
                raise ScheduleError(f"{stage.name} is computed in {loop.name}, but {reader.name} reads it outside that")

    def _check_window(self, stage: Stage, computed: Loop | None, stored: Loop | None) -> None:
        if computed is None or stored is computed or (stored and not self._runs_in(computed, stored)):
            place = stored.name if stored else "the root"
            raise ScheduleError(f"{stage.name} is stored at {place}, so it must be computed at a loop inside that")
        if computed.kind in (LoopKind.PARALLEL, LoopKind.THREAD):
            raise ScheduleError(f"{stage.name} cannot slide along {computed.name}, whose iterations run in parallel")
        if any(loop.is_rounded_up for loop in self._schedule.axis_loops(stage)):
            raise ScheduleError(f"{stage.name} slides, so rounding it up would overwrite what it keeps")

    def _check_prefetch(self, rule: PrefetchRule) -> None:
        tensor, places = rule.tensor, self._schedule.placements
        if not self._runs_in(rule.during, rule.after) or rule.during.kind == LoopKind.VECTOR:
            raise ScheduleError(
                f"to prefetch {tensor.name}, {rule.during.name} must be a scalar loop in {rule.after.name}"
            )
        if isinstance(tensor, Stage) and (tensor not in places or self.is_inside(tensor, rule.after)):
            raise ScheduleError(f"to be prefetched, {tensor.name} must be stored outside {rule.after.name}")


def update_region(update: Update, part: Region) -> Region:
    """The iterations of an update that concern this part of its stage."""
    sliced = dict(zip(_confinable_axes(update), part, strict=True))
    return tuple(sliced.get(axis) or Span.whole(extent_of(axis)) for axis in update.axes)


def _widened_for(update: Update, part: Region) -> Region:
    spans = zip(part, _confinable_axes(update), update.owner.shape, strict=True)
    return tuple(Span.whole(size) if axis is None else span for span, axis, size in spans)


def _confinable_axes(update: Update) -> list[Symbol | None]:
    """The slicing axes that run all the way along one axis of the stage, and along no other."""
    axes = update.slicing_axes
    return [
        axis if axis is not None and axes.count(axis) == 1 and extent_of(axis) == size else None
        for axis, size in zip(axes, update.owner.shape, strict=True)
    ]
