"""Branches and loops. Each holds graphs of its own, and gives several results, which `Result` nodes pick."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, I64, Array
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size, Symbol, maximum, minimum, sorted_symbols, symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.interpreter import evaluate
from tensorkiln.graph.types import Dimensions, Op, TensorType, TypedOp
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape


@dataclass(frozen=True, eq=False, repr=False)
class Control(Op):
    has_results = True
    types: tuple[TensorType, ...]
    """Those of its results."""
    unknowns: tuple[Symbol, ...]
    """The sizes that differ from one way through it to another. Each body gives their values after its tensors."""
    outer_symbols: tuple[Symbol, ...]

    @property
    def sizes(self) -> Shape:
        return self.outer_symbols

    def __str__(self) -> str:
        return self.name

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(BOOL, ())

    def _run(self, body: Graph, dimensions: Dimensions, inputs: Sequence[Array]) -> list[Array]:
        outputs = evaluate(body, dimensions, inputs)
        tensors = len(outputs) - len(self.unknowns)
        for unknown, size in zip(self.unknowns, outputs[tensors:], strict=True):
            dimensions.bind(unknown, size.item())
        return outputs[:tensors]


@dataclass(frozen=True, eq=False, repr=False)
class Branch(Control):
    """The operands are the condition, the inputs of `then`, and those of `otherwise`."""

    then: Graph
    otherwise: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Any:
        condition, *inputs = operands
        cut = len(self.then.inputs)
        return self._run(
            *((self.then, dimensions, inputs[:cut]) if condition else (self.otherwise, dimensions, inputs[cut:]))
        )


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Control):
    """Runs its body while the first element of the state is true. The second counts the passes from 0.

    The operands are the first state, the body's other inputs, and the first values of the unknowns.
    The body gives the next state and then the tensors to collect. The results are the last state and the collections.
    """

    body: Graph
    state_count: int
    passes: Size
    """How many there will be: a formula, or an unknown that the loop sets when it ends."""
    counts_passes: bool

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Any:
        inputs = len(self.body.inputs)
        state, captured = list(operands[: self.state_count]), operands[self.state_count : inputs]
        for unknown, size in zip(self.unknowns, operands[inputs:], strict=True):
            dimensions.bind(unknown, size.item())
        collected: list[list[Array]] = []
        while state[0]:
            outputs = self._run(self.body, dimensions, [*state, *captured])
            state = outputs[: self.state_count]
            collected.append(outputs[self.state_count :])
        if self.counts_passes:
            assert isinstance(self.passes, Symbol)
            dimensions.bind(self.passes, len(collected))
        return state + [
            np.array([items[n] for items in collected], type.dtype.numpy).reshape(dimensions.shape(type.shape))
            for n, type in enumerate(self.types[self.state_count :])
        ]


@dataclass(frozen=True)
class Result(TypedOp):
    number: int
    type: TensorType

    def __str__(self) -> str:
        return f"result<{self.number}>"

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.asarray(operands[0][self.number])


class RanksDiffer(UnsupportedError):
    """The two sides of a branch give a result different ranks. The cure is to move its users into both."""

    def __init__(self) -> None:
        super().__init__("the rank of a result depends on the branch that is taken")


Side = Callable[[Graph], Sequence[Value]]
"""Builds one side of a branch in the given graph, where it must `adopt` the values from outside that it uses."""


def branch(condition: Value, then: Side, otherwise: Side) -> list[Value]:
    graph, condition = condition.graph, _truth(condition)
    if condition.scalar is not None:
        return list((then if condition.scalar else otherwise)(graph))
    bodies = Graph(graph), Graph(graph)
    # Exporters leave in sides that no valid input reaches, and that make no sense at these shapes.
    if isinstance(first := _attempt(then, bodies[0]), str):
        graph.add_check(ew.bit_not(condition), first)
        return list(otherwise(graph))
    if isinstance(second := _attempt(otherwise, bodies[1]), str):
        graph.add_check(condition, second)
        bodies, own = (bodies[0], Graph(graph)), _defined_in(bodies[:1])
        shapes = (tuple(size if own.isdisjoint(symbols_of(size)) else 0 for size in x.shape) for x in first)
        second = [full(bodies[1].constant(0, x.dtype), shape) for x, shape in zip(first, shapes, strict=True)]
    results = first, second
    if [x.dtype for x in results[0]] != [x.dtype for x in results[1]]:
        raise ModelError("the two branches must give the same number of results, with the same element types")
    if [x.rank for x in results[0]] != [x.rank for x in results[1]]:
        raise RanksDiffer

    inner = _defined_in(bodies)
    unknowns: dict[tuple[Size, Size], Symbol] = {}

    def merged(a: Size, b: Size) -> Size:
        is_outer = inner.isdisjoint(symbols_of(a) | symbols_of(b))
        if a == b and is_outer:
            return a
        if (a, b) not in unknowns:
            unknowns[a, b] = graph.unknown("size", maximum(maximum(a, b), 0) if is_outer else LARGEST_DIMENSION)
        return unknowns[a, b]

    types = tuple(TensorType(a.dtype, tuple(map(merged, a.shape, b.shape))) for a, b in zip(*results, strict=True))
    for place, (body, values) in enumerate(zip(bodies, results, strict=True)):
        _finish(body, [*values, *(body.sizes(pair[place]) for pair in unknowns)])
    differing = tuple(unknowns.values())
    op = Branch(types, differing, _outer_symbols(bodies, differing), *bodies)
    return _results(graph.add(op, condition, *bodies[0].captures, *bodies[1].captures), differing)


def _attempt(side: Side, body: Graph) -> Sequence[Value] | str:
    """The side's results, or why it cannot have any."""
    try:
        return side(body)
    except DamagedModelError:
        raise
    except ModelError as error:
        return str(error)


