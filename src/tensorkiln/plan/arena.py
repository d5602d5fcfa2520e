"""The arena: buffers whose lifetimes do not meet share memory.

The arrangement is chosen at the typical sizes, and kept as an order: each buffer sits on top of
those that are live with it and were placed lower. That order is valid at every size, so prepare
only has to add sizes up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.symbolic import Size, round_up, typical
from tensorkiln.plan.weights import ALIGNMENT


@dataclass(eq=False)
class Allocation:
    bytes: Size
    first_step: int
    last_step: int

    @property
    def aligned_bytes(self) -> Size:
        return round_up(self.bytes, ALIGNMENT)


def arrange(allocations: Sequence[Allocation]) -> dict[Allocation, list[Allocation]]:
    """Each allocation, from the lowest up, with those that it must lie above."""
    neighbours = _live_together(allocations)
    sizes = {allocation: max(typical(allocation.aligned_bytes), 1) for allocation in allocations}

    def place_in(order: Sequence[Allocation]) -> dict[Allocation, int]:
        """Each into the lowest gap that holds it."""
        offsets: dict[Allocation, int] = {}
        for allocation in order:
            offset = 0
            for start, size in sorted(
                (offsets[other], sizes[other]) for other in neighbours[allocation] if other in offsets
            ):
                if start - offset >= sizes[allocation]:
                    break
                offset = max(offset, start + size)
            offsets[allocation] = offset
        return offsets

    # No one order is best for every network, and trying three is cheap.
    orders = (
        sorted(allocations, key=lambda a: -sizes[a]),
        sorted(allocations, key=lambda a: -sizes[a] * (a.last_step - a.first_step + 1)),
        sorted(allocations, key=lambda a: (a.first_step - a.last_step, -sizes[a])),
    )
    offsets = min(map(place_in, orders), key=lambda placed: max((placed[a] + sizes[a] for a in placed), default=0))
    lowest_first = sorted(allocations, key=offsets.__getitem__)
    return {a: [other for other in neighbours[a] if offsets[other] < offsets[a]] for a in lowest_first}


def _live_together(allocations: Sequence[Allocation]) -> dict[Allocation, list[Allocation]]:
    neighbours: dict[Allocation, list[Allocation]] = {allocation: [] for allocation in allocations}
    live: list[Allocation] = []
    for allocation in sorted(allocations, key=lambda a: a.first_step):
        live = [other for other in live if other.last_step >= allocation.first_step]
        for other in live:
            neighbours[other].append(allocation)
            neighbours[allocation].append(other)
        live.append(allocation)
    return neighbours
