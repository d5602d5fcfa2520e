"""Windows on x86-64 as a host."""

from __future__ import annotations

import ctypes
import errno
import gc
import hashlib
import mmap
import msvcrt
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import threading
import time
import winreg
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from multiprocessing import connection
from pathlib import Path
from typing import Any, TypeVar

from tensorkiln.support.system.interface import Cpu, DataCache, System

assert sys.platform == "win32"  # Type checkers then read the rest only for that platform.

_T = TypeVar("_T")

_THIS_PROCESS, _THIS_THREAD, _INVALID_HANDLE = c_void_p(-1), c_void_p(-2), c_void_p(-1).value
_READ_WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING, _BACKUP_SEMANTICS = 0xC000_0000, 7, 1, 3, 0x0200_0000
_LOCK_AT_ONCE, _LOCK_EXCLUSIVELY, _ERROR_LOCK_VIOLATION = 1, 2, 33
_CREATE_SUSPENDED, _JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 4, 9, 0x2000
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
_MEM_COMMIT, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x1000, 4, 0x20

# The fields that are used of OVERLAPPED, SYSTEM_LOGICAL_PROCESSOR_INFORMATION, PROCESS_MEMORY_COUNTERS and
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
_OFFSET = struct.Struct("<16xQ8x")
_PROCESSOR = struct.Struct("<QI4xB3xII4x")
_PEAK_MEMORY = struct.Struct("<8xQ56x")
_JOB_LIMITS = struct.Struct("<16xI124x")

_LOCKED_BYTE = 1 << 62
"""A lock here also stops others' reads and writes, so it is on a byte that no file has."""
_POLL_SECONDS = 0.01
_RENAME_SECONDS = 2.0
_LOADING_SECONDS = 600
"""A library's file that is older than this, and not in use, was left by a process that has ended."""

_CPUID = bytes.fromhex("53 89c8 89d1 0fa2 418900 41895804 41894808 4189500c 5b c3")
"""`void cpuid(leaf, subleaf, uint32_t registers[4])`. No function of Windows tells of VNNI."""
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6
_EAX, _EBX, _ECX = range(3)
_FEATURES = {
    "fma": (1, 0, _ECX, 12, _YMM_STATE),
    "f16c": (1, 0, _ECX, 29, _YMM_STATE),
    "avx2": (7, 0, _EBX, 5, _YMM_STATE),
    "avx_vnni": (7, 1, _EAX, 4, _YMM_STATE),
    "avx512f": (7, 0, _EBX, 16, _ZMM_STATE),
    "avx512dq": (7, 0, _EBX, 17, _ZMM_STATE),
    "avx512cd": (7, 0, _EBX, 28, _ZMM_STATE),
    "avx512bw": (7, 0, _EBX, 30, _ZMM_STATE),
    "avx512vl": (7, 0, _EBX, 31, _ZMM_STATE),
    "avx512_vnni": (7, 0, _ECX, 11, _ZMM_STATE),
}
"""The leaf, the subleaf, the register and the bit, and then the registers that the system must save."""

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.argtypes = (c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p)
_kernel32.CreateFileW.restype = _kernel32.CreateJobObjectW.restype = _kernel32.VirtualAlloc.restype = c_void_p
_kernel32.GetEnabledXStateFeatures.restype = c_uint64


