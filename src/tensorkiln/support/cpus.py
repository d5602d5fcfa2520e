"""The CPUs that this process may use."""

import os
from contextlib import suppress
from pathlib import Path

from tensorkiln.support.cgroups import cpu_quotas

_shares: list[int] = []


def allowed_cpus() -> list[int]:
    """Their numbers, from the affinity mask where the system has one."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cpus() -> int:
    """The smallest of the affinity mask, the control groups' quota and this process's share."""
    return min([len(allowed_cpus()), *cpu_quotas(), *_shares])


def limit_cpus(share: int) -> None:
    """For a process that is one of several jobs. Unlike an affinity mask, this leaves the system to place its work."""
    _shares.append(share)


def pin_this_thread(cpu: int) -> None:
    os.sched_setaffinity(0, {cpu})


def seconds_queued() -> float:
    """How long this process's threads have waited for a CPU, if the system keeps count."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
