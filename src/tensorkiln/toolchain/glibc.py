"""Which symbols a release of glibc has, and in which versions, from the list that comes with the toolchain."""

import os
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tensorkiln.core.target import Target
from tensorkiln.toolchain import zig

Version = tuple[int, ...]

OLDEST = (2, 17)
"""That of manylinux2014, and the first for AArch64."""
_FIRST_RELEASES = {"riscv64": (2, 27)}
"""Of the architectures that came after that."""
_LISTED_TRIPLES = {"armv7": "arm-linux-gnueabihf"}

_LAST, _LIBRARY_NUMBER = 0x80, 0x1F


class Export(NamedTuple):
    library: str
    """Such as `c` or `pthread`."""
    name: str
    is_function: bool
    version: Version


def release_for(target: Target) -> Version:
    """The oldest one that a library for this target must load on."""
    if target.name != "host":
        return _FIRST_RELEASES.get(target.architecture, OLDEST)
    try:
        _, release = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()
        return tuple(int(part) for part in release.split(".")[:2])
    except (OSError, ValueError):
        return OLDEST


@cache
def exports(architecture: str, release: Version) -> list[Export]:
    """Each symbol once, in its newest version up to that release."""
    triple = _LISTED_TRIPLES.get(architecture, f"{architecture}-linux-gnu")
    known = (export for export in _read_list(triple) if export.version[:2] <= release)
    return list({each.name: each for each in sorted(known, key=lambda e: (e.version, e.library == "c"))}.values())


def _read_list(triple: str) -> Iterator[Export]:
    """The file has tables of libraries, versions and triples, and then entries for functions and for variables.

    An entry holds a mask of triples, a library and some versions. A name precedes the first of its entries, and the
    top bit of a byte marks its last library, or an entry's last version.
    """
    stream = iter(zig.resource("libc/glibc/abilists").read_bytes())
    byte = stream.__next__  # It is called 250,000 times in every first compile, so it must not be a Python function.

    def text() -> str:
        return bytes(iter(byte, 0)).decode()

    def leb128() -> int:
        number = shift = 0
        while (digit := byte()) & _LAST:
            number, shift = number | (digit ^ _LAST) << shift, shift + 7
        return number | digit << shift

    libraries = [text() for _ in range(byte())]
    versions = [(byte(), byte(), byte()) for _ in range(byte())]
    wanted = 1 << [text() for _ in range(byte())].index(triple)
    for is_function in (True, False):
        name, library = "", _LAST
        for _ in range(byte() | byte() << 8):
            name = text() if library & _LAST else name
            triples = leb128()
            if not is_function:
                leb128()  # its size
            library, version = byte(), 0
            while not version & _LAST:
                version = byte()
                if triples & wanted:
                    yield Export(libraries[library & _LIBRARY_NUMBER], name, is_function, versions[version & ~_LAST])
