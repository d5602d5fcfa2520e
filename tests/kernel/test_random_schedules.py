"""A schedule is either refused with a reason, or computes what its algorithm means."""

from contextlib import suppress

import pytest

from kernel.algorithms import ALGORITHMS
from kernel.random_schedules import M, N, RandomSchedule, assert_correct
from kernel.shared_library import PendingKernel, build_together
from property_tests import seeds
from tensorkiln.core.target import SSE2, host
from tensorkiln.kernel import long_sums
from tensorkiln.kernel.schedule import Schedule, ScheduleError


def test_unscheduled_algorithms():
    problems = [algorithm(M, N) for algorithm in ALGORITHMS]
    kernels = [PendingKernel(Schedule(example.output)) for example in problems]
    build_together(kernels)
    for algorithm, example, kernel in zip(ALGORITHMS, problems, kernels, strict=True):
        assert_correct(example, kernel, algorithm.__name__)


@pytest.mark.parametrize("seed", seeds(7))
def test_random_schedules(seed, monkeypatch):
    if seed % 3 == 1:  # So that these small sums are added in blocks too.
        monkeypatch.setattr(long_sums, "_BLOCK_TERMS", 3)
        monkeypatch.setattr(long_sums, "_LONGEST_PLAIN_PRODUCT", 3)
    kernels = {}
    for scheduled in (RandomSchedule(algorithm, 2 * seed + n) for algorithm in ALGORITHMS for n in range(2)):
        with suppress(ScheduleError):
            kernels[scheduled] = PendingKernel(scheduled.schedule)
    assert len(kernels) >= 8, "so many schedules are refused that little is tested"
    build_together(kernels.values(), SSE2 if seed % 4 == 3 else host())
    for scheduled, kernel in kernels.items():
        assert_correct(scheduled.example, kernel, scheduled)
