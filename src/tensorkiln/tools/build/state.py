"""What an output folder remembers between builds. Losing it costs a rebuild and nothing else."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tensorkiln.core.errors import BundleError
from tensorkiln.support.atomic import replacing_file
from tensorkiln.support.locks import lock

VERSION = 1
_FOLDER = ".tensorkiln"


@dataclass(frozen=True)
class Record:
    """A job's last success."""

    facts: dict[str, str | None]
    """What it was built from, by the words that a report uses for each."""
    data: list[str]
    """The source's files of external data."""
    kernels: list[str]
    outputs: dict[str, str | None]
    """Digests by file name."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    source_bytes: int


class State:
    def __init__(self, folder: Path) -> None:
        self.scratch = folder / "scratch"
        self.records: dict[str, Record] = {}
        self.costs: dict[str, Cost] = {}
        self._file = folder / "state.json"
        self._digests: dict[str, tuple[list[int], str]] = {}
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            if (stored := json.loads(self._file.read_bytes()))["version"] == VERSION:
                self.records = {job: Record(**fields) for job, fields in stored["records"].items()}
                self.costs = {job: Cost(**fields) for job, fields in stored["costs"].items()}
                self._digests = {path: (stamp, digest) for path, (stamp, digest) in stored["digests"].items()}

    def digest(self, path: Path) -> str | None:
        """A hash of the file, or None if it cannot be read. It is read only if it has been touched."""
        try:
            status = path.stat()
            # Tools such as `cp -p` and `tar` set the time of modification, but none can set the time of change.
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            if self._digests.get(str(path), (None,))[0] != stamp:
                with path.open("rb") as file:
                    self._digests[str(path)] = (stamp, hashlib.file_digest(file, "sha256").hexdigest())
        except (OSError, ValueError):
            return None
        return self._digests[str(path)][1]

    def forget_missing_files(self) -> None:
        self._digests = {path: entry for path, entry in self._digests.items() if os.path.exists(path)}

    def save(self) -> None:
        records = {job: asdict(record) for job, record in self.records.items()}
        costs = {job: asdict(cost) for job, cost in self.costs.items()}
        stored = {"version": VERSION, "records": records, "costs": costs, "digests": self._digests}
        with replacing_file(self._file, only_writer=True) as file:
            file.write(json.dumps(stored).encode())


@contextmanager
def exclusive_state(output: Path, notify: Callable[[str], None]) -> Iterator[State]:
    """Waits for any other build into this folder."""
    folder = output / _FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock_file = (folder / "lock").open("w")
    except OSError as error:
        raise BundleError(f"cannot write to the output folder {output}: {error.strerror}") from error
    with lock_file:
        lock(lock_file.fileno(), before_waiting=lambda: notify(f"waiting for another build into {output}"))
        state = State(folder)
        shutil.rmtree(state.scratch, ignore_errors=True)
        state.scratch.mkdir(exist_ok=True)
        try:
            yield state
        finally:
            shutil.rmtree(state.scratch, ignore_errors=True)
            state.forget_missing_files()
            state.save()
