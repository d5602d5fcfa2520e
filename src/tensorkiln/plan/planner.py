"""Gives every buffer of every kernel a place, and lists the calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Size, highest, lowest, round_up, typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.statements import Buffer, Function, Store, loads_in, statements_in
from tensorkiln.lower.groups import LoweredGroup
from tensorkiln.plan.arena import Allocation, arrange
from tensorkiln.plan.plan import Call, Check, Dimension, Location, Plan, Port, Requirement, Space
from tensorkiln.plan.slots import Slots
from tensorkiln.plan.weights import ALIGNMENT, WeightPool

Place = Location | Allocation
"""An allocation gets its location once all lifetimes are known."""


@dataclass(frozen=True)
class _Step:
    function: Function
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Planned:
    plan: Plan
    step_groups: tuple[LoweredGroup, ...]
    """The group that each step belongs to."""
    allocations: Mapping[Allocation, int]
    """What is in the arena, each with the slot of its offset."""


def make_plan(graph: Graph, groups: Sequence[LoweredGroup], symbols: Mapping[Function, str], in_place: bool) -> Planned:
    """`symbols` has the C name of each function."""
    planner = _Planner(graph, groups, in_place)
    for lowered in groups:
        planner.add(lowered)
    return planner.finish(symbols)


class _Planner:
    def __init__(self, graph: Graph, groups: Sequence[LoweredGroup], in_place: bool) -> None:
        self._graph, self._in_place = graph, in_place
        self._weights = WeightPool()
        self._places: dict[Value, Place] = {x: Location(Space.INPUT, n) for n, x in enumerate(graph.inputs.values())}
        self._places |= {x: Location(Space.OUTPUT, n) for n, x in enumerate(graph.outputs.values())}
        self._last_reader = {value: lowered for lowered in groups for value in lowered.group.inputs}
        self._allocations: list[Allocation] = []
        self._setup: list[_Step] = []
        self._steps: list[_Step] = []
        self._step_groups: list[LoweredGroup] = []
        self._derived_bytes = 0

    def add(self, lowered: LoweredGroup) -> None:
        kernel, arguments = lowered.scheduled.kernel, lowered.arguments
        places: dict[Buffer, Place] = {}
        for function in kernel.functions:
            *read, written = function.buffers
            for buffer in filter(arguments.__contains__, read):
                places[buffer] = self._place_of(arguments[buffer], kernel.layouts[buffer], buffer)
            is_last = function is kernel.functions[-1]
            if not is_last and self._runs_once(function, [places[buffer] for buffer in read]):
                places[written] = Location(Space.DERIVED, self._derived_bytes)
                self._derived_bytes += highest(round_up(written.size * written.dtype.bytes, ALIGNMENT))
                self._setup.append(_Step(function, tuple(places[buffer] for buffer in function.buffers)))
                continue
            if is_last:
                output = lowered.group.output
                if output not in self._places:
                    self._places[output] = self._overwritable(lowered, function) or self._allocate(output.type.bytes)
                places[written] = self._places[output]
            else:
                places[written] = self._allocate(written.size * written.dtype.bytes + ALIGNMENT * written.is_padded)
            for place in map(places.__getitem__, function.buffers):
                if isinstance(place, Allocation):
                    place.last_step = len(self._steps)
            self._steps.append(_Step(function, tuple(places[buffer] for buffer in function.buffers)))
            self._step_groups.append(lowered)

    def _place_of(self, value: Value, layout: Layout, buffer: Buffer) -> Place:
        if value.data is None:
            return self._places[value]
        size = highest(buffer.size) * buffer.dtype.bytes
        return Location(Space.WEIGHTS, self._weights.add((value, layout), size, partial(_pack, value.data, layout)))

    def _runs_once(self, function: Function, sources: Sequence[Place]) -> bool:
        """Whether a temporary depends on the weights alone, so that opening the model can compute it."""
        is_fixed = not function.sizes and function.scratch_bytes == 0 and isinstance(function.buffers[-1].size, int)
        return is_fixed and all(isinstance(p, Location) and p.space in (Space.WEIGHTS, Space.DERIVED) for p in sources)

    def _allocate(self, size: Size) -> Allocation:
        self._allocations.append(Allocation(size, len(self._steps), len(self._steps)))
        return self._allocations[-1]

    def _overwritable(self, lowered: LoweredGroup, function: Function) -> Allocation | None:
        """An input that dies here, and is only ever read at the element being written. Its lines are then in cache."""
        output = lowered.group.output
        for buffer, value in lowered.arguments.items() if self._in_place else ():
            place = self._places.get(value)
            dies = self._last_reader[value] is lowered and self._graph.results not in value.users
            fits = value.type.bytes == output.type.bytes and value.dtype.bytes == output.dtype.bytes
            if isinstance(place, Allocation) and dies and fits and _reads_only_where_it_writes(function, buffer):
                return place
        return None

    def finish(self, symbols: Mapping[Function, str]) -> Planned:
        graph, slots = self._graph, Slots(self._graph.dimensions)
        for passed, _ in graph.checks:
            flag = self._places[passed]
            assert isinstance(flag, Allocation)
            flag.last_step = len(self._steps)
        offsets, arena_bytes = slots.offsets(arrange(self._allocations))

        def locate(place: Place) -> Location:
            return Location(Space.ARENA, offsets[place]) if isinstance(place, Allocation) else place

        def call(step: _Step) -> Call:
            function = step.function
            sizes = tuple(map(slots.of, function.sizes))
            return Call(symbols[function], tuple(map(locate, step.places)), sizes, slots.of(function.tasks))

        def port(name: str, value: Value) -> Port:
            slots.of(value.type.bytes)  # So that prepare refuses a tensor whose size overflows.
            shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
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
            scratch_bytes=slots.largest(slots.of(step.function.scratch_bytes) for step in self._steps),
            derived_bytes=self._derived_bytes,
            weights=self._weights,
        )
        return Planned(plan, tuple(self._step_groups), offsets)


def _pack(data: Array, layout: Layout, into: Array) -> None:
    layout.pack(data, into.view(data.dtype))


def _reads_only_where_it_writes(function: Function, buffer: Buffer) -> bool:
    written = function.buffers[-1]
    for store in statements_in(function.body):
        for load in loads_in(store.value) if isinstance(store, Store) else ():
            assert isinstance(store, Store)
            if load.buffer is written or (
                load.buffer is buffer and (store.buffer, store.offset) != (written, load.offset)
            ):
                return False
    return True
