"""Room for sizes that only a run finds out.

Prepare lays memory out for the largest values that the caller's capacities allow. So a size that
is measured in mid-run moves no buffer, and a run that would need more stops and says how much.
"""

from __future__ import annotations

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.ranges import Range, range_of
from tensorkiln.core.symbolic import Size, Symbol, maximum, minimum, symbol
from tensorkiln.graph.graph import Graph
from tensorkiln.ops.primitives.control import Branch


class Capacities:
    def __init__(self, graph: Graph) -> None:
        definitions = {unknown: value for each in graph.family() for unknown, value in each.definitions.items()}
        self.unknowns = [unknown for unknown in graph.unknowns if unknown in definitions]
        self.of: dict[Symbol, Symbol] = {}
        """The dimension that bounds an unknown. The larger of two branches' sizes needs none."""
        self._ranges: dict[Symbol, Range] = {}
        for unknown in self.unknowns:
            low, high = unknown.low, range_of(unknown.high, self._ranges)[1]
            if not isinstance(definitions[unknown].op, Branch) or unknown.high == LARGEST_DIMENSION:
                capacity = self.of[unknown] = symbol(
                    f"capacity of {unknown.name}", 0, LARGEST_DIMENSION, unknown.typical
                )
                low, high = maximum(low, -capacity), minimum(high, capacity)
            self._ranges[unknown] = low, high

    def reserved(self, size: Size) -> Size:
        """The most that a size can come to."""
        return range_of(size, self._ranges)[1]
