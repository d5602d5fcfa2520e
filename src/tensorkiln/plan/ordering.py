"""The order of a graph's kernels in which the least memory is live at once.

Which branch of a network goes first decides what has to wait meanwhile. What is live after some kernels have run does
not depend on their order. So the search keeps the best order for each such set, and extends the most promising of those
by one kernel at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.core.symbolic import typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.plan.kernels import CompiledGroup

_BEAM = 32
"""The orders that are kept at each length."""
_MOST_KERNELS = 500
"""The search takes time in their square. No microcontroller's model has this many."""


class _Prefix(NamedTuple):
    peak: int
    live: int
    order: tuple[int, ...]


def least_live_order(graph: Graph, groups: Sequence[CompiledGroup]) -> Sequence[CompiledGroup]:
    """For a graph with fixed sizes and no control flow. The given order stands unless another is better."""
    if len(groups) > _MOST_KERNELS:
        return groups
    costs = _Costs(graph, groups)
    usual = start = _Prefix(0, sum(typical(x.type.bytes) for x in graph.inputs.values() if x in costs.readers), ())
    for number in range(len(groups)):
        usual = costs.extended((1 << number) - 1, usual, number)
    beam = {0: start}
    for _ in groups:
        longer: dict[int, _Prefix] = {}
        for done, prefix in beam.items():
            for number in costs.ready(done):
                extended = costs.extended(done, prefix, number)
                longer[done | 1 << number] = min(extended, longer.get(done | 1 << number, extended))
        beam = dict(sorted(longer.items(), key=lambda item: item[1])[:_BEAM])
    (best,) = beam.values()
    return [groups[number] for number in best.order] if best.peak < usual.peak else groups


class _Costs:
    """A set of kernels is a mask, with a bit for each one's number."""

    def __init__(self, graph: Graph, groups: Sequence[CompiledGroup]) -> None:
        self._groups, self._results = [each.group for each in groups], set(graph.results.operands)
        numbers = {group.output: number for number, group in enumerate(self._groups)}
        self._needs = [sum(1 << numbers[x] for x in group.inputs if x in numbers) for group in self._groups]
        self.readers: dict[Value, int] = {}
        stored = {*numbers, *graph.inputs.values()}
        for number, group in enumerate(self._groups):
            for value in stored.intersection(group.inputs):
                self.readers[value] = self.readers.get(value, 0) | 1 << number

    def ready(self, done: int) -> Iterator[int]:
        return (number for number, needs in enumerate(self._needs) if not (done >> number & 1 or needs & ~done))

    def extended(self, done: int, prefix: _Prefix, number: int) -> _Prefix:
        group, waiting = self._groups[number], ~(done | 1 << number)
        during = prefix.live + typical(group.output.type.bytes)
        spent = (x for x in group.inputs if x in self.readers and not (self.readers[x] & waiting or x in self._results))
        after = during - sum(typical(x.type.bytes) for x in spent)
        return _Prefix(max(prefix.peak, during), after, (*prefix.order, number))
