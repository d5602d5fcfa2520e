"""Replacing a folder in one step."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
"""Also the value of RENAME_SWAP on macOS."""


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Give an empty folder to fill. If the block succeeds, that takes the place of `folder` and its content."""
    staging = folder.parent / f".tensorkiln-{os.urandom(8).hex()}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if folder.exists():
            shutil.copymode(folder, staging)
            _exchange(staging, folder)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _exchange(new: Path, old: Path) -> None:
    renameat2, renamex = (getattr(ctypes.CDLL(None), name, None) for name in ("renameat2", "renamex_np"))
    if renamex and renamex(bytes(new), bytes(old), _RENAME_EXCHANGE) == 0:
        return
    if renameat2 and renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    # Not every file system can exchange. Then the folder is absent for a moment, but never partial.
    aside = old.rename(new.with_suffix(".old"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
