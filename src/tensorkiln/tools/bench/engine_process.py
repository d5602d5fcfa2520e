"""An engine in a process of its own, so that its memory, its threads and its crashes are its own too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.support.system import system
from tensorkiln.support.timing import latency, repeat, timed
from tensorkiln.tools.bench.engines import Engine
from tensorkiln.tools.worker import Worker


@dataclass(frozen=True)
class Startup:
    version: str
    load_seconds: float
    first_run_seconds: float
    outputs: list[Array]


def engine_process(engine: Engine, path: Path, threads: int, inputs: dict[str, Array]) -> Worker:
    """It holds a `LoadedEngine`. Each call raises RunError if the engine fails or dies, unless a bundle is refused."""
    return Worker("the engine's process", LoadedEngine, engine, path, threads, inputs)


@contextmanager
def _failing_in_one_line() -> Iterator[None]:
    try:
        yield
    except BundleError:
        raise
    except Exception as error:
        raise RunError(" ".join(str(error).split())) from error


class LoadedEngine:
    peak_memory = staticmethod(system.peak_memory)

    @_failing_in_one_line()
    def __init__(self, engine: Engine, path: Path, threads: int, inputs: dict[str, Array]) -> None:
        package, self._inputs = engine.import_package(), inputs
        self._version = package.__version__.split("-")[0]
        self._run, self._load_seconds = timed(engine.load, package, str(path), threads)

    @_failing_in_one_line()
    def run_first(self) -> Startup:
        outputs, seconds = timed(self._run, self._inputs)
        return Startup(self._version, self._load_seconds, seconds, outputs)

    @_failing_in_one_line()
    def time_runs(self, seconds: float) -> list[float]:
        """The latency of each run in about `seconds`."""
        return repeat(lambda: latency(self._run, self._inputs), seconds, fewest=1, most=None)
