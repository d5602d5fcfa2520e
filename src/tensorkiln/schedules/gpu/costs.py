"""The model of a GPU that its families' estimates share. Times are in cycles of a multiprocessor."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.gpu import Gpu
from tensorkiln.kernel.matrix_instructions import LANES, MatrixInstruction
from tensorkiln.schedules.costs import blocks

LAUNCH_CYCLES = 2500
"""From the end of one kernel to the end of a next that only copies a word."""
TRIP_CYCLES = 700
"""To the L2 cache or to memory, and back."""
BARRIER_CYCLES = 120
GLOBAL_BYTES_PER_CYCLE = 32
SHARED_BYTES_PER_CYCLE = 128
_REGISTERS = 1 << 16
_MOST_WARPS = 64


def most_accumulators(instruction: MatrixInstruction, gpu: Gpu) -> int:
    """In a thread. It has 255 registers, or on a phone as few as 64."""
    words = 128 if instruction.uses_tensor_cores else 64 if gpu.has_warps else 32
    return words * 4 // max(instruction.accumulator.bytes, 4)


@dataclass(frozen=True)
class BlockWork:
    """What one block needs and does."""

    warps: int
    registers: int
    """In each thread."""
    shared_bytes: int
    arithmetic: float
    """In cycles, if it had the multiprocessor to itself and never waited."""
    shared_traffic: float
    global_traffic: float
    trips: float
    """How often it waits for global memory."""
    barriers: float

    def cycles(self, count: int, gpu: Gpu) -> float:
        """Of a launch of `count`. Blocks that are resident together hide each other's waiting."""
        limits = (
            gpu.resident_shared_bytes // (self.shared_bytes + 1024),
            _REGISTERS // (LANES * self.warps * min(self.registers, 255)),
            _MOST_WARPS // self.warps,
        )
        each = blocks(count, gpu.multiprocessors)
        resident = max(min(*limits, each), 1)
        uses = (
            self.arithmetic,
            self.shared_traffic / SHARED_BYTES_PER_CYCLE,
            self.global_traffic / GLOBAL_BYTES_PER_CYCLE,
        )
        busy = max(uses) + 0.3 * (sum(uses) - max(uses))
        waiting = (self.trips + 1) * TRIP_CYCLES + self.barriers * BARRIER_CYCLES
        return LAUNCH_CYCLES + each * busy + each / resident * waiting
