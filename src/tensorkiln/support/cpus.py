"""How many CPUs this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

_shares: list[int] = []


def usable_cpus() -> int:
    """The smallest of the affinity mask, the control groups' quota and this process's share."""
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    if not hasattr(os, "sched_getaffinity"):  # macOS has neither.
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *quotas, *_shares])


def limit_cpus(share: int) -> None:
    """For a process that is one of several jobs. Unlike an affinity mask, this leaves the system to place its work."""
    _shares.append(share)


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The quota, in whole CPUs, of each control group that holds this process."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1 or 2
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            try:
                text = " ".join((mount / controllers / ancestor / file).read_text() for file in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):  # not visible from this container, or "max"
                continue
            if quota > 0:
                # Rounded down: workers spin, so one more would get the whole group throttled.
                yield max(1, quota // period)
