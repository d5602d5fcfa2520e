"""The limits that Linux's control groups, and so containers, put on this process. Elsewhere there are none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quotas() -> list[int]:
    """In whole CPUs, rounded down: our threads spin, so one more would get the whole group throttled."""
    settings = _settings("cpu", version_1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], version_2=["cpu.max"])
    return [max(1, quota // period) for quota, period in settings if quota > 0]


def memory_limits() -> list[int]:
    return [limit for (limit,) in _settings("memory", version_1=["memory.limit_in_bytes"], version_2=["memory.max"])]


def _settings(controller: str, version_1: Sequence[str], version_2: Sequence[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each group that holds this process."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group, files = Path(name.lstrip("/")), version_1 if controllers else version_2
                for folder in (_MOUNT / controllers / ancestor for ancestor in (group, *group.parents)):
                    with suppress(OSError, ValueError):  # not visible from this container, or "max"
                        yield [int(word) for file in files for word in (folder / file).read_text().split()]
