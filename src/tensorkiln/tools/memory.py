"""How much memory is free, and how much a process uses."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_memory() -> int:
    """What can be used without swapping, within the limits of this process's control groups."""
    limits = cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return int(min([psutil.virtual_memory().available, *limits]))


def cgroup_limits(membership: Path, mount: Path) -> Iterator[int]:
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                file = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
                group = Path(name.lstrip("/"))
                for ancestor in (group, *group.parents):
                    with suppress(OSError, ValueError):  # not visible from this container, or "max"
                        yield int((mount / controllers / ancestor / file).read_text())


def own_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def tree_memory(pid: int) -> int:
    """The resident bytes of a process and of the programs that it has started. 0 once it has ended."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        total = root.memory_info().rss
        for child in root.children(recursive=True):
            with suppress(psutil.Error):
                # Between fork and exec a child shows its parent's pages as its own.
                if child.exe() != root.exe():
                    total += child.memory_info().rss
    return total
