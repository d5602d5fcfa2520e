"""Child processes that take their own children with them when they end, and never outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO

from tensorkiln.support.system import system

EXIT_SECONDS = 1.0
"""How long a child that has closed its connection may take to end by itself, and so give its own status."""


class Child:
    """A new Python that runs `main`, a module's function, on the other end of `connection`."""

    def __init__(
        self, main: Callable[[Connection], None], log: IO[bytes] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        """All its output goes to `log`. With none, only its stderr is shown."""
        (self.connection, theirs), (lifeline, self._lifeline) = Pipe(), Pipe(duplex=False)
        descriptors = (theirs.fileno(), lifeline.fileno())
        imports = f"from {__name__} import serve; from {main.__module__} import {main.__name__} as main"
        with theirs, lifeline:
            self.process = system.start_group(
                [sys.executable, "-P", "-c", f"{imports}; serve(main, *{descriptors})"],
                descriptors,
                stdin=subprocess.DEVNULL,
                stdout=log or subprocess.DEVNULL,
                stderr=log,
                env=env,
            )

    def stop(self, grace: float = 0.0) -> int:
        """Kill it, unless it ends within `grace` seconds. Gives its exit status."""
        try:
            wait_for(self.process, grace)
        finally:
            system.kill_group(self.process.pid)
            self.connection.close()
            self._lifeline.close()
            self.process.wait()
        return self.process.returncode


def serve(main: Callable[[Connection], None], connection: int, lifeline: int) -> None:
    """The child's side."""

    def end_with_parent() -> None:
        with suppress(EOFError, OSError):  # Nothing is ever sent, so this lasts until the other end is closed.
            system.inherited_connection(lifeline, writable=False).recv_bytes()
        system.kill_group(os.getpid())

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        main(system.inherited_connection(connection, writable=True))


def wait_for(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Its exit status, or None if it is still running."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode


def describe_exit(status: int) -> str:
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
