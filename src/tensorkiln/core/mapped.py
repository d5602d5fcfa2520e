"""Arrays that live in files, so that large weights take memory only while they are being read."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorkiln.core.dtypes import Array
from tensorkiln.support.system import system

_LARGE_BYTES = 1 << 18
"""A smaller array is not worth a system call."""
_COMPARED_BYTES = 1 << 20
_KEPT_BYTES = 256 << 20
_SPILL_FILE_BYTES = 256 << 20
"""Each mapping holds a file descriptor, so many arrays share one."""


class _FileMapping(mmap.mmap):
    """Read-only, so its pages can be dropped at any time. Dropping those of another mapping might lose data."""


def map_file(path: Path) -> Array:
    with path.open("rb") as file:
        return _map(file)


def _map(file: IO[bytes]) -> Array:
    return np.frombuffer(_FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def release(array: Array) -> None:
    """If this is a view of a file that was mapped here, give its pages back. Reading it fetches them again."""
    owner: object = array if array.nbytes >= _LARGE_BYTES else None
    while owner is not None and not isinstance(owner, _FileMapping):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    if owner is not None:
        base = np.frombuffer(owner, np.uint8).ctypes.data
        start, end = (address - base for address in byte_bounds(array))
        start -= start % mmap.PAGESIZE
        system.drop_pages(owner, start, end - start)


def have_same_bits(a: Array, b: Array) -> bool:
    """A few rows at a time, so that different arrays are told apart at once, and mapped ones are never resident."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.strides == b.strides and a.ctypes.data == b.ctypes.data:
        return True
    a, b = np.atleast_1d(a, b)
    start, count, most = 0, 1, max(len(a) * _COMPARED_BYTES // max(a.nbytes, 1), 1)
    while start < len(a) and a[start : start + count].tobytes() == b[start : start + count].tobytes():
        release(a[start : start + count])
        release(b[start : start + count])
        start, count = start + count, min(8 * count, most)
    return start >= len(a)


class Spill:
    """Keeps the first large arrays that it is given in memory, and moves later ones to temporary files."""

    def __init__(self) -> None:
        self._kept_bytes = 0
        self._file: IO[bytes] | None = None
        self._room: Array = np.empty(0, np.uint8)

    def hold(self, array: Array) -> Array:
        """An equal array with the same strides. A view stays as it is, since moving it would free nothing."""
        if array.nbytes < _LARGE_BYTES or not array.flags.owndata:
            return array
        self._kept_bytes += array.nbytes
        if self._kept_bytes <= _KEPT_BYTES:
            return array
        try:
            return self._move(array)
        except OSError:  # With no disk to spare, the memory may still be enough.
            self._file = None
            return array

    def _move(self, array: Array) -> Array:
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._file is None or size > self._room.size:
            # /tmp is often in memory itself.
            folder = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
            self._file = tempfile.TemporaryFile(prefix="tensorkiln-", dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(max(size, _SPILL_FILE_BYTES))
            self._room = _map(self._file)
        self._file.seek(-self._room.size, os.SEEK_END)
        self._file.write(array.ravel("K").view(np.uint8).data)
        self._file.flush()
        place, self._room = self._room[: array.nbytes], self._room[size:]
        return np.ndarray(array.shape, array.dtype, place, strides=array.strides)