class Pass(NamedTuple):
    """What one pass of a loop gives."""

    state: Sequence[Value]
    collected: Sequence[Value] = ()
    goes_on: Value | None = None


def loop(
    graph: Graph,
    state: Sequence[Value],
    one_pass: Callable[[Value, Sequence[Value]], Pass],
    most_passes: Value | None,
    starts: Value | None = None,
) -> list[Value]:
    """The last state, then each collection with a new first axis.

    `one_pass` gets the pass's number and the state, in a graph where it must `adopt` other values that it uses.
    """
    limit = None if most_passes is None else reshape(most_passes, ())
    number, done, changing = _settled_pass(graph, state, one_pass)
    body = number.graph
    # Each unknown, with its value before the loop and after a pass.
    updates = {unknown: (state[n].shape[axis], done.state[n].shape[axis]) for (n, axis), unknown in changing.items()}
    inner, item_sizes = _defined_in([body]) | set(updates), dict[Size, Size]()
    for size in (size for x in done.collected for size in x.shape if size not in item_sizes):
        item_sizes[size] = size
        if not inner.isdisjoint(symbols_of(size)):
            item_sizes[size] = unknown = graph.unknown("size")
            updates[unknown] = (0, size)
            is_steady = ew.bit_or(ew.equal(number, 0), ew.equal(body.sizes(size), body.sizes(unknown)))
            body.add_check(is_steady, "what a loop collects must have the same shape in every pass")
    following = ew.add(number, 1)
    next_sizes = (body.sizes(after) for _, after in updates.values())
    # What a pass hands on as it is needs no place in the state. It is one more input from outside.
    before = list(body.inputs.items())[2 : 2 + len(state)]
    steady = [n for n, (_, value) in enumerate(before) if done.state[n] is value]
    moving = [n for n in range(len(state)) if n not in steady]
    next_state = [_goes_on(following, limit, done.goes_on), following, *(done.state[n] for n in moving)]
    _finish(body, [*next_state, *done.collected, *next_sizes])
    for name, _ in map(before.__getitem__, steady):
        body.inputs[name] = body.inputs.pop(name)

    known = None if limit is None else limit.known_sizes
    most = LARGEST_DIMENSION if known is None else minimum(maximum(known.item(), 0), LARGEST_DIMENSION)
    runs_out = known is not None and all(flag is None or flag.scalar for flag in (starts, done.goes_on))
    counter = graph.unknown("count", most) if done.collected and not runs_out else None
    passes, own, count = counter or (most if done.collected else 0), tuple(updates), len(next_state)
    types = [x.type for x in list(body.inputs.values())[:count]]
    types += [TensorType(x.dtype, (passes, *map(item_sizes.__getitem__, x.shape))) for x in done.collected]
    outer = sorted_symbols({*_outer_symbols([body], own), *symbols_of(most)})
    op, zero = Loop(tuple(types), own, outer, body, count, passes, counter is not None), graph.constant(0, I64)
    first_sizes = (graph.sizes(first) for first, _ in updates.values())
    inputs = (*(state[n] for n in moving), *body.captures, *(state[n] for n in steady))
    node = graph.add(op, _goes_on(zero, limit, starts), zero, *inputs, *first_sizes)
    results = iter(_results(node, (*own, *filter(None, [counter])))[2:])
    return [*(x if n in steady else next(results) for n, x in enumerate(state)), *results]


