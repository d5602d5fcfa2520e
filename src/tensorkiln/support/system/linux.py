"""Linux as a host."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from tensorkiln.support.system.interface import Cpu, DataCache
from tensorkiln.support.system.posix import Posix

_CPUS = Path("/sys/devices/system/cpu")
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Linux(Posix):
    def cpu(self) -> Cpu:
        try:
            with open("/proc/cpuinfo") as lines:
                first = "".join(takewhile(str.strip, lines))
        except OSError:
            first = ""
        return linux_cpu(first, _CPUS / "cpu0/cache")

    def data_caches(self, cpu: int) -> Iterator[DataCache]:
        return _data_caches(_CPUS / f"cpu{cpu}/cache")

    def allowed_cpus(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))

    def pin_this_thread(self, cpu: int) -> None:
        os.sched_setaffinity(0, {cpu})

    def seconds_queued(self) -> float:
        nanoseconds = 0
        for file in Path("/proc/self/task").glob("*/schedstat"):
            with suppress(OSError):  # The thread has just ended.
                nanoseconds += int(file.read_text().split()[1])
        return nanoseconds / 1e9

    def prefer_huge_pages(self, mapping: mmap.mmap) -> None:
        with suppress(OSError, AttributeError):  # The kernel, or Python, was built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)

    def peak_memory(self) -> int:
        """getrusage would count the parent's, as of the fork."""
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))

    def load_library(self, code: bytes) -> ctypes.CDLL:
        """It touches no disk."""
        if not hasattr(os, "memfd_create"):
            return super().load_library(code)
        with open(os.memfd_create("tensorkiln"), "wb") as file:
            file.write(code)
            file.flush()
            # Descriptor numbers recur, so the path also has the load's number in binary, with "/" and "./" for digits.
            spelling = f"{next(self._load_numbers):b}".replace("0", "/").replace("1", "./")
            return ctypes.CDLL(f"/proc/self/fd/{spelling}{file.fileno()}")

    def hold_folder(self, folder: Path) -> int:
        return os.open(folder, os.O_PATH)

    def exchange(self, a: Path, b: Path) -> bool:
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        return rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0


def linux_cpu(cpuinfo: str, caches: Path) -> Cpu:
    """From one CPU's paragraph of /proc/cpuinfo, and its folder of caches."""
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in cpuinfo.splitlines())}
    arm_name = " ".join(facts[key] for key in ("CPU implementer", "CPU part") if key in facts)
    name = " ".join(facts.get("model name", "").split()) or f"{platform.machine()} {arm_name}".strip()
    sizes = {level: size for level, size, _ in _data_caches(caches)}
    flags = frozenset((facts.get("flags") or facts.get("Features", "")).split())
    return Cpu(name, flags, sizes, (facts.get("vendor_id"), facts.get("cpu family")) == ("AuthenticAMD", "25"))


def _data_caches(caches: Path) -> Iterator[DataCache]:
    for folder in caches.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / file).read_text().strip() for file in ("level", "type", "size"))
            listed = folder / "shared_cpu_list"
            sharers = listed.read_text() if listed.exists() else ""
            if kind != "Instruction":
                yield DataCache(int(level), int(size.removesuffix("K")) << 10, sharers)
