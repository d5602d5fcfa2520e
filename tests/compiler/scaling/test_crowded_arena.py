"""Thousands of buffers that are alive at once."""

import itertools
import random

import pytest

from tensorkiln.plan import arena
from tensorkiln.plan.arena import Allocation, arrange


def offsets_of(arrangement, sizes):
    offsets = {}
    for allocation, below in arrangement.items():
        offsets[allocation] = max((offsets[other] + sizes[other] for other in below), default=0)
    return offsets


@pytest.mark.parametrize("most_pairs", [0, 10**6])
@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_are_apart_at_any_sizes(monkeypatch, most_pairs, seed):
    monkeypatch.setattr(arena, "_MOST_PAIRS", most_pairs)
    rng = random.Random(seed)
    starts = [rng.randrange(60) for _ in range(120)]
    allocations = [Allocation(64 * rng.randrange(9), start, start + rng.choice([0, 1, 2, 30])) for start in starts]
    sizes = {allocation: rng.randrange(1, 500) for allocation in allocations}
    offsets = offsets_of(arrange(allocations), sizes)
    for a, b in itertools.combinations(allocations, 2):
        if a.first_step <= b.last_step and b.first_step <= a.last_step:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


def test_a_crowd_is_stacked_with_few_comparisons_and_its_memory_is_reused():
    count = 3000
    allocations = [Allocation(64, start + n, start + count) for start in (0, count + 1) for n in range(count)]
    arrangement = arrange(allocations)
    assert sum(map(len, arrangement.values())) < 3 * len(allocations)
    assert max(offsets_of(arrangement, dict.fromkeys(allocations, 64)).values()) == 64 * (count - 1)
