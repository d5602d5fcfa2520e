"""Reading a source model's file, whatever its format."""

import os
from pathlib import Path

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError
from tensorkiln.core.mapped import map_file

_LFS_POINTER = b"version https://git-lfs"


def start_of(source: object, count: int) -> bytes:
    """The first bytes of data or of a plain file. Anything else has none, as a pipe can be read only once."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[:count])
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        return b""
    try:
        with open(source, "rb") as file:
            return file.read(count)
    except OSError:
        return b""  # The reader says what is wrong with it.


def map_source(path: Path) -> Array:
    try:
        # An empty file cannot be mapped, nor can a pipe, which also has no size.
        mappable = path.stat().st_size > 0
        content = map_file(path) if mappable else np.frombuffer(path.read_bytes(), np.uint8)
    except (OSError, ValueError) as error:
        raise DamagedModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if content[: len(_LFS_POINTER)].tobytes() == _LFS_POINTER:
        raise DamagedModelError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    return content
