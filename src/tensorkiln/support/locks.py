"""Advisory locks between processes. The system drops those of a process that is killed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkiln.support.system import system


def lock(descriptor: int, before_waiting: Callable[[], None] = lambda: None) -> None:
    """Hold an open file until it is closed. If another holds it, `before_waiting` is called, and may raise."""
    if not system.lock(descriptor, wait=False):
        before_waiting()
        system.lock(descriptor, wait=True)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    descriptor = system.open_folder_lock(folder)
    try:
        lock(descriptor)
        yield
    finally:
        os.close(descriptor)
