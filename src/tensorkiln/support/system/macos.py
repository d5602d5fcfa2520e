"""macOS on Apple silicon as a host."""

import ctypes
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.support.system.interface import Cpu, DataCache
from tensorkiln.support.system.posix import Posix

_FEATURES = {"asimddp": "DotProd", "fphp": "FP16", "asimdhp": "FP16", "i8mm": "I8MM"}
_RENAME_SWAP = 2


class MacOs(Posix):
    """Level 0 of performance is that of the fastest cores, a cluster of which shares one L2."""

    def cpu(self) -> Cpu:
        sharers = {1: 1, 2: _cpus_per_l2()}
        return Cpu(
            _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine(),
            frozenset(flag for flag, name in _FEATURES.items() if _number(f"hw.optional.arm.FEAT_{name}")),
            {level: size // sharers[level] for level, size, _ in self.data_caches(0)},
        )

    def data_caches(self, cpu: int) -> Iterator[DataCache]:
        for level, name, owner in ((1, "l1dcachesize", cpu), (2, "l2cachesize", cpu // _cpus_per_l2())):
            if size := _number(f"hw.perflevel0.{name}"):
                yield DataCache(level, size, str(owner))

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes, where Linux counts KiB

    def exchange(self, a: Path, b: Path) -> bool:
        return bool(ctypes.CDLL(None).renamex_np(bytes(a), bytes(b), _RENAME_SWAP) == 0)


def _cpus_per_l2() -> int:
    return max(_number("hw.perflevel0.cpusperl2"), 1)


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _sysctl(name: str) -> bytes:
    """Empty where the system has no such entry."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
