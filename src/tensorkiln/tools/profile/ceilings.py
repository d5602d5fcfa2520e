"""The most arithmetic and memory traffic that this machine can do in a second, measured with probes.c."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Barrier

from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import host
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.support.system import system
from tensorkiln.support.timing import repeat

_OPERATIONS = range(3)
"""As probes.c numbers them: reading, `c = a + b` and `a += b`."""
_CACHE_PATTERNS = ("unrolled",)
_DRAM_PATTERNS = (*_CACHE_PATTERNS, "skewed", "prefetching", "two_streams")
_GRAIN_BYTES = 6 * 512
"""A probe splits its memory into two or three arrays, and takes up to 512 bytes of each at a time."""
_TURN_SECONDS = 0.008
"""Long beside the 0.1 ms that threads take to start, and short enough to fall between a neighbour's bursts."""
_FEWEST_ROUNDS = 3
_FEWEST_DRAM_BYTES, _MOST_DRAM_BYTES = 256 << 20, 2 << 30


@dataclass(frozen=True)
class Level:
    """A cache or the main memory. The rates are bytes a second, read and written together, over all the threads."""

    name: str
    capacity_bytes: int | None
    read: float
    write: float
    """For `c = a + b`. The machine also fetches each line of `c`, which is not counted."""
    update: float
    """For `a += b`."""


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    levels: tuple[Level, ...]
    """The nearest first. The last has no capacity."""


class _Probe:
    """A loop for each thread, which takes a number of repeats and returns how much it did."""

    def __init__(self, loops: Sequence[Callable[[int], int]]) -> None:
        self._loops, self._repeats = loops, 1
        self.best_rate = 0.0

    def take_turn(self, pool: ThreadPoolExecutor) -> None:
        """Short trials raise the repeats until one fills most of a turn."""
        while True:
            amount, seconds = self._run(pool)
            self.best_rate = max(self.best_rate, amount / seconds)
            if seconds > _TURN_SECONDS / 2:
                return
            self._repeats = int(self._repeats * _TURN_SECONDS / seconds)

    def _run(self, pool: ThreadPoolExecutor) -> tuple[int, float]:
        together, cpus = Barrier(len(self._loops)), system.allowed_cpus()

        def timed(loop: Callable[[int], int], cpu: int) -> tuple[float, int, float]:
            # Threads that wake each other tend to be put on one CPU, and a turn is over before they are moved apart.
            system.pin_this_thread(cpu)
            together.wait()
            return time.perf_counter(), loop(self._repeats), time.perf_counter()

        try:
            starts, amounts, ends = zip(*pool.map(timed, self._loops, itertools.cycle(cpus)), strict=True)
        finally:
            together.abort()  # After Ctrl-C, a thread may be waiting for others that will never come.
        return sum(amounts), max(ends) - min(starts)


def measure_ceilings(threads: int, progress: Progress, seconds: float = 2.0) -> Ceilings:
    """The probes take turns, and each keeps its best: noise can only slow one down."""
    capacities = cache_capacities(threads)
    footprints = _footprints(list(capacities.values()))
    probes_text = Path(__file__).with_name("probes.c").read_text()
    with progress.phase("measure the machine"), ThreadPoolExecutor(threads) as pool:
        library = load_kernels(f"{prelude()}\n#define VECTOR_BYTES {host().vector_bytes}\n{probes_text}", host())
        blocks = [allocate_pages(_share(footprints[-1], threads)) for _ in range(threads)]
        # Until they are written, all pages are one page of zeros.
        list(pool.map(lambda block: block.fill(1), blocks))

        def memory_probes(operation: int, footprint: int) -> list[_Probe]:
            patterns = _DRAM_PATTERNS if footprint == footprints[-1] else _CACHE_PATTERNS
            loops = [CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64, c_int64)((name, library)) for name in patterns]
            arguments = [(block.ctypes.data, _share(footprint, threads), operation) for block in blocks]
            return [_Probe([partial(loop, *each) for each in arguments]) for loop in loops]

        arithmetic = _Probe([CFUNCTYPE(c_int64, c_int64)(("multiply_add", library))] * threads)
        memory = [[memory_probes(operation, footprint) for operation in _OPERATIONS] for footprint in footprints]

        def take_turns() -> None:
            for probes in memory:
                for probe in (arithmetic, *itertools.chain(*probes)):
                    probe.take_turn(pool)

        repeat(take_turns, seconds, fewest=_FEWEST_ROUNDS, warm_up=False)
    system.unload_library(library)
    rates = [[max(probe.best_rate for probe in patterns) for patterns in probes] for probes in memory]
    return Ceilings(arithmetic.best_rate, as_levels(capacities, rates))


def as_levels(capacities: Mapping[str, int], rates: Sequence[Sequence[float]]) -> tuple[Level, ...]:
    """Data passes through the nearer levels, so one that measured slower than a farther one was disturbed."""
    levels = enumerate([*capacities.items(), ("DRAM", None)])
    return tuple(Level(name, capacity, *map(max, zip(*rates[n:], strict=True))) for n, (name, capacity) in levels)


def cache_capacities(threads: int) -> dict[str, int]:
    """The bytes that so many threads have at each level, if they spread over its separate caches."""
    caches: dict[str, dict[str, int]] = {}
    for cpu in system.allowed_cpus():
        for level, size, sharers in system.data_caches(cpu):
            caches.setdefault(f"L{level}", {})[sharers] = size
    found = {name: sum(sorted(sizes.values(), reverse=True)[:threads]) for name, sizes in sorted(caches.items())}
    return found or {"L1": host().l1_bytes * threads, "L2": host().l2_bytes * threads}


def _footprints(capacities: Sequence[int]) -> list[int]:
    """For each cache and then for DRAM, a size that fits it with ease and overflows the one before."""
    in_caches = [
        min(own // 2, 8 * nearer) for nearer, own in zip([capacities[0], *capacities], capacities, strict=False)
    ]
    return [*in_caches, min(max(8 * capacities[-1], _FEWEST_DRAM_BYTES), _MOST_DRAM_BYTES)]


def _share(footprint: int, threads: int) -> int:
    return max(footprint // threads // _GRAIN_BYTES, 1) * _GRAIN_BYTES
