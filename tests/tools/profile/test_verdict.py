"""Verdicts on made-up timings, for a machine with round numbers."""

import os

import pytest

from tensorkiln.tools.profile.ceilings import Ceilings, Level, as_levels, cache_capacities
from tensorkiln.tools.profile.verdict import Timing, judge
from tensorkiln.tools.profile.work import Work

KB, MB, GB = 10**3, 10**6, 10**9
MACHINE = Ceilings(
    100 * GB,
    (
        Level("L1", 32 * KB, 200 * GB, 300 * GB, 300 * GB),
        Level("L2", 1 * MB, 100 * GB, 100 * GB, 150 * GB),
        Level("L3", 32 * MB, 50 * GB, 60 * GB, 75 * GB),
        Level("DRAM", None, 20 * GB, 15 * GB, 30 * GB),
    ),
)


def add(length, in_place=False):
    return Work(length, length, 0, 8 * length, 4 * length, in_place)


MATMUL = Work(2 * GB, 2 * GB, 4 * MB, 4 * MB, 4 * MB)
WINOGRAD = Work(4 * GB, 1 * GB, 4 * MB, 4 * MB, 4 * MB)
MATRIX_VECTOR = Work(2 * MB, 2 * MB, 4 * MB, 4 * KB, 4 * KB)


@pytest.mark.parametrize(
    ("work", "timing", "model_bytes", "bound", "ceiling", "seconds"),
    [
        (add(100 * MB), Timing(0.09), 1200 * MB, "bandwidth", "DRAM", 0.08),
        (add(100 * MB, in_place=True), Timing(0.05), 800 * MB, "bandwidth", "DRAM", 0.04),
        (add(1 * MB), Timing(3e-4), 1 * GB, "bandwidth", "L3", 2e-4),
        pytest.param(add(3 * MB), Timing(1e-3), 36 * MB, "bandwidth", "L3", 6e-4, id="too fast for DRAM"),
        pytest.param(add(100 * MB), Timing(0.05), 1200 * MB, "bandwidth", "DRAM", 0.08, id="too large for L3"),
        (MATMUL, Timing(0.022), 12 * MB, "compute", "FMA", 0.02),
        (WINOGRAD, Timing(0.015), 12 * MB, "compute", "FMA", 0.01),
        pytest.param(MATRIX_VECTOR, Timing(3e-4), 5 * MB, "bandwidth", "L3", 8e-5, id="the weights stay"),
        pytest.param(MATRIX_VECTOR, Timing(3e-4), 1 * GB, "bandwidth", "DRAM", 2e-4, id="the weights are evicted"),
        (add(16), Timing(1e-7, idle_share=0.5), 192, "overhead", "L1", 6.4e-10),
        pytest.param(add(16), Timing(1e-3), 192, "bandwidth", "L1", 6.4e-10, id="too slow for overhead"),
        (MATMUL, Timing(0.04, idle_share=0.45), 12 * MB, "imbalance", "FMA", 0.02),
        pytest.param(MATMUL, Timing(0.2, idle_share=0.25), 12 * MB, "compute", "FMA", 0.02, id="idle, but slow anyway"),
    ],
)
def test_verdict(work, timing, model_bytes, bound, ceiling, seconds):
    verdict = judge(work, timing, MACHINE, model_bytes)
    assert (verdict.bound, verdict.ceiling) == (bound, ceiling)
    assert verdict.ceiling_seconds == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize(
    ("work", "calls", "seconds", "bound", "least"),
    [(MATMUL, 10, 0.22, "compute", 0.2), (add(16), 1000, 1e-4, "overhead", 6.4e-7), (MATMUL, 0, 0, "overhead", 0)],
)
def test_a_kernel_in_a_loop_or_a_branch_is_judged_call_by_call(work, calls, seconds, bound, least):
    verdict = judge(work, Timing(seconds), MACHINE, work.bytes, calls)
    assert (verdict.bound, verdict.ceiling_seconds) == (bound, pytest.approx(least, rel=0.01))


def test_private_caches_add_up_and_shared_ones_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    for cpu in range(4):
        caches = [(1, "Data", "32K", cpu), (1, "Instruction", "64K", cpu), (2, "Unified", "1024K", "0-3")]
        for number, cache in enumerate(caches):
            (folder := tmp_path / f"cpu{cpu}/cache/index{number}").mkdir(parents=True)
            for name, content in zip(("level", "type", "size", "shared_cpu_list"), cache, strict=True):
                (folder / name).write_text(f"{content}\n")
    monkeypatch.setattr("tensorkiln.support.system.linux._CPUS", tmp_path)
    assert cache_capacities(3) == {"L1": 96 << 10, "L2": 1 << 20}
    monkeypatch.setattr("tensorkiln.support.system.linux._CPUS", tmp_path / "absent")
    assert list(cache_capacities(3)) == ["L1", "L2"]


def test_a_disturbed_probe_makes_no_cache_slower_than_what_lies_behind_it():
    levels = as_levels({"L1": 1, "L2": 2}, [[1, 90, 80], [50, 5, 40], [10, 9, 8]])
    assert levels == (Level("L1", 1, 50, 90, 80), Level("L2", 2, 50, 9, 40), Level("DRAM", None, 10, 9, 8))
