"""Walking an acyclic graph with no recursion, since a model may be deeper than Python's stack."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_Node = TypeVar("_Node")


def postorder(roots: Sequence[_Node], children: Callable[[_Node], Sequence[_Node]]) -> Iterator[_Node]:
    """Each node once, after its children. Depth first, from the first root and the first child."""
    seen: set[_Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(children(node))]
