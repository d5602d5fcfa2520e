"""An object in a process of its own, which is replaced when it crashes or hangs."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from tensorkiln.core.errors import TensorkilnError
from tensorkiln.tools.tune.trials import DeviceFaultError, TrialError


class Worker:
    """Holds `make(*arguments)`. The process starts at the first call, and again at the first after it has died."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._recipe = (make, arguments)
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Raises the method's TensorkilnError, or TrialError for any other failure. Starting has no time limit."""
        try:
            reply = None if self._process else self._start()
            if isinstance(reply, TensorkilnError):
                raise reply
            reply = self._exchange((method, arguments), timeout)
            if isinstance(reply, DeviceFaultError):
                raise reply
        except (EOFError, OSError) as error:
            raise TrialError(f"the measuring process {_describe_exit(self._stop())}") from error
        except BaseException:
            # It may be in the middle of a request, whose reply would be taken for the next one's.
            self._stop()
            raise
        if isinstance(reply, TensorkilnError):
            raise reply
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _start(self) -> object:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C does not reach it, and a C compiler that it started ends with it
            )
        return self._exchange(self._recipe, None)

    def _exchange(self, request: object, timeout: float | None) -> object:
        self._connection.send(request)
        if not self._connection.poll(timeout):
            raise TrialError(f"it had not finished after {timeout:.0f} s")
        return self._connection.recv()

    def _stop(self) -> int:
        """The exit status."""
        if not self._process:
            return 0
        process, self._process = self._process, None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._connection.close()
        return process.wait()


def _describe_exit(status: int) -> str:
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"


def serve(descriptor: int) -> None:
    """The child's side: make the object, then answer requests until the parent goes away."""
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        make, arguments = connection.recv()
        subject = _attempt(make, arguments)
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
        return TrialError(f"{type(error).__name__}: {error}")
