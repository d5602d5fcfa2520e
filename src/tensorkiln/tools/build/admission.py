"""Which jobs start now, where, and with how much memory and how many cores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkiln.tools.build.executors import Builder
from tensorkiln.tools.build.freshness import Stale
from tensorkiln.tools.build.state import Cost

_PYTHON_BYTES = 70_000_000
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
        cost = cost or Cost(1.0, _PYTHON_BYTES + COMPILER_BYTES + stale.files.reader_bytes, 0)
        growth = max(source_bytes - cost.source_bytes, 0)
        memory = int(cost.peak_bytes * _MARGIN + growth * _BYTES_PER_SOURCE_BYTE)
        return cls(stale, source_bytes, cost.seconds + growth * _SECONDS_PER_SOURCE_BYTE, memory)

    def ceiling(self, builders: Collection[Builder]) -> int:
        """The most that it may ever have, or 0 if no builder takes it."""
        job = self.stale.job
        most = max((builder.memory for builder in builders if builder.takes(job.target)), default=0)
        return min(most, job.memory_cap or most)


@dataclass(eq=False)
class Grant:
    """What a running job holds."""

    task: Task
    builder: Builder
    memory: int
    ceiling: int
    cores: int = 1


def spare_memory(builder: Builder, grants: Collection[Grant]) -> int:
    return builder.memory - sum(grant.memory for grant in grants if grant.builder == builder)


def admit(waiting: Collection[Task], builders: Sequence[Builder], running: Collection[Grant], most: int) -> list[Grant]:
    """Up to `most` new grants: the longest jobs first, and shorter ones in whatever room that leaves."""
    memory = {builder: spare_memory(builder, running) for builder in builders}
    cores = {each: each.cores - sum(grant.cores for grant in running if grant.builder == each) for each in builders}
    granted: list[Grant] = []
    for task in sorted(waiting, key=lambda task: -task.seconds):
        # An estimate is only that, so a job that seems too large is still tried, with all that there is.
        ceiling = task.ceiling(builders)
        need = min(task.memory, ceiling)
        fitting = [b for b in builders if cores[b] and memory[b] >= need and b.takes(task.stale.job.target)]
        if fitting and len(granted) < most:
            builder = max(fitting, key=memory.__getitem__)
            granted.append(Grant(task, builder, need, ceiling))
            memory[builder] -= need
            cores[builder] -= 1
    # Cores that no further job can use go to these jobs' C compilers, in turns.
    for _ in range(1, _MOST_CORES):
        for grant in granted:
            room = min(memory[grant.builder], grant.ceiling - grant.memory)
            if cores[grant.builder] and room >= COMPILER_BYTES and grant.cores < grant.task.most_cores:
                grant.cores += 1
                grant.memory += COMPILER_BYTES
                memory[grant.builder] -= COMPILER_BYTES
                cores[grant.builder] -= 1
    return granted
