"""Passes over large files, shared among the CPUs. They are most of the time that it takes to open a cached session."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from tensorkiln.core.dtypes import Array
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.support.threads import Threads

_T = TypeVar("_T")

_PIECE_BYTES = 4 << 20


def for_each_piece(work: Callable[[int, memoryview], _T], content: Array) -> list[_T]:
    """`work` gets where each piece starts, and its bytes."""
    starts = range(0, content.size, _PIECE_BYTES)
    pieces = [content[start : start + _PIECE_BYTES].data for start in starts]
    if len(pieces) < 2:
        return [*map(work, starts, pieces)]
    with Threads(usable_cpus()) as pool:
        return [*pool.map(work, starts, pieces)]


def digest_of(content: Array) -> str:
    digests = for_each_piece(lambda _, piece: hashlib.sha256(piece).digest(), content)
    return hashlib.sha256(b"".join(digests)).hexdigest()
