"""Advisory locks between processes. The system drops those of a process that is killed."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tensorkiln.support.system import system


def lock(descriptor: int, before_waiting: Callable[[], None] = lambda: None) -> None:
    """Hold an open file until it is closed. If another holds it, `before_waiting` is called, and may raise."""
    if not system.lock(descriptor, wait=False):
        before_waiting()
        system.lock(descriptor, wait=True)


def locked_file(path: Path) -> AbstractContextManager[None]:
    """It is made if it does not exist."""
    return _holding(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))


def locked_folder(folder: Path) -> AbstractContextManager[None]:
    return _holding(system.open_folder_lock(folder))


@contextmanager
def _holding(descriptor: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        lock(descriptor)
        stack.callback(system.unlock, descriptor)
        yield
