"""The invariants of a plan. Lifetimes are found anew from the uses, so that a fault in the planner's own shows."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.core.symbolic import Size, Substitution, at_most, highest, lowest, typical
from tensorkiln.core.verifying import blaming
from tensorkiln.graph.graph import Value
from tensorkiln.plan.arena import Allocation
from tensorkiln.plan.pending import Place, Step
from tensorkiln.plan.plan import NOWHERE, Call, Location, Plan, Space, Verb
from tensorkiln.plan.sizes import Opcode, Slot
from tensorkiln.plan.weights import ALIGNMENT

if TYPE_CHECKING:
    from tensorkiln.plan.planner import Planned

_JUMPS = (Verb.JUMP, Verb.JUMP_UNLESS)


@dataclass(frozen=True)
class _Event:
    """A step or an action, by what it does to memory."""

    name: str
    reads: Sequence[Place]
    writes: Sequence[Place]
    action: int = -1
    """The number of the action that it is, or is a part of."""


def verify(planned: Planned) -> None:
    """Raises AssertionError, naming the step or action at fault."""
    with blaming("in the plan"):
        _check_slots(planned.plan)
        _check_actions(planned)
        _check_calls(planned, "setup step", planned.plan.setup, planned.setup, {Space.DERIVED})
        _check_calls(planned, "step", planned.plan.steps, planned.steps, {Space.ARENA, Space.OUTPUT})
        events = list(_events(planned))
        _check_written_before_read(planned, events)
        _check_values_survive(planned.steps)
        lifetimes = _lifetimes(planned, events)
        for sizes in _sample_sizes(planned):
            with blaming(f"at the sizes {dict(zip(planned.symbols, sizes, strict=True))}"):
                for on_host in {allocation.on_host for allocation in lifetimes}:
                    own = {each: lifetime for each, lifetime in lifetimes.items() if each.on_host == on_host}
                    _check_arena(planned, events, own, sizes, on_host)


def _check_slots(plan: Plan) -> None:
    for slot, (opcode, a, b) in enumerate(plan.sizes.instructions):
        if opcode == Opcode.DIMENSION:
            assert 0 <= a < len(plan.dimensions) + plan.unknown_count, f"slot {slot} reads dimension {a}, which is none"
        elif opcode != Opcode.CONSTANT:
            assert 0 <= a < slot and 0 <= b < slot, f"slot {slot} reads one that is not computed yet"
    _check_range(plan, plan.arena_bytes, plan.scratch_bytes, *(each.slot for each in plan.requirements))
    _check_range(plan, *(state.new_length for state in plan.states))
    for port in (*plan.inputs, *plan.outputs):
        _check_range(plan, *port.slots, *port.reserved or ())


def _check_range(plan: Plan, *slots: Slot) -> None:
    for slot in slots:
        assert 0 <= slot < len(plan.sizes.instructions), f"there is no slot {slot}"


def _check_actions(planned: Planned) -> None:
    plan, steps_run = planned.plan, 0
    for number, (action, pending) in enumerate(zip(plan.actions, planned.actions, strict=True)):
        with blaming(f"action {number} ({action.verb.name})"):
            if action.verb == Verb.RUN:
                assert steps_run == action.a <= action.b, f"it starts at step {action.a}, and the next is {steps_run}"
                assert len({call.on_host for call in plan.steps[action.a : action.b]}) < 2, "it runs on both sides"
                steps_run = action.b
            elif action.verb == Verb.OFFLOAD:
                assert 0 <= action.a < len(planned.subgraphs), f"there is no subgraph {action.a}"
            elif action.verb in _JUMPS:
                assert 0 <= action.a <= len(plan.actions), f"there is no action {action.a} to jump to"
            else:
                _check_range(plan, action.a, action.b)
            assert -1 <= action.capacity < len(plan.dimensions), f"there is no dimension {action.capacity}"
            is_unknown = 0 <= action.unknown - len(plan.dimensions) < plan.unknown_count
            assert is_unknown or action.verb != Verb.MEASURE, f"there is no unknown {action.unknown}"
            decider = pending.counter or (pending.source if pending.destination is None else None)
            assert not decider or decider.on_host == bool(plan.host), "what it decides by is on the other side"
            for location, place in (
                (action.source, pending.source),
                (action.destination, pending.destination),
                (action.counter, pending.counter),
            ):
                _check_location(planned, location, place or NOWHERE, 0)
    assert steps_run == len(plan.steps), f"the actions run {steps_run} steps of {len(plan.steps)}"


def _check_calls(
    planned: Planned, kind: str, calls: Sequence[Call], steps: Sequence[Step], writable: set[Space]
) -> None:
    assert len(calls) == len(steps), f"{len(steps)} {kind}s have {len(calls)} calls"
    for number, (call, step) in enumerate(zip(calls, steps, strict=True)):
        with blaming(f"{kind} {number} ({call.function})"):
            _check_call(planned, call, step)
            assert call.buffers[-1].space in writable, f"it writes to {call.buffers[-1]}"


def _check_call(planned: Planned, call: Call, step: Step) -> None:
    operands, sizes = (*step.routine.reads, step.routine.writes), step.routine.sizes
    assert len(call.buffers) == len(operands), f"it takes {len(operands)} buffers, and is given {len(call.buffers)}"
    assert len(call.sizes) == len(sizes), f"it takes {len(sizes)} sizes, and is given {len(call.sizes)}"
    _check_range(planned.plan, call.tasks, *call.sizes)
    for location, place, operand in zip(call.buffers, step.places, operands, strict=True):
        _check_location(planned, location, place, operand.bytes)
        assert location.on_host == step.group.group.on_host, f"{location} is on the other side"


def _check_location(planned: Planned, location: Location, place: Place, size: Size) -> None:
    plan = planned.plan
    if isinstance(place, Allocation):
        _check_range(plan, location.index)
        assert not at_most(place.bytes + 1, size), f"a buffer of {size} bytes has an allocation of {place.bytes}"
        place = Location(Space.ARENA, planned.allocations[place], place.on_host)
    elif location.space in (Space.WEIGHTS, Space.DERIVED):
        room = plan.derived_bytes if location.space == Space.DERIVED else plan.weights.size - ALIGNMENT
        room -= plan.host.weights_offset if plan.host and location.on_host else 0
        assert 0 <= location.index <= room - highest(size), f"{size} bytes at {location} do not fit in its {room}"
        assert location.index % ALIGNMENT == 0, f"{location} is not aligned"
    else:
        ports = plan.inputs if location.space == Space.INPUT else plan.outputs
        assert 0 <= location.index < len(ports), f"there is no {location}"
    assert location == place, f"it is given {location} for {place}"


def _events(planned: Planned) -> Iterator[_Event]:
    """In the order of the tables, so with both sides of a branch, and one pass of a loop."""
    for number, step in enumerate(planned.setup):
        yield _Event(f"setup step {number}", step.places[:-1], step.places[-1:])
    yield _Event("the caller", (), [Location(Space.INPUT, number) for number in range(len(planned.plan.inputs))])
    for number, (action, pending) in enumerate(zip(planned.plan.actions, planned.actions, strict=True)):
        reads, writes = [*filter(None, (pending.source, pending.counter))], [*filter(None, [pending.destination])]
        if action.verb == Verb.OFFLOAD:
            reads, writes = [*planned.subgraphs[action.a].operands], [*planned.subgraphs[action.a].results]
        yield _Event(f"action {number}", reads, writes, number)
        for n in range(action.a, action.b) if action.verb == Verb.RUN else ():
            yield _Event(f"step {n}", planned.steps[n].places[:-1], planned.steps[n].places[-1:], number)
    outputs = [Location(Space.OUTPUT, number) for number in range(len(planned.plan.outputs))]
    yield _Event("the caller", outputs, (), len(planned.actions))


def _check_written_before_read(planned: Planned, events: Sequence[_Event]) -> None:
    """On every path. A jump back only adds to what is written, so one sweep forwards is enough."""
    actions = planned.plan.actions
    # What a loop collects is empty until its first pass, and so complete.
    written: set[Place | None] = {each.destination for each in planned.actions if each.action.verb == Verb.APPEND}
    at_target: dict[int, set[Place | None]] = {}
    falls_through = True
    for event in events:
        if (jumped := at_target.pop(event.action, None)) is not None:
            written = written & jumped if falls_through else jumped
        for number, place in enumerate(event.reads):
            is_weight = isinstance(place, Location) and place.space == Space.WEIGHTS
            assert is_weight or place in written, f"{event.name} reads its buffer {number} before it is written"
        written.update(event.writes)
        action = actions[event.action] if 0 <= event.action < len(actions) else None
        falls_through = not (action and action.verb == Verb.JUMP)
        if action and action.verb in _JUMPS and action.a > event.action:
            at_target[action.a] = written & at_target.get(action.a, written)


def _check_values_survive(steps: Sequence[Step]) -> None:
    """An update in place gives one allocation several values in turn. No step may read one that is gone."""
    held: dict[Place, Value] = {}
    computed: set[tuple[Value, bool]] = set()
    for number, step in enumerate(steps):
        group = step.group.group
        for place, operand in zip(step.places, step.routine.reads, strict=False):
            value = None if operand.input_number is None else group.inputs[operand.input_number]
            if (value, group.on_host) in computed:
                assert held.get(place) is value, f"step {number} reads {value}, which has been overwritten"
        # Of a kernel's specialisations only one runs, so its inputs last until the last of them.
        if step.routine is step.group.kernel.routines[-1]:
            held[step.places[-1]] = group.output
            computed.add((group.output, group.on_host))


def _lifetimes(planned: Planned, events: Sequence[_Event]) -> dict[Allocation, tuple[int, int]]:
    """The first and the last event at which each allocation is live, in the order of the first."""
    actions = planned.plan.actions
    # A collection is first written at the end of a pass, and must then outlast the whole of the next.
    collections = defaultdict(list)
    for number, pending in enumerate(planned.actions):
        if pending.action.verb == Verb.APPEND:
            end = next(action for action in actions[number:] if action.verb == Verb.JUMP)
            collections[end.a].append(pending.destination)
    lifetimes: dict[Allocation, tuple[int, int]] = {}
    starts: dict[int, int] = {}
    for now, event in enumerate(events):
        starts.setdefault(event.action, now)
        used = [*event.reads, *event.writes, *collections.get(event.action, ())]
        if 0 <= event.action < len(actions) and actions[event.action].verb in _JUMPS:
            top = starts.get(actions[event.action].a, now)  # What enters a loop is needed by its next pass too.
            used += [allocation for allocation, (first, last) in lifetimes.items() if first <= top <= last]
        for place in (planned.ports.get(each, each) if isinstance(each, Location) else each for each in used):
            if isinstance(place, Allocation):
                lifetimes[place] = lifetimes.get(place, (now, now))[0], now
    return lifetimes


def _sample_sizes(planned: Planned) -> set[tuple[int, ...]]:
    """The least, the typical, and two sets that are far from those, at which other buffers are the large ones."""
    usual = [typical(symbol) for symbol in planned.symbols]
    skewed = ([size * 5 + 3 if n % 2 == odd else size // 3 for n, size in enumerate(usual)] for odd in (0, 1))
    return {
        tuple(min(max(size, lowest(x)), highest(x)) for size, x in zip(sizes, planned.symbols, strict=True))
        for sizes in ([0] * len(usual), usual, *skewed)
    }


def _check_arena(
    planned: Planned,
    events: Sequence[_Event],
    lifetimes: dict[Allocation, tuple[int, int]],
    sizes: Sequence[int],
    on_host: bool,
) -> None:
    plan, size_of = planned.plan, Substitution(dict(zip(planned.symbols, sizes, strict=True)))
    slots = plan.sizes.evaluate(list(sizes))
    room = slots[plan.host.arena_bytes if plan.host and on_host else plan.arena_bytes]
    # Disjoint byte ranges in rising order, each with the lifetime of the latest allocation that had it.
    placed: list[tuple[int, int, int, int]] = []
    for allocation, (first, last) in lifetimes.items():
        start = slots[planned.allocations[allocation]]
        if (end := start + highest(size_of(allocation.bytes))) <= start:
            continue
        name = events[first].name
        assert start >= 0 and end <= room, f"the result of {name} ends at byte {end} of an arena of {room}"
        assert start % ALIGNMENT == 0, f"the result of {name} is not aligned"
        low, high = bisect_left(placed, start + 1, key=lambda each: each[1]), bisect_left(placed, (end,))
        for _, _, born, dies in placed[low:high]:
            assert dies < first, (
                f"the result of {name} overlaps that of {events[born].name}, which {events[dies].name} needs"
            )
        placed[low:high] = [(start, end, first, last)]
