"""The loop that every measurement uses."""

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def repeat(
    run: Callable[[], _T], seconds: float, *, fewest: int = 5, most: int | None = 2000, warm_up: bool = True
) -> list[_T]:
    """The results of running for about `seconds`. A run to `warm_up` pages the memory in and wakes the threads."""
    if warm_up:
        run()
    results: list[_T] = []
    deadline = time.perf_counter() + seconds
    while len(results) < fewest or (len(results) != most and time.perf_counter() < deadline):
        results.append(run())
    return results


def timed(function: Callable[..., _T], *arguments: object) -> tuple[_T, float]:
    """Its result, and the seconds that it took."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def latency(function: Callable[..., object], *arguments: object) -> float:
    """The seconds that a call takes, with the freeing of its result."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
