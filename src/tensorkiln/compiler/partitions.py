"""A model as its providers share it, for reports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.regions import convex_regions
from tensorkiln.ops.primitives.control import Result
from tensorkiln.ops.primitives.offloaded import Offloaded


@dataclass(frozen=True)
class Partition:
    provider: str
    """`cpu`, the target's GPU API, or a name in `offload`."""
    nodes: tuple[str, ...]
    """The source model's."""
    values: tuple[Value, ...]
    """What its groups store, or its one `Offloaded` node."""


def partitions_of(graph: Graph, groups: Sequence[Group], device: str) -> list[Partition]:
    """Each graph's in an order that can run, but for those that hold only the compiler's own copies and counters.

    There are none if the target's own kernels do everything.
    """
    found = [x for each in graph.family() if device for x in _partitions(each, groups, device) if x.nodes]
    return found if any(partition.provider != device for partition in found) else []


def _partitions(graph: Graph, groups: Sequence[Group], device: str) -> Iterator[Partition]:
    stored = {group.output: group for group in groups}

    def provider(value: Value) -> str | Value:
        return stored[value].provider or device if value in stored else value

    def operands(value: Value) -> Iterator[Value]:
        for x in stored[value].inputs if value in stored else value.operands:
            yield x.operands[0] if isinstance(x.op, Result) else x

    nodes = [value for value in graph.order() if value in stored or value.op.has_results]
    for region in convex_regions(nodes, operands, provider):
        if isinstance((first := region[0]).op, Offloaded):
            yield Partition(first.op.provider, first.origins, (first,))
        elif isinstance(name := provider(first), str):
            origins = dict.fromkeys(origin for value in region for origin in stored[value].origins)
            yield Partition(name, tuple(origins), tuple(region))
