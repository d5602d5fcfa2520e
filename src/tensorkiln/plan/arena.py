"""The arena: buffers whose lifetimes do not meet share memory.

The arrangement is chosen at the typical sizes, and kept as an order: each buffer sits on top of
those that are live with it and were placed lower. That order is valid at every size, so prepare
only has to add sizes up.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random

from tensorkiln.core.symbolic import Size, typical
from tensorkiln.plan.weights import ALIGNMENT

_MOST_PAIRS = 200_000
"""Of buffers that are live together. Searching for a tight arrangement takes time for each pair."""
_THOROUGH_WORK = 300_000
"""Buffers and pairs, over all the arrangements that a thorough search tries. That takes about a second."""


@dataclass(eq=False)
class Allocation:
    bytes: Size
    first_step: int
    last_step: int
    on_host: bool = False


def arrange(allocations: Sequence[Allocation], thorough: bool = False) -> dict[Allocation, list[Allocation]]:
    """Each allocation, from the lowest up, with those that it rests on. It lies above what they rest on too.

    A `thorough` search goes on until no arrangement could be smaller, or it has had its time.
    """
    sizes = {allocation: max(-(-typical(allocation.bytes) // ALIGNMENT) * ALIGNMENT, 1) for allocation in allocations}
    ends = sorted(allocation.last_step for allocation in allocations)
    starts = sorted(allocation.first_step for allocation in allocations)
    pairs = sum(earlier - bisect_left(ends, start) for earlier, start in enumerate(starts))
    offsets = (
        _search(sizes, _THOROUGH_WORK // (pairs + len(sizes) + 1) * thorough) if pairs <= _MOST_PAIRS else _sweep(sizes)
    )
    return _stack(sorted(allocations, key=offsets.__getitem__))


def _search(sizes: Mapping[Allocation, int], retries: int) -> dict[Allocation, int]:
    allocations = list(sizes)
    neighbours = _live_together(allocations)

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

    def height(placed: Mapping[Allocation, int]) -> int:
        return max((placed[a] + sizes[a] for a in placed), default=0)

    best = min(map(place_in, orders), key=height)
    least, random = _most_live(sizes) if retries else 0, Random(0)
    for _ in range(retries):
        if height(best) == least:
            break
        # Something near the top gets another turn. Accepting an equal height lets it cross a plateau.
        order = list(best)
        nearby = [max(order, key=lambda a: best[a] + sizes[a])]
        for _ in range(random.randrange(4)):
            nearby = neighbours[random.choice(nearby)] or nearby
        order.insert(random.randrange(len(order)), order.pop(order.index(random.choice(nearby))))
        best = min(place_in(order), best, key=height)
    return best


def _most_live(sizes: Mapping[Allocation, int]) -> int:
    """The bytes that are in use at the fullest step."""
    changes = sorted(x for a, size in sizes.items() for x in ((a.first_step, size), (a.last_step + 1, -size)))
    return max(accumulate(change for _, change in changes), default=0)


def _sweep(sizes: Mapping[Allocation, int]) -> dict[Allocation, int]:
    """As malloc would: in the order of the steps, each into the lowest gap that is free by then."""
    offsets: dict[Allocation, int] = {}
    gaps = [(0, sum(sizes.values()))]
    live: list[tuple[int, int, int]] = []
    for allocation in sorted(sizes, key=lambda a: a.first_step):
        while live and live[0][0] < allocation.first_step:
            _, start, end = heapq.heappop(live)
            low = high = bisect_left(gaps, (start, start))
            if low and gaps[low - 1][1] == start:
                start = gaps[low := low - 1][0]
            if high < len(gaps) and gaps[high][0] == end:
                end, high = gaps[high][1], high + 1
            gaps[low:high] = [(start, end)]
        size = sizes[allocation]
        place, (start, end) = next((n, gap) for n, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
        gaps[place : place + 1] = [(start + size, end)] * (start + size < end)
        heapq.heappush(live, (allocation.last_step, start, start + size))
        offsets[allocation] = start
    return offsets


def _stack(lowest_first: Sequence[Allocation]) -> dict[Allocation, list[Allocation]]:
    """Drops each on a skyline, in which `tops[n]` is the highest so far from `steps[n]` until the next."""
    steps, tops = [0], list[Allocation | None]([None])
    below = {}
    for allocation in lowest_first:
        first, last = allocation.first_step, allocation.last_step
        low, high = bisect_right(steps, first) - 1, bisect_right(steps, last)
        below[allocation] = [top for top in dict.fromkeys(tops[low:high]) if top]
        covered = slice(bisect_left(steps, first), bisect_right(steps, last + 1))
        steps[covered], tops[covered] = [first, last + 1], [allocation, tops[covered.stop - 1]]
    return below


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
