"""What the schedules know about a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    """A launch with fewer blocks leaves some of them idle."""
    shared_bytes: int
    """The most shared memory that a block may have."""
    resident_shared_bytes: int
    """What the blocks on one multiprocessor may have between them."""
    has_warps: bool = True
    """Threads run in warps of 32, which have shuffles and tensor cores."""


PHONE = Gpu(8, 32 << 10, 32 << 10, has_warps=False)
"""Any OpenCL device is taken for one of these. The shared memory is the least that OpenCL promises."""

# The limits are those of the CUDA programming guide. The multiprocessors are those of the named card.
NVIDIA = {
    75: Gpu(40, 64 << 10, 64 << 10),  # T4
    80: Gpu(108, 163 << 10, 164 << 10),  # A100
    86: Gpu(84, 99 << 10, 100 << 10),  # A40
    87: Gpu(16, 163 << 10, 164 << 10),  # Jetson AGX Orin
    89: Gpu(128, 99 << 10, 100 << 10),  # RTX 4090
    90: Gpu(132, 227 << 10, 228 << 10),  # H100
    100: Gpu(148, 227 << 10, 228 << 10),  # B200
    120: Gpu(170, 99 << 10, 100 << 10),  # RTX 5090
}
"""By architecture: 90 is sm_90."""


def common_to(architectures: Sequence[int]) -> Gpu:
    """One kernel serves them all, so it must fit the smallest and should fill the largest."""
    gpus = [NVIDIA[architecture] for architecture in architectures]
    largest = max(gpus, key=lambda gpu: gpu.multiprocessors)
    return Gpu(largest.multiprocessors, min(gpu.shared_bytes for gpu in gpus), largest.resident_shared_bytes)
