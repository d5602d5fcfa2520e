"""Branches and loops, whose bodies are graphs of their own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import fx

from tensorkiln.core.dtypes import BOOL
from tensorkiln.frontend.torch.registry import Node, translates_higher_order
from tensorkiln.frontend.torch.scalars import Operand, as_tensor, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import control
from tensorkiln.ops.primitives.movement import Gather


@translates_higher_order("cond")
def branch(
    node: Node, test: Operand, then: fx.GraphModule, other: fx.GraphModule, inputs: Sequence[Any]
) -> list[Value]:
    sides = partial(node.scope.walk, then, inputs), partial(node.scope.walk, other, inputs)
    return control.branch(as_value(node.graph, test, BOOL), *sides)


@translates_higher_order("while_loop")
def while_loop(
    node: Node, test: fx.GraphModule, body: fx.GraphModule, state: Sequence[Operand], rest: Sequence[Any]
) -> list[Value]:
    graph, walk = node.graph, node.scope.walk

    def one_pass(number: Value, before: Sequence[Value]) -> control.Pass:
        with node.scope.keys.in_pass(number):
            after = walk(body, [*before, *rest], number.graph)
            return control.Pass(after, goes_on=walk(test, [*after, *rest], number.graph)[0])

    first = [as_tensor(graph, x) for x in state]
    return control.loop(graph, first, one_pass, None, walk(test, [*first, *rest], graph)[0])


@translates_higher_order("scan")
def scan(
    node: Node, body: fx.GraphModule, state: Sequence[Value], sequences: Sequence[Value], rest: Sequence[Any]
) -> list[Value]:
    """PyTorch has moved the axis of the steps to the front."""
    length = sequences[0].shape[0]
    for sequence in sequences:
        node.graph.require_equal(sequence.shape[0], length, "the sequences of a scan must have one length")

    def one_pass(number: Value, before: Sequence[Value]) -> control.Pass:
        inner = number.graph
        items = [inner.add(Gather(0), inner.adopt(sequence), number) for sequence in sequences]
        with node.scope.keys.in_pass(number):
            results = node.scope.walk(body, [*before, *items, *rest], inner)
        return control.Pass(results[: len(state)], results[len(state) :])

    return control.loop(node.graph, state, one_pass, node.graph.sizes(length))


@translates_higher_order("map_impl")
def map_rows(node: Node, body: fx.GraphModule, sequences: Sequence[Value], rest: Sequence[Any]) -> list[Value]:
    return scan(node, body, (), sequences, rest)
