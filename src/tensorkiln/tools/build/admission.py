"""Which jobs start now, where, and with how much memory and how many cores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkiln.tools.build.freshness import Stale
from tensorkiln.tools.build.sites import Site
from tensorkiln.tools.build.state import Cost

_PYTHON_BYTES = 70_000_000
_TORCH_BYTES = 400_000_000
COMPILER_BYTES = 110_000_000
"""One clang or lld, with the pages of its own file."""
_BYTES_PER_SOURCE_BYTE = 2.2
"""The weights as they are read and as they are packed, and a little that is derived from them."""
_SECONDS_PER_SOURCE_BYTE = 1e-8
_MARGIN = 1.1
_MOST_CORES = 8
"""Most models have no more files of C than this."""


@dataclass(eq=False)
class Task:
    stale: Stale
    source_bytes: int
    seconds: float
    memory: int
    """What it is expected to need, with one core."""
    most_cores: int = _MOST_CORES
    losses: int = 0

    @classmethod
    def estimate(cls, stale: Stale, source_bytes: int, cost: Cost | None) -> "Task":
        """From the last build's cost, or else from that of a model with nothing in it, and from the growth since."""
        cost = cost or Cost(1.0, _PYTHON_BYTES + COMPILER_BYTES + _TORCH_BYTES * stale.files.is_torch, 0)
        growth = max(source_bytes - cost.source_bytes, 0)
        memory = int(cost.peak_bytes * _MARGIN + growth * _BYTES_PER_SOURCE_BYTE)
        return cls(stale, source_bytes, cost.seconds + growth * _SECONDS_PER_SOURCE_BYTE, memory)

    def ceiling(self, sites: Collection[Site]) -> int:
        """The most that it may ever have, or 0 if no site takes it."""
        job = self.stale.job
        most = max((site.memory for site in sites if site.takes(job.target)), default=0)
        return min(most, job.memory_cap or most)


@dataclass(eq=False)
class Grant:
    """What a running job holds."""

    task: Task
    site: Site
    memory: int
    ceiling: int
    cores: int = 1


def free_memory(site: Site, grants: Collection[Grant]) -> int:
    return site.memory - sum(grant.memory for grant in grants if grant.site == site)


def admit(waiting: Collection[Task], sites: Sequence[Site], running: Collection[Grant], most: int) -> list[Grant]:
    """Up to `most` new grants: the longest jobs first, and shorter ones in whatever room that leaves."""
    memory = {site: free_memory(site, running) for site in sites}
    cores = {site: site.cores - sum(grant.cores for grant in running if grant.site == site) for site in sites}
    granted: list[Grant] = []
    for task in sorted(waiting, key=lambda task: -task.seconds):
        # An estimate is only that, so a job that seems too large is still tried, with all that there is.
        ceiling = task.ceiling(sites)
        need = min(task.memory, ceiling)
        fitting = [site for site in sites if cores[site] and memory[site] >= need and site.takes(task.stale.job.target)]
        if fitting and len(granted) < most:
            site = max(fitting, key=memory.__getitem__)
            granted.append(Grant(task, site, need, ceiling))
            memory[site] -= need
            cores[site] -= 1
    # Cores that no further job can use go to these jobs' C compilers, in turns.
    for _ in range(1, _MOST_CORES):
        for grant in granted:
            room = min(memory[grant.site], grant.ceiling - grant.memory)
            if cores[grant.site] and room >= COMPILER_BYTES and grant.cores < grant.task.most_cores:
                grant.cores += 1
                grant.memory += COMPILER_BYTES
                memory[grant.site] -= COMPILER_BYTES
                cores[grant.site] -= 1
    return granted
