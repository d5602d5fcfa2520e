"""How much memory is free, and how much a process uses."""

from contextlib import suppress

import psutil

from tensorkiln.support.cgroups import memory_limits

_HAS_ENDED = (psutil.Error, OSError)
"""On Windows, psutil passes on some of the system's errors about a process that is just ending."""


def free_memory() -> int:
    """What can be used without swapping, within the limits of this process's control groups."""
    return int(min([psutil.virtual_memory().available, *memory_limits()]))


def own_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def tree_memory(pid: int) -> int:
    """The resident bytes of a process and of the programs that it has started. 0 once it has ended."""
    total = 0
    with suppress(*_HAS_ENDED):
        root = psutil.Process(pid)
        total = root.memory_info().rss
        for child in root.children(recursive=True):
            with suppress(*_HAS_ENDED):
                # Between fork and exec a child shows its parent's pages as its own.
                if child.exe() != root.exe():
                    total += child.memory_info().rss
    return total
