"""Random lifetimes and symbolic sizes: what is live together never overlaps, and little is wasted."""

import itertools
import random

import pytest

from property_tests import seeds
from tensorkiln.core.symbolic import minimum, round_up, symbol, typical
from tensorkiln.graph.types import Dimensions
from tensorkiln.plan.arena import Allocation, arrange
from tensorkiln.plan.slots import Slots
from tensorkiln.plan.weights import ALIGNMENT

M, N = symbol("m", 0, 1 << 20, 1), symbol("n", 0, 1 << 20, 128)
SIZES = (1, 0, M, N, M * N, N * N, (N + 1) // 2, M + N, minimum(N, 7))


def random_allocations(generator, count):
    """As in a network: a buffer for each step, most read by the next, some by a skip connection."""
    return [
        Allocation(
            generator.choice(SIZES) * generator.randint(1, 300), step, step + generator.choice((0, 1, 1, 1, 2, 9))
        )
        for step in range(count)
    ]


def placed(allocations, m, n, thorough=False):
    """The byte range of each allocation, and the arena's size, as prepare computes them."""
    slots, dimensions = Slots([M, N]), Dimensions({M: m, N: n})
    offsets, total = slots.offsets(arrange(allocations, thorough))
    values = slots.program.evaluate([m, n])
    starts = {each: values[offsets[each]] for each in allocations}
    return {each: range(start, start + dimensions.size(each.bytes)) for each, start in starts.items()}, values[total]


def largest_live_set(allocations):
    return max(
        sum(
            typical(round_up(each.bytes, ALIGNMENT))
            for each in allocations
            if each.first_step <= step <= each.last_step
        )
        for step in range(len(allocations))
    )


@pytest.mark.parametrize("seed", seeds(20))
def test_live_buffers_never_overlap_at_any_size(seed):
    allocations = random_allocations(random.Random(seed), 30)
    for m, n in itertools.product((0, 1, 1000), (0, 1, 3, 128, 4097)):
        ranges, total = placed(allocations, m, n)
        assert all(span.start % ALIGNMENT == 0 and span.stop <= total for span in ranges.values())
        for a, b in itertools.combinations(allocations, 2):
            if b.first_step <= a.last_step:
                assert max(ranges[a].start, ranges[b].start) >= min(ranges[a].stop, ranges[b].stop)


def test_the_arena_is_near_the_largest_live_set():
    networks = [random_allocations(random.Random(seed), 60) for seed in range(100)]
    ratios = sorted(placed(each, typical(M), typical(N))[1] / largest_live_set(each) for each in networks)
    assert ratios[50] < 1.01
    assert ratios[-1] < 1.15


def test_a_thorough_search_finds_what_the_usual_orders_miss():
    generator, missed = random.Random(0), 0
    for _ in range(30):
        chain = [Allocation(generator.randint(1, 9) * ALIGNMENT, step, step + 1) for step in range(12)]
        assert placed(chain, 1, 1, thorough=True)[1] == largest_live_set(chain)
        missed += placed(chain, 1, 1)[1] > largest_live_set(chain)
    assert missed >= 5


def test_nothing_needs_no_arena():
    assert placed([], 1, 1) == ({}, 0)
