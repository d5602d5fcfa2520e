"""From compiled groups to the tables that the runtime walks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, Symbol, highest, lowest, symbols_of, typical
from tensorkiln.core.verifying import is_verifying
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.primitives.control import Branch
from tensorkiln.ops.primitives.reindex import Reindex
from tensorkiln.ops.primitives.state import StatePair
from tensorkiln.plan.arena import Allocation, arrange
from tensorkiln.plan.capacity import Capacities
from tensorkiln.plan.constants import Constants
from tensorkiln.plan.kernels import CompiledGroup
from tensorkiln.plan.ordering import least_live_order
from tensorkiln.plan.pending import PendingAction, PendingSubgraph, Place, Step
from tensorkiln.plan.plan import (
    NOWHERE,
    Call,
    Dimension,
    HostSide,
    Location,
    Plan,
    Port,
    Requirement,
    Space,
    State,
    Subgraph,
)
from tensorkiln.plan.sequence import Sequencer
from tensorkiln.plan.sizes import Slot
from tensorkiln.plan.slots import Slots
from tensorkiln.plan.verify import verify
from tensorkiln.plan.weights import ALIGNMENT, WeightPool

_FIRST_CAPACITY = 8
"""What a caller is told to start with. It is small because a tensor may be the product of several."""
_PROVIDERS_ALIGNMENT = 256
"""What CUDA gives every allocation, and so what its libraries assume of a tensor."""


@dataclass(frozen=True)
class Planned:
    """A plan, with what its tables were made from."""

    plan: Plan
    setup: Sequence[Step]
    steps: Sequence[Step]
    actions: Sequence[PendingAction]
    allocations: Mapping[Allocation, Slot]
    """What is in the arena, each with the slot of its offset."""
    symbols: tuple[Symbol, ...]
    """What the size program's dimensions stand for: the plan's dimensions, then the unknowns."""
    formulas: Mapping[Slot, Size]
    """What the slots compute, but for the arena's offsets."""
    subgraphs: Sequence[PendingSubgraph] = ()
    ports: Mapping[Location, Allocation] = field(default_factory=dict)
    """The inputs and outputs that have room in the arena."""

    @cached_property
    def step_groups(self) -> tuple[CompiledGroup, ...]:
        """The group that each step belongs to."""
        return tuple(step.group for step in self.steps)


