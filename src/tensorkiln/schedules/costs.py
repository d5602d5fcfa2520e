"""The machine model that every family's estimate shares. All figures are in cycles of one core."""

from collections.abc import Iterator

from tensorkiln.core.symbolic import Size, typical

L2_BYTES_PER_CYCLE = 24
SHARED_BYTES_PER_CYCLE = 10
"""From the last-level cache, or from another core."""
MEMORY_BYTES_PER_CYCLE = 4.5
TASK_CYCLES = 120
"""Claiming a task, calling it, and the mispredicted branches at its end."""
STEP_CYCLES = 1500
"""Every thread waiting for a step's last task, and hearing of it."""
SHARING_CYCLES = 2500
"""Operands going to another core and results coming back. A step of about a microsecond is faster as one task."""
PART_ROW_CYCLES = 150
"""Copying part of an image's row: its length varies between tasks, and the hardware prefetcher starts afresh."""
TASK_WORK_CYCLES = 12_000
"""A task of this length loses 1% to its own overhead."""


def sized(size: Size) -> int:
    """The typical size, at least 1 so that estimates can divide by it."""
    return max(typical(size), 1)


def blocks(extent: int, block: int) -> int:
    return -(-extent // block)


def whole_and_rest(extent: Size, block: int) -> tuple[float, int]:
    """The whole blocks in an extent, and what is left. A symbolic extent is not credited with a lucky typical size."""
    if isinstance(extent, int) or sized(extent) == 1:
        return divmod(sized(extent), block)
    return (sized(extent) + (block - 1) / 2) / block, 0


def as_tasks(cycles: float, tasks: int) -> float:
    """The cost of a step. Threads end about a task apart. Only a run knows their count, which is seldom odd."""
    overhead = TASK_CYCLES * tasks + STEP_CYCLES + SHARING_CYCLES * (tasks > 1)
    return cycles * (1 + 0.4 * (1 + tasks % 2) / tasks) + overhead


def even_blocks(extent: int) -> Iterator[int]:
    """The block sizes that cut an extent into 1, 2, 4, 8 ... nearly equal parts."""
    parts = 1
    while (block := blocks(extent, parts)) > 1:
        yield block
        parts *= 2
    yield 1
