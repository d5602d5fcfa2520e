"""The partitioner: cuts an acyclic graph into regions, each of which one provider can run from start to end."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from tensorkiln.core.traversal import postorder

_Node = TypeVar("_Node", bound=Hashable)


def convex_regions(
    nodes: Sequence[_Node], predecessors: Callable[[_Node], Iterable[_Node]], provider: Callable[[_Node], Hashable]
) -> list[list[_Node]]:
    """Connected sets of nodes with one provider, in an order that can run. `nodes` must be in such an order too.

    A node's level is the most changes of provider on any path to it, and a region is connected within one level. So
    every edge between regions climbs: no path leaves a region and comes back, and no regions wait for each other.
    """
    levels: dict[_Node, int] = {}
    neighbours: dict[_Node, list[_Node]] = defaultdict(list)
    for node in nodes:
        before = [other for other in predecessors(node) if other in levels]
        levels[node] = max((levels[other] + (provider(other) != provider(node)) for other in before), default=0)
        for other in (other for other in before if levels[other] == levels[node]):
            neighbours[node].append(other)
            neighbours[other].append(node)

    firsts: dict[_Node, _Node] = {}
    regions: dict[_Node, list[_Node]] = defaultdict(list)
    for node in sorted(nodes, key=levels.__getitem__):
        if node not in firsts:
            firsts |= dict.fromkeys(postorder([node], neighbours.__getitem__), node)
        regions[firsts[node]].append(node)
    return list(regions.values())
