"""The invariants that every pass must keep."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.core.symbolic import symbols_of
from tensorkiln.core.verifying import blaming, is_verifying
from tensorkiln.graph.graph import Graph


@contextmanager
def verifying_after(name: str, graph: Graph) -> Iterator[None]:
    """Surrounds a pass. If the verifiers are on, the graph is verified when it ends, and a fault is put down to it."""
    with blaming(f"the pass {name}"):
        yield
        if is_verifying():
            verify(graph)


def verify(root: Graph) -> None:
    """Raises AssertionError, naming the value at fault."""
    for graph in root.family():
        _verify(graph, root)


def _verify(graph: Graph, root: Graph) -> None:
    order = graph.order()
    position = {value: number for number, value in enumerate([*order, graph.results])}
    dimensions = {*root.dimensions, *root.unknowns}
    assert len({(value.op, value.operands) for value in order}) == len(order), "two nodes are equal"
    for value in order:
        assert value.is_live, f"{value} is used after its removal"
        assert value.type == value.op.infer(*(operand.type for operand in value.operands)), f"{value} has a stale type"
        assert all(symbols_of(size) <= dimensions for size in value.shape), f"{value} has a size that no input gives"
        for operand in value.operands:
            assert position[operand] < position[value], f"{value} is in a cycle"
            assert value in operand.users, f"{value} is missing from the users of {operand}"
        for user in value.users:
            assert user in position and value in user.operands, f"{value} lists {user}, which does not use it"
