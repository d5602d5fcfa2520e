"""A bounded, content-addressed store of build products.

It takes no locks. An entry appears by an atomic rename and carries its own checksum, so a reader gets all of it or
nothing. Any failure counts as a miss: the cache can make a build faster, but cannot stop it.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVarTuple

from tensorkiln.core.cache_folder import cache_folder, trim
from tensorkiln.support.atomic import replacing_file

_Arguments = TypeVarTuple("_Arguments")

_CHECKSUM_BYTES = 32


def key_of(*parts: str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(f"{len(part)}:{part}".encode(errors="surrogateescape"))
    return digest.hexdigest()


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int = 512 << 20
    shards: int = 64
    """Each keeps its own part of the limit, so that a write lists one small folder rather than the whole cache."""

    @classmethod
    def default(cls) -> Self:
        return cls(cache_folder() / "objects")

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        content = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] != _checksum(key, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        path = self._path(key)
        with suppress(OSError):
            with replacing_file(path, sync=False) as file:  # After a power cut, the checksum tells.
                file.write(_checksum(key, content) + content)
            trim(path.parent, self.limit_bytes // self.shards)

    def get_or_make(self, key: str, make: Callable[[*_Arguments], bytes], *arguments: *_Arguments) -> bytes:
        content = self.get(key)
        if content is None:
            content = make(*arguments)
            self.put(key, content)
        return content

    def _path(self, key: str) -> Path:
        return self.folder / f"{int(key, 16) % self.shards:02x}" / key


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
