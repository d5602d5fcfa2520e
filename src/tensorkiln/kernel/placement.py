"""Which stages are stored, where they are computed, and how much of each is needed there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from tensorkiln.core.symbolic import Size, Symbol, at_most, maximum, minimum, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Case, Expr, Guard, Lookup, Read, substitute, transform, walk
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
        for rule in schedule.prefetches:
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

        `limits` are the regions found at the enclosing loops. Producers were sized by those, so an
        estimate that is too large must not reach beyond them.
        """
        inside = [stage for stage in self._owners if self.is_inside(stage, loop)]
        first = min((self._schedule.tensors.index(tensor) for tensor in wanted), default=0)
        tracked = {stage for stage in inside if self._schedule.tensors.index(stage) > first} | wanted
        regions: dict[Tensor, Region] = {}
        loose = defaultdict[Tensor, set[int]](set)  # The axes on which a region may reach outside its tensor.
        rough: set[Tensor] = set()  # Those whose region may be larger than what is read.

        def require(reader: Stage, formula: Expr, moving: Mapping[Symbol, Span]) -> None:
            looked_up = {n.position: Span.whole(extent_of(n.position)) for n in walk(formula) if isinstance(n, Lookup)}
            find = SpanFinder({**moving, **looked_up}, variables)
            guarded = set(_guarded_reads(reader, formula))
            # An update has axes of its own, any of which may follow a clipped one.
            clipped = set(moving) if loose[reader] and reader.updates else {reader.axes[n] for n in loose[reader]}
            for read in reads(formula):
                if (tensor := read.tensor) not in tracked or tensor is reader:
                    continue
                found = [find(at) for at in read.indices]
                if tensor in regions:
                    found = [new and new.joined(old) for new, old in zip(found, regions[tensor], strict=True)]
                regions[tensor] = tuple(s or Span.whole(size) for s, size in zip(found, tensor.shape, strict=True))
                for axis, (at, size) in enumerate(zip(read.indices, tensor.shape, strict=True)):
                    may_stray = (read in guarded or loose[reader]) and not _stays_inside(at, size)
                    if may_stray or not find.is_tight(at) or not clipped.isdisjoint(symbols_of(at)):
                        loose[tensor].add(axis)
                if not all(map(find.is_tight, read.indices)) or reader in rough or None in found:
                    rough.add(tensor)

        require(loop.stage, body, spans)
        for stage in reversed(inside):
            if stage in regions:
                if stage in rough and stage in limits:
                    regions[stage] = tuple(map(Span.within, regions[stage], limits[stage]))
                else:
                    axes = enumerate(zip(regions[stage], stage.shape, strict=True))
                    regions[stage] = tuple(s.clipped(0, size) if n in loose[stage] else s for n, (s, size) in axes)
                for update in stage.updates:
                    regions[stage] = _widened_for(update, regions[stage])
                for update in stage.updates:
                    moving = dict(zip(update.axes, update_region(update, regions[stage]), strict=True))
                    for formula in update.formulas:
                        require(stage, self.expand(formula), moving)
                require(stage, self.bodies[stage], self.axis_spans(stage, regions[stage], variables))
        return regions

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
        if (loop := self._schedule.placements[stage]) is None:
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


def _guarded_reads(stage: Stage, formula: Expr) -> Iterator[Read]:
    """Those that are not made for every element."""
    if stage.scatter and stage.scatter.margins:
        return reads(formula)
    sides = [side for node in walk(formula) if isinstance(node, Guard | Case) for side in node.children]
    return (node for node in walk(*sides) if isinstance(node, Read))


def _stays_inside(at: Size, size: Size) -> bool:
    return at_most(0, at) and at_most(at, size - 1)
