"""How much flash and stack the code in an archive of 32-bit ELF objects takes."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_ARCHIVE_MAGIC_BYTES, _MEMBER_HEADER_BYTES = 8, 60
_ELF_HEADER = struct.Struct("<32xI10xHHH")  # where the sections' headers are, their size and count, the names' section
_SECTION_HEADER = struct.Struct("<I4xI4xII8xI")  # name, flags, offset, size, alignment
_WRITABLE, _ALLOCATED = 1, 2
_ADDRESS_BYTES = 4


class ObjectSizes(NamedTuple):
    constant_bytes: int
    """Code, tables and the first values of variables."""
    variable_bytes: int
    frames: list[int]
    """The stack that each function takes for itself."""


def object_sizes(archive: bytes) -> list[ObjectSizes]:
    """For each member in turn. They must have been compiled with -fstack-size-section."""
    return [_sizes(member) for member in _members(memoryview(archive)) if bytes(member[:4]) == b"\x7fELF"]


def _members(archive: memoryview) -> Iterator[memoryview]:
    header = _ARCHIVE_MAGIC_BYTES
    while header < len(archive):
        start, size = header + _MEMBER_HEADER_BYTES, int(bytes(archive[header + 48 : header + 58]))
        yield archive[start : start + size]
        header = start + size + size % 2


def _sizes(elf: memoryview) -> ObjectSizes:
    table, entry_bytes, count, names_section = _ELF_HEADER.unpack_from(elf)
    sections = [_SECTION_HEADER.unpack_from(elf, table + number * entry_bytes) for number in range(count)]
    names, constant_bytes, variable_bytes, frames = elf[sections[names_section][2] :], 0, 0, list[int]()
    for name, flags, offset, size, alignment in sections:
        if flags & _ALLOCATED:
            constant_bytes += size + -size % max(alignment, 1)
            variable_bytes += size if flags & _WRITABLE else 0
        elif bytes(names[name : name + 13]) == b".stack_sizes\0":
            frames += _frames(elf[offset : offset + size])
    return ObjectSizes(constant_bytes, variable_bytes, frames)


def _frames(section: memoryview) -> Iterator[int]:
    """Each entry is a function's address, and then its frame's size in LEB128."""
    place = 0
    while place < len(section):
        first = last = place + _ADDRESS_BYTES
        while section[last] & 0x80:
            last += 1
        yield sum((digit & 0x7F) << 7 * n for n, digit in enumerate(section[first : last + 1]))
        place = last + 1
