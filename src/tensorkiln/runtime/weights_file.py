"""The weights file: a 64-byte header and then the weight pool. c/model.c reads the same header."""

import hashlib
import struct
from collections.abc import Callable

from tensorkiln.core.dtypes import Array
from tensorkiln.runtime.memory import allocate_pages

_MAGIC = b"TKWEIGHT"
_VERSION = 1
_HEADER = struct.Struct("<8sQQ8x16s16s")  # magic, version, payload size, layout, content

FINGERPRINT_BYTES = 16


def build_weights_file(size: int, fill: Callable[[Array], None], layout: bytes) -> Array:
    """The file's bytes, aligned for use in place. `fill` writes the `size` bytes of the payload."""
    image = allocate_pages(_HEADER.size + size)
    payload = image[_HEADER.size :]
    fill(payload)
    content = hashlib.sha256(payload.data).digest()[:FINGERPRINT_BYTES]
    _HEADER.pack_into(image.data, 0, _MAGIC, _VERSION, size, layout, content)
    return image


def content_id(image: Array) -> str | None:
    """What the header says that the payload's hash is, or None if this is not a whole weights file."""
    if image.size < _HEADER.size:
        return None
    magic, _, size, _, content = _HEADER.unpack_from(image.data)
    return content.hex() if magic == _MAGIC and size == image.size - _HEADER.size else None
