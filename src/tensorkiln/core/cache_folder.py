"""Where the caches are, and keeping one within its size."""

import os
from contextlib import suppress
from pathlib import Path

_DISK_BLOCK = 4096


def cache_folder() -> Path:
    root = os.environ.get("TENSORKILN_CACHE_DIR")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("tensorkiln")
    return Path(root)


def trim(folder: Path, room: int) -> None:
    """Keep the files that were touched last. Partial ones that a killed process left age out likewise."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime_ns, max(entry.stat().st_size, _DISK_BLOCK), entry.path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(FileNotFoundError, PermissionError):  # Windows gives the second for a file that is open.
                os.unlink(path)
