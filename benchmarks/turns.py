"""Timing on a noisy machine: the contestants take turns, and only ratios within a round are trusted."""

import time
from collections.abc import Callable, Mapping
from statistics import median

from tensorkiln.support.timing import latency, repeat

_REST_SECONDS = 0.1
"""Lets the last contestant's threads stop spinning."""


def rounds_of(
    contestants: Mapping[str, Callable[[], object]], count: int, seconds: float = 0.25
) -> list[dict[str, float]]:
    """Each one's median time in each round."""
    return [{name: _turn(run, seconds) for name, run in contestants.items()} for _ in range(count)]


def _turn(run: Callable[[], object], seconds: float) -> float:
    time.sleep(_REST_SECONDS)
    return median(repeat(lambda: latency(run), seconds, fewest=2, most=None))


def paired_ratio(a: Callable[[], object], b: Callable[[], object], seconds: float) -> float:
    """The time of `a` over that of `b`, from alternating calls. It suits our builds, which soon stop spinning."""

    def rested(run: Callable[[], object]) -> float:
        time.sleep(0.001)
        return latency(run)

    return median(repeat(lambda: rested(a) / rested(b), seconds, most=None))
