"""What the rest of the package may ask of an operating system. The defaults are for one that has no better way."""

from __future__ import annotations

import ctypes
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from subprocess import Popen


@dataclass(frozen=True)
class Cpu:
    name: str
    flags: frozenset[str]
    """As Linux names them."""
    cache_bytes: dict[int, int]
    """One core's share of each data cache that is known, by level."""
    is_zen3_or_4: bool = False


class DataCache(NamedTuple):
    level: int
    bytes: int
    sharers: str
    """Equal for the CPUs that share it."""


class System(ABC):
    # The processor

    @abstractmethod
    def cpu(self) -> Cpu: ...

    def data_caches(self, cpu: int) -> Iterator[DataCache]:
        return iter(())

    def allowed_cpus(self) -> list[int]:
        """Their numbers."""
        return [*range(os.cpu_count() or 1)]

    def pin_this_thread(self, cpu: int) -> None:  # noqa: B027
        """Where the system lets a thread choose."""

    def seconds_queued(self) -> float:
        """How long this process's threads have waited for a CPU, if the system keeps count."""
        return 0.0

    # Memory

    @abstractmethod
    def map_pages(self, size: int) -> mmap.mmap:
        """Zeros, of which a forked child gets its own copy."""

    def prefer_huge_pages(self, mapping: mmap.mmap) -> None:  # noqa: B027
        """Where a program may ask for them."""

    def drop_pages(self, mapping: mmap.mmap, start: int, size: int) -> None:  # noqa: B027
        """Advise that these pages of a mapped file will not be read soon."""

    def close_unused_mappings(self) -> None:  # noqa: B027
        """Where a file cannot be changed or removed while it is mapped."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this process has had resident."""

    # Libraries

    @abstractmethod
    def load_library(self, code: bytes) -> ctypes.CDLL:
        """Load a private copy of a library. It stays until `unload_library`."""

    @abstractmethod
    def unload_library(self, library: ctypes.CDLL) -> None:
        """None of its functions may be running, or be called again."""

    # Files

    def open_movable(self, path: str, flags: int) -> int:
        """An opener for the modes `xb` and `r+b`. The file may be renamed or removed while it is open."""
        return os.open(path, flags, 0o666)

    @abstractmethod
    def hold_folder(self, folder: Path) -> int:
        """A descriptor for `os.fstat`. While it is open, no other folder can get the same identity."""

    @abstractmethod
    def open_folder_lock(self, folder: Path) -> int:
        """A descriptor whose lock stands for the folder."""

    @abstractmethod
    def lock(self, descriptor: int, wait: bool) -> bool:
        """Hold an open file until it is closed. False if another holds it. It stops nobody's reads or writes."""

    def unlock(self, descriptor: int) -> None:  # noqa: B027
        """Before closing, where a child that was forked meanwhile would otherwise go on holding the lock."""

    def rename(self, source: Path, destination: Path) -> None:
        """A file at the destination is replaced."""
        source.replace(destination)

    def exchange(self, a: Path, b: Path) -> bool:
        """Swap two folders in one step. False where that cannot be done."""
        return False

    # Processes

    program_suffix = ""

    def least_environment(self) -> Mapping[str, str]:
        """The variables without which a program may not start."""
        return {}

    @abstractmethod
    def split_command(self, text: str) -> list[str]:
        """As the system's users quote one. Raises ValueError."""

    @abstractmethod
    def start_group(self, command: Sequence[str], inherited: Sequence[int] = (), **options: Any) -> Popen[bytes]:
        """Start a process that Ctrl-C does not reach. It gets the connections whose `fileno` is in `inherited`."""

    @abstractmethod
    def inherited_connection(self, number: int, writable: bool) -> Connection:
        """The child's end of one of those."""

    @abstractmethod
    def kill_group(self, leader: int) -> None:
        """End a process of `start_group`, which may be this one, with all that it has started."""

    @abstractmethod
    def read_pipe(self, descriptor: int, most: int, seconds: float) -> bytes:
        """What has come, or nothing at the end. Raises TimeoutError, after which the pipe is of no more use."""

    @abstractmethod
    def write_pipe(self, descriptor: int, data: memoryview, seconds: float) -> int:
        """How much was written. Raises TimeoutError likewise, or BrokenPipeError."""
