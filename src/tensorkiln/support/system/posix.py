"""What Linux and macOS have in common."""

from __future__ import annotations

import ctypes
import fcntl
import itertools
import mmap
import os
import select
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.support.system.interface import System

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class Posix(System):
    _load_numbers = itertools.count()
    """dlopen returns the old library for a path that it has seen, so each load needs a path of its own."""

    def map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def drop_pages(self, mapping: mmap.mmap, start: int, size: int) -> None:
        with suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, start, size)

    def load_library(self, code: bytes) -> ctypes.CDLL:
        with tempfile.NamedTemporaryFile(prefix=f"tensorkiln-{next(self._load_numbers)}-") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)

    def unload_library(self, library: ctypes.CDLL) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))

    def hold_folder(self, folder: Path) -> int:
        return os.open(folder, os.O_RDONLY)

    def open_folder_lock(self, folder: Path) -> int:
        return os.open(folder, os.O_RDONLY)

    def lock(self, descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def unlock(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def split_command(self, text: str) -> list[str]:
        return shlex.split(text)

    def start_group(
        self, command: Sequence[str], inherited: Sequence[int] = (), **options: Any
    ) -> subprocess.Popen[bytes]:
        # A session of its own also has no terminal, so a prompt fails instead of waiting.
        return subprocess.Popen(command, pass_fds=inherited, start_new_session=True, **options)

    def inherited_connection(self, number: int, writable: bool) -> Connection:
        from multiprocessing.connection import Connection  # Loading a model need not wait for this.

        return Connection(number, writable=writable)

    def kill_group(self, leader: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second if all of them have ended.
            os.killpg(leader, signal.SIGKILL)

    def read_pipe(self, descriptor: int, most: int, seconds: float) -> bytes:
        _await(descriptor, select.POLLIN, seconds)
        return os.read(descriptor, most)

    def write_pipe(self, descriptor: int, data: memoryview, seconds: float) -> int:
        os.set_blocking(descriptor, False)
        _await(descriptor, select.POLLOUT, seconds)
        try:
            return os.write(descriptor, data)
        except BlockingIOError:
            return 0


def _await(descriptor: int, event: int, seconds: float) -> None:
    poll = select.poll()
    poll.register(descriptor, event)
    if not poll.poll(seconds * 1000):
        raise TimeoutError
