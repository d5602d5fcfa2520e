"""The weight pool: every constant that kernels read, in the layout they read it in."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.core.dtypes import Array

ALIGNMENT = 64
"""A cache line, and the widest vector. Every buffer in the pool and in the arena starts on one."""


class WeightPool:
    """Hands out offsets at once, and produces the bytes only when they have somewhere to go."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._writers: list[tuple[int, int, Callable[[Array], None]]] = []
        self._end = 0

    @property
    def size(self) -> int:
        """In bytes. Kernels may read one vector past a weight's end, so one more follows the last."""
        return self._end + ALIGNMENT

    def add(self, key: Hashable, size: int, write: Callable[[Array], None]) -> int:
        """The offset of the weight `key`. If it is new, `write` will fill its `size` zeroed bytes."""
        if key not in self._offsets:
            self._offsets[key] = self._end
            self._writers.append((self._end, size, write))
            self._end += -(-size // ALIGNMENT) * ALIGNMENT
        return self._offsets[key]

    def write_into(self, pool: Array) -> None:
        """Fill a zeroed uint8 array of `size` bytes."""
        # NumPy copies without the GIL, and two threads are enough to fill the memory bus.
        with ThreadPoolExecutor(2) as threads:
            jobs = [threads.submit(write, pool[offset : offset + size]) for offset, size, write in self._writers]
        for job in jobs:
            job.result()
