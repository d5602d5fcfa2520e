"""Which stages are stored, where they are computed, and how much of each is needed there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

from tensorkiln.core.symbolic import Symbol
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Expr, Guard, Lookup, Read, substitute, transform, walk
from tensorkiln.kernel.schedule import Loop, Schedule, ScheduleError
from tensorkiln.kernel.spans import Region, Span, SpanFinder


class Placement:
    """A schedule's stored stages, with all others inlined into their bodies."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        inlined: dict[Tensor, Expr] = {}

        def inline(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.tensor not in inlined:
                return node
            assert isinstance(node.tensor, Stage)
            moved = {axis: at for axis, at in zip(node.tensor.axes, node.indices, strict=True) if axis is not at}
            return substitute(inlined[node.tensor], moved)

        bodies: dict[Stage, Expr] = {}
        for stage in schedule.stages:
            if stage in schedule.placements:
                bodies[stage] = transform(stage.body, inline)
            else:
                inlined[stage] = transform(stage.body, inline)

        # Simplifying a guard can remove the last read of a stage.
        self.bodies: dict[Stage, Expr] = {}
        readers: dict[Tensor, list[Stage]] = {schedule.output: []}
        for stage in reversed(bodies):
            if stage in readers:
                self.bodies = {stage: bodies[stage]} | self.bodies
                for read in reads(bodies[stage]):
                    readers.setdefault(read.tensor, []).append(stage)
        for stage in self.bodies:
            self._check(stage, readers[stage])

    def roots(self) -> list[Stage]:
        return [stage for stage in self.bodies if self._schedule.placements[stage] is None]

    def computed_at(self, loop: Loop) -> list[Stage]:
        return [stage for stage in self.bodies if self._schedule.placements[stage] is loop]

    def is_inside(self, stage: Stage, loop: Loop) -> bool:
        place = self._schedule.placements[stage]
        while place is not None and place.stage is not loop.stage:
            place = self._schedule.placements.get(place.stage)
        nest = self._schedule.loops(loop.stage)
        return place is not None and nest.index(place) >= nest.index(loop)

    def regions(
        self, loop: Loop, body: Expr, spans: Mapping[Symbol, Span], wanted: Set[Tensor], variables: Set[Symbol]
    ) -> dict[Tensor, Region]:
        """The region of each wanted tensor that one iteration of a loop reads, directly or through stages inside it."""
        inside = [stage for stage in self.bodies if self.is_inside(stage, loop)]
        first = min((self._schedule.tensors.index(tensor) for tensor in wanted), default=0)
        tracked = {stage for stage in inside if self._schedule.tensors.index(stage) > first} | wanted
        regions: dict[Tensor, Region] = {}
        loose: set[Tensor] = set()  # Those whose region may reach outside the tensor.

        def require(formula: Expr, moving: Mapping[Symbol, Span], is_loose: bool) -> None:
            looked_up = {n.position: Span.whole(extent_of(n.position)) for n in walk(formula) if isinstance(n, Lookup)}
            find = SpanFinder({**moving, **looked_up}, variables)
            guarded = set(_guarded_tensors(formula))
            for read in reads(formula):
                if (tensor := read.tensor) not in tracked:
                    continue
                found = [find(at) for at in read.indices]
                if tensor in regions:
                    found = [new and new.joined(old) for new, old in zip(found, regions[tensor], strict=True)]
                regions[tensor] = tuple(s or Span.whole(size) for s, size in zip(found, tensor.shape, strict=True))
                if is_loose or tensor in guarded or not all(map(find.is_tight, read.indices)):
                    loose.add(tensor)

        require(body, spans, is_loose=False)
        for stage in reversed(inside):
            if stage in regions:
                if stage in loose:
                    regions[stage] = tuple(
                        s.clipped(0, size) for s, size in zip(regions[stage], stage.shape, strict=True)
                    )
                moving = dict(zip(stage.axes, regions[stage], strict=True))
                moving |= {axis: Span.whole(extent_of(axis)) for axis in stage.reduced}
                require(self.bodies[stage], moving, stage in loose)
        return {tensor: region for tensor, region in regions.items() if tensor in wanted}

    def _check(self, stage: Stage, readers: list[Stage]) -> None:
        if (loop := self._schedule.placements[stage]) is None:
            return
        if loop.stage not in self._schedule.placements:
            raise ScheduleError(f"{stage.name} is computed in a loop of {loop.stage.name}, which is inlined")
        for reader in readers:
            if reader is not loop.stage and not self.is_inside(reader, loop):
                raise ScheduleError(f"{stage.name} is computed in {loop.name}, but {reader.name} reads it outside that")


def _guarded_tensors(formula: Expr) -> Iterator[Tensor]:
    sides = [side for node in walk(formula) if isinstance(node, Guard) for side in node.children]
    return (node.tensor for node in walk(*sides) if isinstance(node, Read))
