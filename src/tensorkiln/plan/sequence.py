"""Puts the kernels of a graph, and of its branches and loops, in one sequence, and finds each buffer's lifetime.

A *split* plan has two sides, a GPU and its host. A value is made on one, and copied to the other before its first
reader there. The model's inputs and outputs are on the GPU, and whatever an action decides by is on the host.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from tensorkiln.core.dtypes import BOOL, I64, DType
from tensorkiln.core.symbolic import Size, Symbol, maximum, product, symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Input
from tensorkiln.kernel.layout import Layout
from tensorkiln.ops.primitives.control import Branch, Loop, Result
from tensorkiln.ops.primitives.elementwise import is_copy
from tensorkiln.ops.primitives.offloaded import Offloaded
from tensorkiln.ops.primitives.state import Grow, is_filled_buffer, is_grown
from tensorkiln.plan.arena import Allocation
from tensorkiln.plan.capacity import Capacities
from tensorkiln.plan.constants import Constants
from tensorkiln.plan.kernels import CompiledGroup, Operand, Routine
from tensorkiln.plan.pending import PendingAction, PendingSubgraph, Place, Step
from tensorkiln.plan.plan import Action, Location, Space, Verb
from tensorkiln.plan.slots import Slots


class Sequencer:
    def __init__(
        self,
        groups: Sequence[CompiledGroup],
        capacities: Capacities,
        slots: Slots,
        in_place: bool,
        constants: Constants,
        is_split: bool = False,
    ) -> None:
        self.allocations: list[Allocation] = []
        self.steps: list[Step] = []
        self.actions: list[PendingAction] = []
        self.subgraphs: list[PendingSubgraph] = []
        self.uses: dict[Location, tuple[int, int]] = {}
        """The first and the last step at which each buffer outside the arena is needed."""
        self._capacities, self._slots, self._in_place, self._constants = capacities, slots, in_place, constants
        self._groups = {compiled.group.output: compiled for compiled in groups}
        self._last_reader = {value: compiled for compiled in groups for value in compiled.group.inputs}
        self._is_split = is_split
        self._sides_of_kernels: defaultdict[Value, set[bool]] = defaultdict(set)
        for compiled in groups:
            for value in compiled.group.inputs:
                self._sides_of_kernels[value].add(compiled.group.on_host)
        self._places: dict[Value, Place] = {}
        self._places_across: dict[Value, Place] = {}
        """Of the values that are on both sides."""
        self._steps_run = 0
        self._reserved: set[Action] = set()
        """The checks that stand in front of the current straight run."""

    def add_model(self, graph: Graph, written_last: Set[str], in_order_of_groups: bool = False) -> None:
        """Some outputs may share memory with an input, so they are made in the arena and copied out at the end.

        Only a graph that has nothing but kernels can run `in_order_of_groups`.
        """
        outputs = [(name, x, Location(Space.OUTPUT, n)) for n, (name, x) in enumerate(graph.outputs.items())]
        self._places |= {x: place for name, x, place in outputs if name not in written_last}
        inputs = [Location(Space.INPUT, n) for n in range(len(graph.inputs))]
        self._add_graph(graph, inputs, list(self._groups) if in_order_of_groups else ())
        for name, x, place in outputs:
            if name in written_last:
                self._reserve(*x.shape)
                self._act(Action(Verb.COPY, self._slots.of(x.type.bytes)), self._places[x], place)
        self._next_action()

    def _add_graph(self, graph: Graph, inputs: Sequence[Place], order: Sequence[Value] = ()) -> list[Place]:
        self._places |= zip(graph.inputs.values(), inputs, strict=True)
        undefined = graph.definitions
        # Those of a model that need no unknown are prepare's to check.
        waiting = [margin for margin in graph.requirements if graph.parent or symbols_of(margin) & undefined.keys()]

        def require_what_is_known() -> None:
            for margin in [margin for margin in waiting if symbols_of(margin).isdisjoint(undefined)]:
                self._act(Action(Verb.REQUIRE, self._slots.of(margin), message=graph.requirements[margin]))
                waiting.remove(margin)

        defined_by = defaultdict(list)
        for unknown, source in undefined.items():
            defined_by[source].append(unknown)
        require_what_is_known()
        checks, made = graph.checks, set[Value]()
        for value in order or graph.order():
            if isinstance(value.op, Offloaded):  # Our kernels clamp an index that is out of range. A provider may not.
                self._check([check for check in checks if check[0] in made])
                checks = [check for check in checks if check[0] not in made]
            made.add(value)
            if value in self._groups:
                self._add_kernel(self._groups[value])
            elif value.op.has_results:
                results = self._add_compound(value)
                self._places |= {user: results[user.op.number] for user in value.users if isinstance(user.op, Result)}
            for unknown in defined_by.get(value, ()):
                self._measure([unknown], [] if value.op.bodies else [self._places[value]])
                del undefined[unknown]
                require_what_is_known()
        self._check(checks)
        return [self._places[value] for value in graph.outputs.values()]

    def _check(self, checks: Sequence[tuple[Value, str]]) -> None:
        flags = [self._for_decision(self._places[passed], BOOL) for passed, _ in checks]
        for flag, (_, message) in zip(flags, checks, strict=True):
            self._act(Action(Verb.CHECK, message=message), flag)

    def _add_kernel(self, compiled: CompiledGroup) -> None:
        output, on_host = compiled.group.output, compiled.group.on_host
        if output not in self._places or self._places[output].on_host == on_host:
            return self._add_steps(compiled)
        wanted = self._places.pop(output)
        self._add_steps(compiled)
        self._reserve(*((output.type.bytes,) if isinstance(wanted, Allocation) else output.shape))
        self._act(Action(Verb.COPY, self._slots.of(output.type.bytes)), self._places[output], wanted)
        self._places[output], self._places_across[output] = wanted, self._places[output]
        return None

    def _add_steps(self, compiled: CompiledGroup) -> None:
        on_host, only_copies = compiled.group.on_host, all(map(is_copy, compiled.group.members))
        places = {operand: self._place_of(value, operand, on_host) for operand, value in compiled.arguments.items()}
        if self.steps and self.steps[-1].group.group.on_host != on_host:
            self._next_action()
        for routine in compiled.kernel.routines:
            if routine.writes not in places:
                places[routine.writes] = self._destination(compiled, routine)
            self._reserve(routine.scratch_bytes)
            step = Step(routine, tuple(places[operand] for operand in (*routine.reads, routine.writes)), compiled)
            self._touch(step.places)
            if (routine.only_copies or only_copies) and step.places[:-1] == step.places[-1:]:
                continue
            (self._constants.setup if self._is_derived(compiled, routine) else self.steps).append(step)

    def _is_derived(self, compiled: CompiledGroup, routine: Routine) -> bool:
        return routine.runs_once and self._constants.derives and not compiled.group.on_host

    def _add_compound(self, node: Value) -> list[Place]:
        readers = _inputs_only_read(node)
        match op := node.op:
            case Branch():
                operands = [self._stored(node.operands[0], self._is_split)]
                operands += [self._lend(node.operands[n], inner, in_advance=False) for n, inner in readers.items()]
                results = self._add_branch(node, op, operands)
            case Loop():
                lent = {n: self._lend(node.operands[n], inner, in_advance=True) for n, inner in readers.items()}
                operands = [lent.get(n) or self._stored(value) for n, value in enumerate(node.operands)]
                results = self._add_loop(node, op, operands)
            case _:
                assert isinstance(op, Offloaded)
                operands = [self._stored(value, on_host=False) for value in node.operands]
                results = self._add_subgraph(node, op, operands)
        self._touch([*results, *operands, *map(self._places_across.get, readers.values())])
        return results

    def _lend(self, value: Value, inner: Value, in_advance: bool) -> Place:
        """The place of a body's input. If it is read on the other side, the body also gets what is there already.

        A loop takes it across `in_advance`, and not in every pass. A branch leaves that to the side that is taken.
        """
        sides, is_constant = self._sides_reading(inner), value.data is not None
        place = self._stored(value, min(sides, default=None) if is_constant else None)
        if (other := not place.on_host) in sides and (in_advance or is_constant or value in self._places_across):
            self._places_across[inner] = self._stored(value, other)
        return place

    def _sides_reading(self, value: Value) -> set[bool]:
        """For each that does, whether it is the host. The bodies that are lent the value count too."""
        sides = set(self._sides_of_kernels[value])
        for user in value.users:
            if isinstance(user.op, Branch) and user.operands[0] is value:
                sides.add(self._is_split)
            for number, inner in _inputs_only_read(user).items():
                sides |= self._sides_reading(inner) if user.operands[number] is value else set()
        return sides

    def _is_made_on_host(self, value: Value) -> bool:
        return value in self._groups and self._groups[value].group.on_host

    def _add_subgraph(self, node: Value, op: Offloaded, operands: Sequence[Place]) -> list[Place]:
        direct = self._outputs_among_results(node)
        results = [direct.get(number) or self._allocate(False, type.bytes) for number, type in enumerate(op.types)]
        self._act(Action(Verb.OFFLOAD, len(self.subgraphs)))
        self.subgraphs.append(PendingSubgraph(node, op, self._constants.add_code(op), tuple(operands), tuple(results)))
        return results

    def _add_branch(self, node: Value, op: Branch, operands: Sequence[Place]) -> list[Place]:
        condition, *inputs = operands
        # A state's buffer has its place already, and both sides append to it there.
        buffers = {x.op.number: self._places[x] for x in node.users if isinstance(x.op, Result) and is_filled_buffer(x)}
        buffers |= self._outputs_among_results(node)
        grown = [number for number in range(len(op.types)) if is_grown(op.then.outputs[str(number)])]
        for n in [n for n in range(len(op.types)) if n not in (*buffers, *grown)]:
            buffers[n] = self._allocate(self._is_made_on_host(op.then.outputs[str(n)]), op.types[n].bytes)
        jump = self._act(Action(Verb.JUMP_UNLESS), condition)
        for body, own in ((op.then, inputs[: len(op.then.inputs)]), (op.otherwise, inputs[len(op.then.inputs) :])):
            ends = {body.outputs[str(number)]: number for number in buffers}
            self._places |= {x: buffers[n] for x, n in ends.items() if x.type == op.types[n] or is_filled_buffer(x)}
            outputs = self._add_graph(body, own)
            results = [buffers.get(number, outputs[number]) for number in range(len(op.types))]
            self._hand_over(op, outputs, results)
            following = self._act(Action(Verb.JUMP)) if body is op.then else jump
            self._aim(jump)
            jump = following
        return results

    def _add_loop(self, node: Value, op: Loop, operands: list[Place]) -> list[Place]:
        count = op.state_count
        item_bytes = [product(type.shape[1:]) * type.dtype.bytes for type in op.types[count:]]
        sizes = [*((type.bytes,) for type in op.types[:count]), *((op.passes, size) for size in item_bytes)]
        sides = [self._is_split] * 2 + [self._is_made_on_host(x) for x in list(op.body.outputs.values())[2:]]
        direct = {number: place for number, place in self._outputs_among_results(node).items() if not sides[number]}
        results = [direct.get(n) or self._allocate(sides[n], *factors) for n, factors in enumerate(sizes)]
        self._touch(results)  # An output that collects is first written at the end of a pass, but outlasts the next.
        self._places |= {value: results[n] for n, value in self._updated_in_place(op).items()}
        (goes_on, counter, *_), inputs = results, len(op.body.inputs)
        self._hand_over(op, operands[:count] + operands[inputs:], results[:count])
        test = self._act(Action(Verb.JUMP_UNLESS), goes_on)
        outputs = self._add_graph(op.body, results[:count] + operands[count:inputs])
        room, capacity = self._slots.of(self._capacities.reserved(op.passes)), self._capacity_number(op.passes)
        self._measure(op.unknowns, outputs[len(results) :])
        self._reserve(op.passes, *item_bytes)
        for item, collection, size in zip(outputs[count:], results[count:], item_bytes, strict=False):
            self._act(Action(Verb.APPEND, self._slots.of(size), room, capacity), item, collection, counter)
        self._hand_over(op, outputs[:count], results[:count])
        self._act(Action(Verb.JUMP, test))
        self._aim(test)
        if op.counts_passes:
            assert isinstance(op.passes, Symbol)
            self._measure([op.passes], [counter])
        return results

    def _outputs_among_results(self, node: Value) -> dict[int, Place]:
        """The model's outputs that only copy one of the node's results. That can be made there to begin with."""
        found: dict[int, Place] = {}
        for result in node.users if self._in_place and not node.graph.parent else ():
            if not isinstance(result.op, Result) or is_filled_buffer(result):
                continue
            if set(result.symbols) <= set(node.graph.dimensions):
                for user in (user for user in result.users if is_copy(user) and user in self._places):
                    found[result.op.number] = self._places[user]
        return found

    def _updated_in_place(self, op: Loop) -> dict[int, Value]:
        """The next values of the state that can be written over the present ones, which nothing reads after that.

        The flag and the counter are left out, since the loop's own actions read those.
        """
        order = {value: number for number, value in enumerate(op.body.order())}
        found = {}
        for number, before in enumerate(list(op.body.inputs.values())[2 : op.state_count], 2) if self._in_place else ():
            after = op.body.outputs[str(number)]
            if after not in self._groups or after.type != before.type or is_grown(after):
                continue
            last, own = self._last_reader.get(before), self._groups[after]
            readers = [*(user for user in before.users if user.op.bodies), *([last.group.output] if last else ())]
            writing = next(
                routine for routine in own.kernel.routines if routine.writes is own.kernel.routines[-1].writes
            )
            is_safe = all(operand in writing.may_overwrite for operand, x in own.arguments.items() if x is before)
            if is_safe and all(order[reader] <= order[after] for reader in readers):
                found[number] = after
        return found

    def _hand_over(self, op: Branch | Loop, sources: Sequence[Place], destinations: Sequence[Place]) -> None:
        """The sources are tensors and then the values of the unknowns, which come first so that the tensors fit."""
        self._measure(op.unknowns, sources[len(destinations) :])
        self._reserve(*(type.bytes for type in op.types[: len(destinations)]))
        for source, destination, type in zip(sources, destinations, op.types, strict=False):
            if source != destination:
                self._act(Action(Verb.COPY, self._slots.of(type.bytes)), source, destination)

    def _measure(self, unknowns: Sequence[Symbol], sources: Sequence[Place]) -> None:
        for unknown, source in zip(unknowns, sources, strict=False):
            message = f"the model computes a {unknown.name.partition('.')[0]} that is negative or too large"
            number, limits = self._slots.number_of(unknown), (self._slots.of(unknown.low), self._slots.of(unknown.high))
            action = Action(Verb.MEASURE, *limits, self._capacity_number(unknown), number, message)
            self._act(action, self._for_decision(source, I64))

    def _for_decision(self, scalar: Place, dtype: DType) -> Place:
        return scalar if scalar.on_host == self._is_split else self._transfer(scalar, dtype.bytes)

    def _transfer(self, source: Place, size: Size) -> Place:
        self._reserve(size)
        destination = self._allocate(not source.on_host, size)
        self._act(Action(Verb.COPY, self._slots.of(size)), source, destination)
        return destination

    def _reserve(self, *sizes: Size) -> None:
        """Kernels change no size, so the checks go in front of the straight run that is being gathered."""
        for _, size, capacity in filter(None, map(self._capacities.bound_of, sizes)):
            action = Action(Verb.RESERVE, self._slots.of(size), capacity=self._slots.number_of(capacity))
            if action not in self._reserved:
                self._reserved.add(action)
                self.actions.append(PendingAction(action, None, None, None))

    def _capacity_number(self, size: Size) -> int:
        capacity = self._capacities.of.get(size) if isinstance(size, Symbol) else None
        return -1 if capacity is None else self._slots.number_of(capacity)

    def _next_action(self) -> int:
        """Ends the straight run of kernels so far."""
        if self._steps_run < len(self.steps):
            self.actions.append(PendingAction(Action(Verb.RUN, self._steps_run, len(self.steps)), None, None, None))
            self._steps_run = len(self.steps)
        return len(self.actions)

    def _act(
        self,
        action: Action,
        source: Place | None = None,
        destination: Place | None = None,
        counter: Place | None = None,
    ) -> int:
        number = self._next_action()
        self._reserved.clear()
        self.actions.append(PendingAction(action, source, destination, counter))
        self._touch([source, destination, counter])
        return number

    def _aim(self, jump: int) -> None:
        """Make a jump lead to whatever comes next."""
        pending, target = self.actions[jump], self._next_action()
        self._reserved.clear()
        self.actions[jump] = replace(pending, action=replace(pending.action, a=target))

    def _touch(self, places: Iterable[Place | None]) -> None:
        for place in places:
            if isinstance(place, Allocation):
                place.last_step = len(self.steps)
            elif place:
                self.uses[place] = self.uses.get(place, (len(self.steps),))[0], len(self.steps)

    def _stored(self, value: Value, on_host: bool | None = None) -> Place:
        """With no side given, where it was made."""
        if on_host is None:
            on_host = self._places[value].on_host if value.data is None else self._is_split
        return self._place_of(value, Operand(value.type.bytes, layout=Layout.row_major(value.rank)), on_host)

    def _place_of(self, value: Value, operand: Operand, on_host: bool) -> Place:
        if value.data is not None:
            return self._constants.locate(value, operand, on_host)
        if self._places[value].on_host == on_host:
            return self._places[value]
        if value not in self._places_across:
            self._places_across[value] = self._transfer(self._places[value], value.type.bytes)
        return self._places_across[value]

    def _destination(self, compiled: CompiledGroup, routine: Routine) -> Place:
        if self._is_derived(compiled, routine):
            return self._constants.derive(routine.writes.bytes)
        on_host = compiled.group.on_host
        if routine.writes is not compiled.kernel.routines[-1].writes:
            self._reserve(routine.writes.bytes)
            return self._allocate(on_host, routine.writes.bytes)
        output = compiled.group.output
        if isinstance(output.op, Grow):
            self._reserve(output.type.bytes)
            state = self._places[output] = self._places[output.operands[0]]
            assert isinstance(state, Allocation)
            state.bytes = maximum(state.bytes, self._capacities.reserved(output.type.bytes))
        elif output in self._places:
            self._reserve(*((output.type.bytes,) if isinstance(self._places[output], Allocation) else output.shape))
        else:
            self._reserve(output.type.bytes)
            self._places[output] = self._overwritable(compiled, routine) or self._allocate(on_host, output.type.bytes)
        return self._places[output]

    def _allocate(self, on_host: bool, *factors: Size) -> Allocation:
        size = product(map(self._capacities.reserved, factors))
        self.allocations.append(Allocation(size, len(self.steps), len(self.steps), on_host))
        return self.allocations[-1]

    def _overwritable(self, compiled: CompiledGroup, routine: Routine) -> Allocation | None:
        """An input that dies here. Writing over it saves its memory, and finds its lines in cache."""
        for operand, value in compiled.arguments.items() if self._in_place else ():
            place = self._places.get(value)
            fits = operand in routine.may_overwrite and operand.bytes == compiled.group.output.type.bytes
            dies = self._last_reader[value] is compiled and not _is_kept(value)
            if isinstance(place, Allocation) and place.on_host == compiled.group.on_host and fits and dies:
                return place
        return None


def _inputs_only_read(node: Value) -> dict[int, Value]:
    """Those of its bodies, but for a loop's state, by the numbers of its operands."""
    inputs = [value for body in node.op.bodies for value in body.inputs.values()]
    if isinstance(node.op, Loop):
        return dict(enumerate(inputs[node.op.state_count :], node.op.state_count))
    return dict(enumerate(inputs, 1))


def _is_kept(value: Value) -> bool:
    is_borrowed = isinstance(value.op, Input) or is_grown(value)
    return is_borrowed or any(user.op.has_results or user is value.graph.results for user in value.users)
