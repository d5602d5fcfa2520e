"""The folder in which a library for OpenCL keeps the programs that the driver builds. See c/program_cache.h."""

import os
from contextlib import suppress

from tensorkiln.core.cache_folder import cache_folder, trim

_LIMIT_BYTES = 128 << 20


def program_folder() -> bytes | None:
    """Made and trimmed. None if that fails, or if only NumPy is installed and the environment names no cache."""
    with suppress(ImportError, OSError):
        folder = cache_folder() / "programs"
        folder.mkdir(parents=True, exist_ok=True)
        trim(folder, _LIMIT_BYTES)
        return os.fsencode(folder)
    return None
