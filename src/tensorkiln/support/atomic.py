"""Replacing a file or a folder in one step, so that a reader finds the old one or the whole of the new one.

The new one is staged beside the old. Its writer holds a lock on a file there, which the system drops if the writer is
killed. So the next writer in that folder can tell what was abandoned, and removes it.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import IO, TypeVar

from tensorkiln.support.locks import lock
from tensorkiln.support.system import system

_PREFIX = ".tensorkiln-"
_STAGING_FILE = re.compile(rf"{re.escape(_PREFIX)}[0-9a-f]{{16}}")
_NEW, _OLD = ".new", ".old"
"""After the name of a staging file, the folders that its lock stands for."""
_LONGEST_GAP_SECONDS = 2.0

_Opened = TypeVar("_Opened")


@contextmanager
def writing_file(path: Path) -> Iterator[IO[bytes]]:
    """`replacing_file`, for a path that a user chose. It may be a link, or a device or a pipe such as /dev/stdout."""
    if path.exists() and not path.is_file():
        yield (content := BytesIO())  # Writers may seek, which a stream refuses or only pretends to do.
        path.write_bytes(content.getbuffer())
    else:
        with replacing_file(Path(os.path.realpath(path))) as file:
            yield file


@contextmanager
def replacing_file(path: Path, *, sync: bool = True, only_writer: bool = False) -> Iterator[IO[bytes]]:
    """Give an empty file to fill. If the block succeeds, that takes the place and the permissions of `path`.

    Without `sync`, a power cut may leave it incomplete. The `only_writer` of a path always uses the same temporary
    name, so it removes what a killed process left without listing the folder.
    """
    token = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16] if only_writer else None
    with _staging_file(path.parent, token) as (staging, file):
        yield file
        file.flush()
        if sync:
            os.fsync(file.fileno())
        with suppress(OSError):  # It is new, or the file system has no permissions.
            shutil.copymode(path, staging)
        system.rename(staging, path)


@contextmanager
def replacing_folder(folder: Path, kept: Iterable[str] = ()) -> Iterator[Path]:
    """Give an empty folder to fill. If the block succeeds, it replaces `folder`, of which only `kept` files stay."""
    # The lock is a file's, because NFS does not show that of a folder to other machines.
    with _staging_file(folder.parent) as (locked, _):
        staging = locked.with_suffix(_NEW)
        staging.mkdir()
        try:
            yield staging
            for name in kept:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(folder / name, staging / name, follow_symlinks=False)
            if folder.exists():
                shutil.copymode(folder, staging)
                _exchange(staging, folder)
            else:
                system.rename(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def open_together(
    folder: Path, choose: Callable[[Callable[[str], BufferedReader]], _Opened], stack: ExitStack
) -> _Opened:
    """Let `choose` open files by name, all in one version of a folder that may be replaced. `stack` closes them."""
    deadline = time.monotonic() + _LONGEST_GAP_SECONDS
    while True:
        with ExitStack() as attempt:
            version = _hold(folder, attempt)
            try:
                opened = choose(lambda name: attempt.enter_context((folder / name).open("rb")))
            except FileNotFoundError:
                if version is None and time.monotonic() < deadline and (_is_set_aside(folder) or folder.exists()):
                    time.sleep(0.001)
                elif version is None or _is_at(folder, version):
                    raise
            else:
                if version is not None and _is_at(folder, version):
                    stack.push(attempt.pop_all())
                    return opened


def _hold(folder: Path, stack: ExitStack) -> int | None:
    """A descriptor, if it exists. While that is open, no later folder can get the same inode number."""
    try:
        descriptor = system.hold_folder(folder)
    except FileNotFoundError:
        return None
    stack.callback(os.close, descriptor)
    return descriptor


def _is_set_aside(folder: Path) -> bool:
    """Whether this may be the moment for which `_exchange` leaves it absent."""
    return any(Path(os.path.realpath(folder)).parent.glob(f"{_PREFIX}*{_OLD}"))


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def _staging_file(folder: Path, token: str | None = None) -> Iterator[tuple[Path, IO[bytes]]]:
    """A new file, which is locked during the block and removed after it."""
    folder.mkdir(parents=True, exist_ok=True)
    if token is None:
        _remove_abandoned(folder)
    while True:
        staging = folder / f"{_PREFIX}{token or os.urandom(8).hex()}"
        try:
            staging.unlink(missing_ok=True)
            with open(staging, "xb", opener=system.open_movable) as file:
                with suppress(OSError):  # Some network file systems have no locks. Nothing is removed from those.
                    lock(file.fileno())
                if _is_at(staging, file.fileno()):  # Until it was locked, it looked abandoned.
                    yield staging, file
                    return
        finally:
            with suppress(OSError):
                staging.unlink()


def _remove_abandoned(folder: Path) -> None:
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    for staging in (folder / name for name in names if _STAGING_FILE.fullmatch(name)):
        new, old = staging.with_suffix(_NEW), staging.with_suffix(_OLD)
        with suppress(OSError), open(staging, "r+b", opener=system.open_movable) as file:
            # With both folders there, the writer died inside `_exchange`, and the old one is the only copy.
            if system.lock(file.fileno(), wait=False) and not (new.exists() and old.exists()):
                shutil.rmtree(new, ignore_errors=True)
                shutil.rmtree(old, ignore_errors=True)
                staging.unlink()


def _exchange(new: Path, old: Path) -> None:
    if system.exchange(new, old):
        return
    # Not every file system can exchange. Then the folder is absent for a moment, but never partial.
    aside = new.with_suffix(_OLD)
    system.rename(old, aside)
    try:
        system.rename(new, old)
    except BaseException:
        system.rename(aside, old)
        raise
    system.rename(aside, new)
