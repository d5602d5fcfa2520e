"""What the examples share: checking a result, and timing calls."""

import statistics
import sys
import time

import numpy as np


def check(name, got, expected):
    if np.shape(got) != np.shape(expected) or not np.allclose(np.asarray(got), expected, rtol=1e-4, atol=1e-5):
        sys.exit(f"{name} gave a wrong result")


def report(title, calls, seconds=0.1):
    print(title)
    for name, call in calls.items():
        call()
        times, deadline = [], time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(f"  {name:20} {statistics.median(times) * 1e6:10.1f} us")
