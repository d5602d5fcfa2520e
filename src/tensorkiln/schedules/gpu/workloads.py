"""What the families that tile have in common: a workload offers tilings, and the estimates choose among them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Generic

from tensorkiln.core.gpu import Gpu
from tensorkiln.core.symbolic import Size, highest, lowest
from tensorkiln.kernel.matrix_instructions import MatrixInstruction
from tensorkiln.schedules.family import Config, KernelFamily, Specialization
from tensorkiln.schedules.gpu.costs import BlockWork

_MOST_CANDIDATES = 48
_FULL_GRID = 108
"""The multiprocessors of an A100. A larger GPU loses less by idling a few than by the smaller tiles that fill it."""
_UNDERFILLED_PENALTY = 1.5
_FAR = 32
"""How many times larger or smaller than the typical sizes the second tiling's are."""
_WORTH_A_KERNEL = 1.5


@dataclass(frozen=True)
class Workload(ABC, Generic[Config]):
    """A kernel's work at some sizes, as `batch` matrix products with `rows` rows each."""

    gpu: Gpu
    instruction: MatrixInstruction
    batch: int
    rows: int

    @abstractmethod
    def tilings(self) -> Iterator[Config]:
        """Some may need more shared memory than there is."""

    @abstractmethod
    def blocks(self, tiling: Config) -> int: ...

    @abstractmethod
    def block_work(self, tiling: Config) -> BlockWork: ...

    def cycles(self, tiling: Config) -> float:
        """A GPU that could be filled is not to be left partly idle."""
        count = self.blocks(tiling)
        is_full = count >= min(self.gpu.multiprocessors, _FULL_GRID)
        return self.block_work(tiling).cycles(count, self.gpu) * (1 if is_full else _UNDERFILLED_PENALTY)


@lru_cache(256)
def best_tilings(work: Workload[Config]) -> list[Config]:
    """From the lowest estimate."""
    fitting = (tiling for tiling in work.tilings() if work.block_work(tiling).shared_bytes <= work.gpu.shared_bytes)
    return sorted(fitting, key=work.cycles)[:_MOST_CANDIDATES]


@dataclass(frozen=True)
class TiledFamily(KernelFamily[Config]):
    workload: Workload[Config]
    """At the typical sizes."""
    batch: Size
    rows: Size

    def configs(self) -> Iterator[Config]:
        return iter(best_tilings(self.workload))

    def cycles(self, config: Config) -> float:
        return self.workload.cycles(config)

    def specialization(self, config: Config) -> Specialization | None:
        """Tiles for a small result are several times too slow for a large one, so symbolic sizes get two tilings."""
        size, typical = self.batch * self.rows, self.workload.batch * self.workload.rows
        found = []
        for far in sorted({min(typical * _FAR, highest(size)), max(typical // _FAR, lowest(size), 1)} - {typical}):
            other = best_tilings(there := self._at(far))[0]
            found.append((there.cycles(config) / there.cycles(other), far, other))
        gain, far, other = max(found, key=lambda each: each[0], default=(0, typical, config))
        if gain < _WORTH_A_KERNEL:
            return None
        between = (round(typical * (far / typical) ** (n / 8)) for n in range(1, 9))
        first = next(each for each in between if self._at(each).cycles(other) < self._at(each).cycles(config))
        margin = size - max(first, typical + 1) if far > typical else min(first, typical - 1) - size
        return Specialization(margin, self.schedule(other))

    def _at(self, size: int) -> Workload[Config]:
        """The workload with this many rows in all."""
        work = self.workload
        if isinstance(self.rows, int) or (size > work.batch * work.rows and not isinstance(self.batch, int)):
            return replace(work, batch=max(size // work.rows, 1))
        return replace(work, rows=max(size // work.batch, 1))
