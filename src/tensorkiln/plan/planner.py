"""Gives every buffer of every kernel a place, and lists the calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Size, Symbol, highest, lowest, round_up, typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.layout import Layout
from tensorkiln.plan.arena import Allocation, arrange
from tensorkiln.plan.kernels import CompiledGroup, Operand, Routine
from tensorkiln.plan.plan import Call, Check, Dimension, Location, Plan, Port, Requirement, Space
from tensorkiln.plan.slots import Slots
from tensorkiln.plan.weights import ALIGNMENT, WeightPool

Place = Location | Allocation
"""An allocation gets its location once all lifetimes are known."""


@dataclass(frozen=True)
class _Step:
    routine: Routine
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Planned:
    plan: Plan
    step_groups: tuple[CompiledGroup, ...]
    """The group that each step belongs to."""
    allocations: Mapping[Allocation, int]
    """What is in the arena, each with the slot of its offset."""


def make_plan(graph: Graph, groups: Sequence[CompiledGroup], in_place: bool) -> Planned:
    planner = _Planner(graph, groups, in_place)
    for compiled in groups:
        planner.add(compiled)
    return planner.finish()


class _Planner:
    def __init__(self, graph: Graph, groups: Sequence[CompiledGroup], in_place: bool) -> None:
        self._graph, self._in_place = graph, in_place
        self._weights = WeightPool()
        self._places: dict[Value, Place] = {x: Location(Space.INPUT, n) for n, x in enumerate(graph.inputs.values())}
        self._places |= {x: Location(Space.OUTPUT, n) for n, x in enumerate(graph.outputs.values())}
        self._last_reader = {value: compiled for compiled in groups for value in compiled.group.inputs}
        self._allocations: list[Allocation] = []
        self._setup: list[_Step] = []
        self._steps: list[_Step] = []
        self._step_groups: list[CompiledGroup] = []
        self._derived_bytes = 0

    def add(self, compiled: CompiledGroup) -> None:
        places = {operand: self._place_of(value, operand) for operand, value in compiled.arguments.items()}
        for routine in compiled.kernel.routines:
            places[routine.writes] = self._destination(compiled, routine)
            step = _Step(routine, tuple(places[operand] for operand in (*routine.reads, routine.writes)))
            if routine.runs_once:
                self._setup.append(step)
                continue
            for place in step.places:
                if isinstance(place, Allocation):
                    place.last_step = len(self._steps)
            self._steps.append(step)
            self._step_groups.append(compiled)

    def _place_of(self, value: Value, operand: Operand) -> Place:
        if value.data is None:
            return self._places[value]
        assert operand.layout
        write = partial(_pack, value.data, operand.layout)
        return Location(Space.WEIGHTS, self._weights.add((value, operand.layout), highest(operand.bytes), write))

    def _destination(self, compiled: CompiledGroup, routine: Routine) -> Place:
        if routine.runs_once:
            start = self._derived_bytes
            self._derived_bytes += highest(round_up(routine.writes.bytes, ALIGNMENT))
            return Location(Space.DERIVED, start)
        if routine is not compiled.kernel.routines[-1]:
            return self._allocate(routine.writes.bytes)
        output = compiled.group.output
        if output not in self._places:
            self._places[output] = self._overwritable(compiled, routine) or self._allocate(output.type.bytes)
        return self._places[output]

    def _allocate(self, size: Size) -> Allocation:
        self._allocations.append(Allocation(size, len(self._steps), len(self._steps)))
        return self._allocations[-1]

    def _overwritable(self, compiled: CompiledGroup, routine: Routine) -> Allocation | None:
        """An input that dies here. Writing over it saves its memory, and finds its lines in cache."""
        for operand, value in compiled.arguments.items() if self._in_place else ():
            place = self._places.get(value)
            dies = self._last_reader[value] is compiled and self._graph.results not in value.users
            fits = operand in routine.may_overwrite and operand.bytes == compiled.group.output.type.bytes
            if isinstance(place, Allocation) and dies and fits:
                return place
        return None

    def finish(self) -> Planned:
        graph, slots = self._graph, Slots(self._graph.dimensions)
        for passed, _ in graph.checks:
            flag = self._places[passed]
            assert isinstance(flag, Allocation)
            flag.last_step = len(self._steps)
        offsets, arena_bytes = slots.offsets(arrange(self._allocations))

        def locate(place: Place) -> Location:
            return Location(Space.ARENA, offsets[place]) if isinstance(place, Allocation) else place

        def call(step: _Step) -> Call:
            routine = step.routine
            sizes = tuple(map(slots.of, routine.sizes))
            return Call(routine.symbol, tuple(map(locate, step.places)), sizes, slots.of(routine.tasks))

        def port(name: str, value: Value) -> Port:
            slots.of(value.type.bytes)  # So that prepare refuses a tensor whose size overflows.
            shape = tuple(
                size if isinstance(size, int) else size.name if isinstance(size, Symbol) else str(size)
                for size in value.shape
            )
            return Port(name, value.dtype, shape, tuple(map(slots.of, value.shape)))

        plan = Plan(
            dimensions=tuple(Dimension(d.name, lowest(d), highest(d), typical(d)) for d in graph.dimensions),
            sizes=slots.program,
            requirements=tuple(Requirement(slots.of(r.margin), r.message) for r in graph.requirements.values()),
            inputs=tuple(port(name, value) for name, value in graph.inputs.items()),
            outputs=tuple(port(name, value) for name, value in graph.outputs.items()),
            setup=tuple(map(call, self._setup)),
            steps=tuple(map(call, self._steps)),
            checks=tuple(Check(locate(self._places[passed]), message) for passed, message in graph.checks),
            arena_bytes=arena_bytes,
            scratch_bytes=slots.largest(slots.of(step.routine.scratch_bytes) for step in self._steps),
            derived_bytes=self._derived_bytes,
            weights=self._weights,
        )
        return Planned(plan, tuple(self._step_groups), offsets)


def _pack(data: Array, layout: Layout, into: Array) -> None:
    layout.pack(data, into.view(data.dtype))
