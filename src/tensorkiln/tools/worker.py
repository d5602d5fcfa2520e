"""An object in a process of its own, which is replaced when it crashes or hangs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any

from tensorkiln.core.errors import RunError, TensorkilnError
from tensorkiln.support.processes import EXIT_SECONDS, Child, describe_exit


class FatalError(RunError):
    """The process that raised it is of no further use."""


class Worker(AbstractContextManager["Worker"]):
    """Holds `make(*arguments)`. The process starts at the first call, and again at the first after it has died."""

    def __init__(self, title: str, make: Callable[..., object], *arguments: object) -> None:
        """`title` is what an error calls the process."""
        self._title, self._recipe = title, (make, arguments)
        self._child: Child | None = None

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Raises the method's TensorkilnError, or RunError for any other failure. Starting has no time limit."""
        try:
            if not self._child:
                self._child = Child(_answer)
                if failure := _ask(self._child.connection, self._recipe, None):
                    raise failure
            if isinstance(reply := _ask(self._child.connection, (method, arguments), timeout), FatalError):
                raise reply
        except (EOFError, OSError) as error:
            raise RunError(f"{self._title} {describe_exit(self.stop(EXIT_SECONDS))}") from error
        except BaseException:
            # It may be in the middle of a request, whose reply would be taken for the next one's.
            self.stop()
            raise
        if isinstance(reply, TensorkilnError):
            raise reply
        return reply

    def stop(self, grace: float = 0.0) -> int:
        child, self._child = self._child, None
        return child.stop(grace) if child else 0

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _ask(connection: Connection, request: object, timeout: float | None) -> Any:
    connection.send(request)
    if not connection.poll(timeout):
        raise RunError(f"it had not finished after {timeout:.0f} s")
    return connection.recv()


def _answer(connection: Connection) -> None:
    """The child's side: make the object, and then answer requests."""
    subject = _attempt(*connection.recv())
    connection.send(subject if isinstance(subject, TensorkilnError) else None)
    while True:
        method, arguments = connection.recv()
        connection.send(_attempt(getattr(subject, method), arguments))


def _attempt(function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return function(*arguments)
    except TensorkilnError as error:
        return error
    except Exception as error:
        return RunError(f"{type(error).__name__}: {error}")