def make_plan(
    graph: Graph,
    groups: Sequence[CompiledGroup],
    in_place: bool,
    pairs: Sequence[StatePair] = (),
    weights: WeightPool | None = None,
    widenings: Sequence[Group] = (),
    least_memory: bool = False,
    is_split: bool = False,
) -> Planned:
    """Plans that are given the same `weights` store each one once, if they read it in the same layout.

    With the `widening_groups`, which `groups` must hold compiled, large float32 weights are stored as float16.
    For the `least_memory`, nothing is derived from the weights, the kernels may change their order, and the arena has
    room for the inputs and outputs. A plan for a GPU `is_split` if the host has a part in it.
    """
    capacities = Capacities(graph)
    symbols = (*graph.dimensions, *capacities.dimensions, *capacities.unknowns)
    if len({symbol.name for symbol in symbols}) < len(symbols):
        raise ModelError(f"rename the model's dimensions, which clash with these: {symbols[len(graph.dimensions) :]}")
    slots = Slots(symbols)
    is_reordered = least_memory and not symbols and len([*graph.family()]) == 1
    groups = least_live_order(graph, groups) if is_reordered else groups
    weights = weights or WeightPool()
    compiled = {each.group.output: each for each in groups}
    constants = Constants(weights, [compiled[group.output] for group in widenings], derives=not least_memory)
    sequence = Sequencer(groups, capacities, slots, in_place, constants, is_split)
    sequence.add_model(graph, {pair.output for pair in pairs if not pair.growth}, is_reordered)
    ports = _port_allocations(graph, pairs, sequence) if least_memory and not symbols else {}
    arrangement = arrange([x for x in (*sequence.allocations, *ports.values()) if not x.on_host], thorough=least_memory)
    offsets, arena_bytes = slots.offsets(arrangement, _PROVIDERS_ALIGNMENT if sequence.subgraphs else ALIGNMENT)

    def locate(place: Place | None) -> Location:
        if isinstance(place, Allocation):
            return Location(Space.ARENA, offsets[place], place.on_host)
        return place or NOWHERE

    def subgraph(pending: PendingSubgraph) -> Subgraph:
        op, buffers = pending.op, tuple(map(locate, (*pending.operands, *pending.results)))
        sizes, result_bytes = tuple(map(slots.of, op.arguments)), slots.of(sum(type.bytes for type in op.types))
        return Subgraph(op.provider, op.code, pending.offset, buffers, sizes, result_bytes)

    host = None
    if is_split:
        host_offsets, host_bytes = slots.offsets(arrange([each for each in sequence.allocations if each.on_host]))
        offsets |= host_offsets
        start = weights.add("the host's", constants.host_weights.size, constants.host_weights.write_into)
        host = HostSide(host_bytes, start, tuple(map(subgraph, sequence.subgraphs)))
    with_scratch = [step for step in sequence.steps if step.group.group.on_host == is_split]

    def call(step: Step) -> Call:
        sizes = tuple(map(slots.of, step.routine.sizes))
        return Call(step.routine.symbol, tuple(map(locate, step.places)), sizes, slots.of(step.routine.tasks))

    def port(name: str, value: Value) -> Port:
        shape = tuple(s if isinstance(s, int) else s.name if isinstance(s, Symbol) else str(s) for s in value.shape)
        reserved = tuple(slots.of(capacities.reserved(size)) for size in value.shape)
        return Port(name, value.dtype, shape, tuple(map(slots.of, value.shape)), reserved)

    def state(pair: StatePair) -> State:
        numbers = list(graph.inputs).index(pair.input), list(graph.outputs).index(pair.output)
        if not (grown := pair.growth):
            return State(*numbers)
        before, room = slots.number_of(grown.before), slots.number_of(grown.room)
        return State(*numbers, grown.axis, before, room, slots.of(grown.after), str(grown.after))

    given = set(graph.dimensions)
    plan = Plan(
        dimensions=(
            *(Dimension(d.name, lowest(d), highest(d), typical(d)) for d in graph.dimensions),
            *(Dimension(d.name, lowest(d), highest(d), _FIRST_CAPACITY, True) for d in capacities.dimensions),
        ),
        sizes=slots.program,
        requirements=tuple(
            Requirement(slots.of(margin), message)
            for margin, message in graph.requirements.items()
            if symbols_of(margin) <= given
        ),
        inputs=tuple(port(name, value) for name, value in graph.inputs.items()),
        outputs=tuple(port(name, value) for name, value in graph.outputs.items()),
        setup=tuple(map(call, constants.setup)),
        steps=tuple(map(call, sequence.steps)),
        actions=tuple(
            replace(p.action, source=locate(p.source), destination=locate(p.destination), counter=locate(p.counter))
            for p in sequence.actions
        ),
        arena_bytes=arena_bytes,
        scratch_bytes=slots.largest(slots.of(capacities.reserved(s.routine.scratch_bytes)) for s in with_scratch),
        derived_bytes=constants.derived_bytes,
        weights=weights,
        unknown_count=len(capacities.unknowns),
        states=tuple(map(state, pairs)),
        conditional_inputs=tuple(_conditional_inputs(graph)),
        port_offsets=tuple((place, slots.program.instructions[offsets[room]].a) for place, room in ports.items()),
        host=host,
    )
    steps, actions, subgraphs = sequence.steps, sequence.actions, sequence.subgraphs
    planned = Planned(plan, constants.setup, steps, actions, offsets, symbols, slots.formulas, subgraphs, ports)
    if is_verifying():
        verify(planned)
    return planned


def _port_allocations(graph: Graph, pairs: Sequence[StatePair], sequence: Sequencer) -> dict[Location, Allocation]:
    """An input is live until its last use, and an output from its first. A state must outlast the run."""
    end, allocations = len(sequence.steps), {}
    for number, (name, value) in enumerate(graph.inputs.items()):
        if all(name != pair.input for pair in pairs):
            _, last = sequence.uses.get(place := Location(Space.INPUT, number), (0, 0))
            allocations[place] = Allocation(value.type.bytes, 0, last)
    for number, (name, value) in enumerate(graph.outputs.items()):
        if all(name != pair.output for pair in pairs):
            first, _ = sequence.uses.get(place := Location(Space.OUTPUT, number), (0, 0))
            allocations[place] = Allocation(value.type.bytes, first, end)
    return allocations


def _conditional_inputs(graph: Graph) -> Iterator[tuple[int, int, bool]]:
    numbers = {value: number for number, value in enumerate(graph.inputs.values())}
    for value, number in numbers.items():
        uses = {use for user in value.users for use in _conditions_of_reading(value, user)}
        if len(uses) == 1 and (use := uses.pop()) and use[0] in numbers:
            yield number, numbers[use[0]], use[1]


def _conditions_of_reading(value: Value, user: Value) -> Iterator[tuple[Value, bool] | None]:
    """For each time that it is the user's operand: a flag and its value, or None if it is always read."""
    if not isinstance(user.op, Branch) or value is user.operands[0]:
        yield None
        return
    flag, *operands = user.operands
    if isinstance(flag.op, Reindex) and flag.operands[0].type.elements == 1:
        (flag,) = flag.operands
    yield from ((flag, place < len(user.op.then.inputs)) for place, x in enumerate(operands) if x is value)
