"""Timing on a noisy machine: the contestants take turns, and only ratios within a round are trusted."""

import time
from collections.abc import Callable, Mapping
from statistics import median

_REST_SECONDS = 0.1
"""Lets the last contestant's threads stop spinning."""


def rounds_of(
    contestants: Mapping[str, Callable[[], object]], count: int, seconds: float = 0.25
) -> list[dict[str, float]]:
    """Each one's median time in each round."""
    return [{name: _turn(run, seconds) for name, run in contestants.items()} for _ in range(count)]


def _turn(run: Callable[[], object], seconds: float) -> float:
    time.sleep(_REST_SECONDS)
    run()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times)


def paired_ratio(a: Callable[[], object], b: Callable[[], object], seconds: float) -> float:
    """The time of `a` over that of `b`, from alternating calls. It suits our builds, which soon stop spinning."""
    a(), b()
    ratios, deadline = [], time.perf_counter() + seconds
    while len(ratios) < 5 or time.perf_counter() < deadline:
        times = []
        for run in (a, b):
            time.sleep(0.001)
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        ratios.append(times[0] / times[1])
    return median(ratios)
