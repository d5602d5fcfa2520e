"""Replacing a file or a folder in one step, so that a reader finds the old one or the whole of the new one."""

import ctypes
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
"""Also the value of RENAME_SWAP on macOS."""


@contextmanager
def replacing_file(path: Path, *, sync: bool = True, only_writer: bool = False) -> Iterator[IO[bytes]]:
    """Give an empty file to fill. If the block succeeds, that takes the place and the permissions of `path`.

    Without `sync`, a power cut may leave it incomplete. The `only_writer` of a path always uses the same temporary
    name, so that writing again removes what a killed process left.
    """
    token = hashlib.sha256(os.fsencode(path.name)).digest()[:8] if only_writer else os.urandom(8)
    staging = path.parent / f".tensorkiln-{token.hex()}"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        staging.unlink(missing_ok=True)
        with staging.open("xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        with suppress(OSError):  # It is new, or the file system has no permissions.
            shutil.copymode(path, staging)
        staging.replace(path)
    finally:
        with suppress(OSError):
            staging.unlink()


@contextmanager
def replacing_folder(folder: Path, kept: Iterable[str] = ()) -> Iterator[Path]:
    """Give an empty folder to fill. If the block succeeds, it replaces `folder`, of which only `kept` files stay."""
    staging = folder.parent / f".tensorkiln-{os.urandom(8).hex()}"
    staging.mkdir(parents=True)
    try:
        yield staging
        for name in kept:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(folder / name, staging / name, follow_symlinks=False)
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
