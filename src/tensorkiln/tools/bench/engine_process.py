"""An engine in a process of its own, so that its memory, its threads and its crashes are its own too."""

import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import RunError
from tensorkiln.tools.bench.engines import Engine


@dataclass(frozen=True)
class Startup:
    version: str
    load_seconds: float
    first_run_seconds: float
    outputs: list[Array]


class _Timer:
    """What lives in the child. Each method answers one kind of request."""

    def start(self, engine: Engine, path: str, threads: int, inputs: dict[str, Array]) -> Startup:
        package = engine.import_package()
        start = time.perf_counter()
        self._run, self._inputs = engine.load(package, path, threads), inputs
        loaded = time.perf_counter()
        outputs = self._run(inputs)
        return Startup(package.__version__.split("-")[0], loaded - start, time.perf_counter() - loaded, outputs)

    def time_runs(self, seconds: float) -> list[float]:
        self._run(self._inputs)  # wakes its threads and refills the caches
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            self._run(self._inputs)
            times.append(time.perf_counter() - start)
        return times

    def peak_memory(self) -> int:
        # getrusage would count the parent's memory as it was at the fork.
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))


def serve(descriptor: int) -> None:
    """Answer requests until the parent goes away."""
    connection, timer = Connection(descriptor), _Timer()
    try:
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(timer, method)(*arguments)
            except Exception as error:
                reply = RunError(" ".join(str(error).split()))
            connection.send(reply)
    except (EOFError, OSError):
        return


class EngineProcess:
    """Each method raises RunError if the engine fails or dies."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the parent, which then ends this process
            )

    def start(self, engine: Engine, path: Path, threads: int, inputs: dict[str, Array]) -> Startup:
        """Load the model and run it once."""
        startup: Startup = self._ask("start", engine, str(path), threads, inputs)
        return startup

    def time_runs(self, seconds: float) -> list[float]:
        """The latency of each run in about `seconds`."""
        return list(self._ask("time_runs", seconds))

    def peak_memory(self) -> int:
        """The most bytes that the whole process has had resident."""
        return int(self._ask("peak_memory"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(f"the engine's process ended with status {self._process.wait()}") from None
        if isinstance(reply, RunError):
            raise reply
        return reply
