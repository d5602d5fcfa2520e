"""Plans as text. Sizes are formulas, and beside each that varies is its value at the typical dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorkiln.core.symbolic import Size, typical
from tensorkiln.plan.arena import Allocation
from tensorkiln.plan.pending import PendingAction, Place, Step
from tensorkiln.plan.plan import Location, Port, Space, Verb
from tensorkiln.plan.planner import Planned


def format_plan(planned: Planned) -> str:
    return _Printer(planned).text()


class _Printer:
    def __init__(self, planned: Planned) -> None:
        self._planned, self._plan = planned, planned.plan
        self._slots = planned.plan.sizes.evaluate([typical(symbol) for symbol in planned.symbols])
        by_birth = sorted(planned.allocations, key=lambda allocation: allocation.first_step)
        self._names = {
            allocation: f"{'h' if allocation.on_host else 't'}{number}" for number, allocation in enumerate(by_birth)
        }

    def text(self) -> str:
        planned, plan = self._planned, self._plan
        sections: dict[str, Iterable[str]] = {
            "dimensions": (f"{x}: from {x.low} to {x.high}, typically {typical(x)}" for x in planned.symbols),
            "requirements": (f"{planned.formulas[each.slot]} >= 0" for each in plan.requirements),
            "inputs": map(_port, plan.inputs),
            "outputs": map(_port, plan.outputs),
            "state": (f"{plan.outputs[x.output].name!a} replaces {plan.inputs[x.input].name!a}" for x in plan.states),
            "memory, at the typical dimensions": self._memory(),
            "arena: where each intermediate buffer lies, at the typical dimensions": map(self._allocation, self._names),
            "setup: the calls that opening the model makes": self._steps(planned.setup),
            "steps: the calls of a run, each finished before the next starts": self._steps(planned.steps),
            "actions: what a run does": (f"{n}: {self._action(each)}" for n, each in enumerate(planned.actions)),
        }
        bodies = {title: "".join(f"  {line}\n" for line in lines) for title, lines in sections.items()}
        return "\n".join(f"{title}\n{body}" for title, body in bodies.items() if body)

    def _memory(self) -> Iterator[str]:
        yield f"weights: {self._plan.weights.size} bytes"
        yield f"derived: {self._plan.derived_bytes} bytes, which the setup makes from the weights"
        yield f"arena: {self._slots[self._plan.arena_bytes]} bytes"
        if self._plan.host:
            yield f"the host's arena, whose buffers are named with h: {self._slots[self._plan.host.arena_bytes]} bytes"
        yield f"scratch: {self._slots[self._plan.scratch_bytes]} bytes for each thread"

    def _allocation(self, allocation: Allocation) -> str:
        where = f"{_counted(allocation.bytes, 'byte')} at offset {self._slots[self._planned.allocations[allocation]]}"
        return f"{self._names[allocation]}: {where}, live from step {allocation.first_step} to {allocation.last_step}"

    def _steps(self, steps: Iterable[Step]) -> Iterator[str]:
        for number, step in enumerate(steps):
            routine, (*reads, written) = step.routine, map(self._place, step.places)
            yield f"{number}: {written} = {routine.symbol}({', '.join([*reads, *map(str, routine.sizes)])})"
            threads = f" of {routine.threads} threads" if routine.threads else ""
            operators = ", ".join(member.op.name for member in step.group.group.members)
            yield f"{' ' * len(str(number))}  {_counted(routine.tasks, 'task')}{threads} for {operators}"

    def _place(self, place: Place | None) -> str:
        match place:
            case Allocation():
                return self._names[place]
            case Location(Space.INPUT, number):
                return ascii(self._plan.inputs[number].name)
            case Location(Space.OUTPUT, number):
                return ascii(self._plan.outputs[number].name)
        return f"{'host ' * place.on_host}{place.space.name.lower()}+{place.index}" if place else ""

    def _action(self, pending: PendingAction) -> str:
        action, formulas = pending.action, self._planned.formulas
        source, destination, counter = map(self._place, (pending.source, pending.destination, pending.counter))
        match action.verb:
            case Verb.RUN:
                return f"run step {action.a}" if action.b == action.a + 1 else f"run steps {action.a} to {action.b - 1}"
            case Verb.CHECK:
                return f"fail unless {source}: {action.message!a}"
            case Verb.REQUIRE:
                return f"fail unless {formulas[action.a]} >= 0: {action.message!a}"
            case Verb.MEASURE:
                return f"read the size {self._planned.symbols[action.unknown]} from {source}"
            case Verb.RESERVE:
                return f"stop for more {self._planned.symbols[action.capacity]} if {formulas[action.a]} is beyond it"
            case Verb.JUMP:
                return f"jump to action {action.a}"
            case Verb.JUMP_UNLESS:
                return f"jump to action {action.a} unless {source}"
            case Verb.COPY:
                return f"copy {_counted(formulas[action.a], 'byte')} from {source} to {destination}"
            case Verb.APPEND:
                return f"append {_counted(formulas[action.a], 'byte')} from {source} to {destination} at {counter}"
            case Verb.OFFLOAD:
                subgraph = self._planned.subgraphs[action.a]
                operands, results = (", ".join(map(self._place, x)) for x in (subgraph.operands, subgraph.results))
                return f"{results} = {subgraph.op.provider}({operands})"


def _port(port: Port) -> str:
    return f"{port.name!a}: {port.dtype}[{', '.join(map(str, port.shape))}]"


def _counted(count: Size, unit: str) -> str:
    return f"{count} {unit}{'s' * (count != 1)}" + ("" if isinstance(count, int) else f" (typically {typical(count)})")
