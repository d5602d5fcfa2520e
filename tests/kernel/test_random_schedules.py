"""A schedule is either refused with a reason, or computes what its algorithm means."""

from contextlib import suppress

import pytest

from core.expressions import seeds
from kernel.algorithms import ALGORITHMS
from kernel.batches import PendingKernel, build_together
from kernel.trials import M, N, Trial, assert_correct
from tensorkiln.core.target import SSE2, host
from tensorkiln.kernel.schedule import Schedule, ScheduleError


def test_unscheduled_algorithms():
    problems = [algorithm(M, N) for algorithm in ALGORITHMS]
    kernels = [PendingKernel(Schedule(problem.output)) for problem in problems]
    build_together(kernels)
    for algorithm, problem, kernel in zip(ALGORITHMS, problems, kernels, strict=True):
        assert_correct(problem, kernel, algorithm.__name__)


@pytest.mark.parametrize("seed", seeds(7))
def test_random_schedules(seed):
    kernels = {}
    for trial in (Trial(algorithm, 2 * seed + n) for algorithm in ALGORITHMS for n in range(2)):
        with suppress(ScheduleError):
            kernels[trial] = PendingKernel(trial.schedule)
    assert len(kernels) >= 8, "so many schedules are refused that little is tested"
    build_together(kernels.values(), SSE2 if seed % 4 == 3 else host())
    for trial, kernel in kernels.items():
        assert_correct(trial.problem, kernel, trial)