class Windows(System):
    program_suffix = ".exe"

    def __init__(self) -> None:
        self._jobs: dict[int, c_void_p] = {}
        """By the id of the process that each was made for. Closing one ends its processes, as our own end does."""

    def cpu(self) -> Cpu:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            name, kind = (winreg.QueryValueEx(key, value)[0] for value in ("ProcessorNameString", "Identifier"))
        sizes = {level: size for level, size, _ in self.data_caches(0)}
        return Cpu(" ".join(name.split()), frozenset(_cpu_flags()), sizes, kind.startswith("AMD64 Family 25 "))

    def data_caches(self, cpu: int) -> Iterator[DataCache]:
        size = c_uint32()
        _kernel32.GetLogicalProcessorInformation(None, byref(size))
        records = ctypes.create_string_buffer(size.value)
        if _kernel32.GetLogicalProcessorInformation(records, byref(size)):
            for mask, relation, level, capacity, kind in _PROCESSOR.iter_unpack(records.raw):
                if relation == _RELATION_CACHE and mask >> cpu & 1 and kind != _INSTRUCTION_CACHE:
                    yield DataCache(level, capacity, hex(mask))

    def allowed_cpus(self) -> list[int]:
        allowed, every = c_size_t(), c_size_t()
        _kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed), byref(every))
        # A mask covers one group of 64 CPUs, and is empty for a process that has threads in several.
        return [cpu for cpu in range(64) if allowed.value >> cpu & 1] or super().allowed_cpus()

    def pin_this_thread(self, cpu: int) -> None:
        _kernel32.SetThreadAffinityMask(_THIS_THREAD, c_size_t(1 << cpu))

    def map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def close_unused_mappings(self) -> None:
        """A graph has cycles, so the arrays that it held outlive it until the next collection."""
        gc.collect()

    def peak_memory(self) -> int:
        counters = ctypes.create_string_buffer(_PEAK_MEMORY.size)
        _check(_kernel32.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, len(counters)))
        return int(_PEAK_MEMORY.unpack(counters.raw)[0])

    def load_library(self, code: bytes) -> ctypes.CDLL:
        """Its file cannot be removed while it is loaded, so a later load removes any that a process has left."""
        for file in _own_folder().glob("*.dll"):
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - _LOADING_SECONDS:
                    file.unlink()
        file = _own_folder() / f"{os.urandom(8).hex()}.dll"
        file.write_bytes(code)
        return ctypes.CDLL(str(file))

    def unload_library(self, library: ctypes.CDLL) -> None:
        _kernel32.FreeLibrary(c_void_p(library._handle))
        with suppress(OSError):
            os.unlink(library._name)

    def open_movable(self, path: str, flags: int) -> int:
        return _open_shared(path, _READ_WRITE, _CREATE_NEW if flags & os.O_CREAT else _OPEN_EXISTING, 0)

    def hold_folder(self, folder: Path) -> int:
        return _open_shared(folder, 0, _OPEN_EXISTING, _BACKUP_SEMANTICS)

    def open_folder_lock(self, folder: Path) -> int:
        """A folder cannot be locked. A file of this user's stands for it."""
        name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()[:16]
        return os.open(_own_folder() / f"{name}.lock", os.O_RDWR | os.O_CREAT)

    def lock(self, descriptor: int, wait: bool) -> bool:
        """It waits by polling, since Ctrl-C would not interrupt the system's wait."""
        handle = c_void_p(msvcrt.get_osfhandle(descriptor))
        place = ctypes.create_string_buffer(_OFFSET.pack(_LOCKED_BYTE))
        while not _kernel32.LockFileEx(handle, _LOCK_EXCLUSIVELY | _LOCK_AT_ONCE, 0, 1, 0, place):
            _check(ctypes.get_last_error() == _ERROR_LOCK_VIOLATION)
            if not wait:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def rename(self, source: Path, destination: Path) -> None:
        """It is refused while anyone reads the files, as a load or a virus scanner does for a moment."""
        deadline = time.monotonic() + _RENAME_SECONDS
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return super().rename(source, destination)
            time.sleep(_POLL_SECONDS)
        return super().rename(source, destination)

    def least_environment(self) -> Mapping[str, str]:
        return {name: os.environ[name] for name in ("SYSTEMROOT", "TEMP", "TMP") if name in os.environ}

    def split_command(self, text: str) -> list[str]:
        """A backslash is part of a path, and escapes nothing."""
        words = shlex.shlex(text, posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""
        return list(words)

    def start_group(
        self, command: Sequence[str], inherited: Sequence[int] = (), **options: Any
    ) -> subprocess.Popen[bytes]:
        for handle in inherited:
            os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [*inherited]})
        # It stays suspended until it is in the job, so that whatever it starts is in there too.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | _CREATE_SUSPENDED
        process = subprocess.Popen(command, startupinfo=startup, creationflags=flags, **options)
        job, started = c_void_p(_kernel32.CreateJobObjectW(None, None)), c_void_p(vars(process)["_handle"])
        self._jobs[process.pid], limits = job, _JOB_LIMITS.pack(_KILL_ON_JOB_CLOSE)
        try:
            _check(_kernel32.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, limits, len(limits)))
            _check(_kernel32.AssignProcessToJobObject(job, started))
        except OSError:
            process.kill()
            raise
        ctypes.WinDLL("ntdll").NtResumeProcess(started)
        return process

    def inherited_connection(self, number: int, writable: bool) -> Any:
        return connection.PipeConnection(number, writable=writable)

    def kill_group(self, leader: int) -> None:
        if leader == os.getpid():
            os._exit(1)  # The parent's job takes the others.
        if job := self._jobs.pop(leader, None):
            _kernel32.TerminateJobObject(job, 1)
            _kernel32.CloseHandle(job)

    def read_pipe(self, descriptor: int, most: int, seconds: float) -> bytes:
        return _within(seconds, os.read, descriptor, most)

    def write_pipe(self, descriptor: int, data: memoryview, seconds: float) -> int:
        try:
            return _within(seconds, os.write, descriptor, data)
        except OSError as error:
            if error.errno == errno.EINVAL:  # That is how the C library reports a pipe with no reader.
                raise BrokenPipeError from error
            raise


def _check(succeeded: object) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


def _cpu_flags() -> set[str]:
    size, registers = c_size_t(len(_CPUID)), (c_uint32 * 4)()
    _check(code := _kernel32.VirtualAlloc(None, size, _MEM_COMMIT, _PAGE_READWRITE))
    ctypes.memmove(code, _CPUID, len(_CPUID))
    _check(_kernel32.VirtualProtect(c_void_p(code), size, _PAGE_EXECUTE_READ, byref(c_uint32())))

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        ctypes.CFUNCTYPE(None, c_uint32, c_uint32, c_void_p)(code)(leaf, subleaf, registers)
        return list(registers)

    highest_leaf, saved = cpuid(0, 0)[_EAX], _kernel32.GetEnabledXStateFeatures()
    return {
        flag
        for flag, (leaf, subleaf, register, bit, state) in _FEATURES.items()
        if leaf <= highest_leaf and saved & state == state and cpuid(leaf, subleaf)[register] >> bit & 1
    }


def _own_folder() -> Path:
    folder = Path(tempfile.gettempdir(), "tensorkiln")
    folder.mkdir(exist_ok=True)
    return folder


def _open_shared(path: str | Path, access: int, disposition: int, flags: int) -> int:
    """Python's own `open` does not let a file be renamed or removed meanwhile."""
    handle = _kernel32.CreateFileW(str(path), access, _SHARE_ALL, None, disposition, flags, None)
    if handle == _INVALID_HANDLE:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = str(path)
        raise error
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _within(seconds: float, transfer: Callable[[int, Any], _T], descriptor: int, argument: object) -> _T:
    """An anonymous pipe cannot be polled, so a thread waits. Its own descriptor lets the caller's be closed."""
    outcome: Future[_T] = Future()
    own = os.dup(descriptor)

    def run() -> None:
        try:
            outcome.set_result(transfer(own, argument))
        except OSError as error:
            outcome.set_exception(error)
        finally:
            os.close(own)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)
