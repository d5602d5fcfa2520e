"""Advisory locks between processes. The system drops those of a process that is killed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def try_lock(descriptor: int) -> bool:
    """Hold an open file until it is closed, unless another holds it."""
    import fcntl  # Not every system that can compile has it.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock(descriptor: int, before_waiting: Callable[[], None] = lambda: None) -> None:
    """Hold an open file until it is closed. If another holds it, `before_waiting` is called, and may raise."""
    import fcntl

    if not try_lock(descriptor):
        before_waiting()
        fcntl.flock(descriptor, fcntl.LOCK_EX)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor)
        yield
    finally:
        os.close(descriptor)