def _settled_pass(
    graph: Graph, state: Sequence[Value], one_pass: Callable[[Value, Sequence[Value]], Pass]
) -> tuple[Value, Pass, dict[tuple[int, int], Symbol]]:
    """Build the pass, again with an unknown for each size of the state that it changes, until it changes no other."""
    shapes, unknowns = [list(x.shape) for x in state], dict[tuple[int, int], Symbol]()
    changed: list[tuple[int, int]] = []
    if graph.parent:  # Starting afresh each time would double the work with each level of nesting.
        signature = tuple((x.dtype, *(size if isinstance(size, int) else None for size in x.shape)) for x in state)
        changed = graph.lessons.setdefault(("changing axes", graph.origins, signature), changed)
    while True:
        for n, axis in changed[len(unknowns) :]:
            shapes[n][axis] = unknowns[n, axis] = graph.unknown("size")
        body = Graph(graph)
        body.add_input("goes_on", TensorType(BOOL, ()))
        number = body.add_input("pass", TensorType(I64, ()))
        inputs = [body.add_input(f"state{n}", TensorType(x.dtype, tuple(shapes[n]))) for n, x in enumerate(state)]
        done = one_pass(number, inputs)
        if [(x.dtype, x.rank) for x in done.state] != [(x.dtype, x.rank) for x in state]:
            raise UnsupportedError("each value that a loop carries must keep its element type and its rank")
        axes = ((n, axis, size) for n, x in enumerate(done.state) for axis, size in enumerate(x.shape))
        changed += [(n, a) for n, a, size in axes if size != shapes[n][a] and (n, a) not in changed]
        if len(changed) == len(unknowns):
            return number, done, unknowns


def _truth(value: Value) -> Value:
    if value.dtype != BOOL:
        raise ModelError(f"a condition must be boolean, not {value.type}")
    return reshape(value, ())


def _goes_on(number: Value, limit: Value | None, wanted: Value | None) -> Value:
    flag = number.graph.constant(True, BOOL) if wanted is None else _truth(wanted)
    if limit is None:
        return flag
    below = ew.less(number, number.graph.adopt(limit))
    return below if flag.scalar else ew.bit_and(below, flag)


def _finish(body: Graph, outputs: Sequence[Value]) -> None:
    for number, value in enumerate(outputs):
        body.add_output(str(number), value)
    body.prune()


def _defined_in(bodies: Sequence[Graph]) -> set[Symbol]:
    return {unknown for body in bodies for unknown in body.definitions}


def _outer_symbols(bodies: Sequence[Graph], own: Sequence[Symbol]) -> tuple[Symbol, ...]:
    """Those that must be known before the bodies run."""
    inner = _defined_in(bodies) | set(own)
    sizes = [*(unknown.high for unknown in inner), *(margin for body in bodies for margin in body.requirements)]
    used = {symbol for body in bodies for value in body.order() for symbol in value.symbols}
    return sorted_symbols(used.union(*map(symbols_of, sizes)) - inner)


def _results(node: Value, unknowns: Sequence[Symbol]) -> list[Value]:
    assert isinstance(node.op, Control)
    for unknown in unknowns:
        node.graph.define(unknown, node)
    return [node.graph.add(Result(number, type), node) for number, type in enumerate(node.op.types)]
