"""The cache of sessions' compiled models. As in that of objects, any failure counts as a miss.

An entry is one file: the weights, the library, the manifest, and a trailer with their sizes and a checksum.
"""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorkiln.core.cache_folder import cache_folder, trim
from tensorkiln.core.dtypes import Array
from tensorkiln.ort import errors
from tensorkiln.ort.pieces import for_each_piece
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.support.atomic import replacing_file
from tensorkiln.support.locks import locked_file

_VERSION = 1
_TRAILER = struct.Struct("<IQQ32s")  # the version, the bytes of the weights and of the library, and the checksum
_LIMIT = "TENSORKILN_SESSION_CACHE_MIB"
_DEFAULT_LIMIT_MIB = 4096


def get_or_make(key: str, make: Callable[[], Bundle]) -> Bundle:
    path = cache_folder() / "sessions" / key
    if bundle := _read(path):
        return bundle
    with _alone(path):
        if not (bundle := _read(path)):
            _write(path, bundle := make())
    return bundle


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """So that workers that start together compile once. Without the lock they would only repeat the work."""
    lock_path = path.with_suffix(".lock")
    try:
        with ExitStack() as stack:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked_file(lock_path))
            yield
    finally:
        with suppress(OSError):
            lock_path.unlink()


def _read(path: Path) -> Bundle | None:
    """A private copy, so that nothing that later happens to the file can reach the model."""

    def fill(start: int, piece: memoryview) -> None:
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(piece)

    try:
        for_each_piece(fill, entry := allocate_pages(path.stat().st_size))
    except OSError:
        return None
    if entry.size < _TRAILER.size:
        return None
    version, weights_bytes, library_bytes, checksum = _TRAILER.unpack(entry[-_TRAILER.size :].data)
    weights, rest = entry[:weights_bytes], entry[weights_bytes : -_TRAILER.size].tobytes()
    library, manifest = rest[:library_bytes], rest[library_bytes:]
    if version != _VERSION or checksum != _checksum(path.name, weights, library, manifest):
        return None
    with suppress(OSError):
        os.utime(path)
    return Bundle(Manifest.parse(manifest), library, weights, None, None)


def _write(path: Path, bundle: Bundle) -> None:
    weights, library, manifest = bundle.weights, bundle.library, json.dumps(bundle.manifest.to_json()).encode()
    trailer = _TRAILER.pack(_VERSION, weights.size, len(library), _checksum(path.name, weights, library, manifest))
    parts, limit = (weights.data, library, manifest, trailer), _limit_bytes()
    with suppress(OSError):
        if sum(map(len, parts)) <= limit:  # Otherwise it would drive out all the others, and then itself.
            with replacing_file(path, sync=False) as file:  # After a power cut, the checksum tells.
                file.writelines(parts)
        trim(path.parent, limit)


def _checksum(key: str, weights: Array, library: bytes, manifest: bytes) -> bytes:
    """A CRC is enough to tell damage, and on a CPU with no instructions for SHA it is several times as fast."""
    sums = for_each_piece(lambda _, piece: zlib.crc32(piece), weights)
    return hashlib.sha256(repr((key, sums, len(library))).encode() + library + manifest).digest()


def _limit_bytes() -> int:
    text = os.environ.get(_LIMIT) or str(_DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        raise errors.InvalidArgument(f"{_LIMIT} must be a whole number, not {text!r}")
    return int(text) << 20
