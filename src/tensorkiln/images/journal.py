"""Files that appear whole or not at all, and the record of finished pictures that lets a job resume."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tensorkiln.core.errors import InputError, RunError
from tensorkiln.images.survey import Picture
from tensorkiln.support.atomic import replacing_file
from tensorkiln.support.locks import lock

SUFFIX = ".tensorkiln-journal"
_FORMAT = {"format": "tensorkiln images journal", "version": 2}


@contextmanager
def writing_result(path: Path) -> Iterator[IO[bytes]]:
    """It is not synced, since a job that waited for the disk after each picture would be slower."""
    try:
        with replacing_file(path, sync=False, only_writer=True) as file:
            yield file
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


class Journal:
    """JSON Lines: a header that identifies the job, then a line for each finished picture."""

    def __init__(self, file: IO[bytes], job: str) -> None:
        self._file, self._entries = file, dict[str, tuple[Any, Any]]()
        file.seek(0)
        header = json.dumps({**_FORMAT, "job": job}).encode() + b"\n"
        if file.readline() != header:
            file.truncate(0)
            file.write(header)
            return
        whole = file.tell()
        for line in file:
            if line.endswith(b"\n"):
                whole += len(line)
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    self._entries[entry["file"]] = (tuple(entry["stamp"]), entry["result"])
        file.truncate(whole)

    def result_of(self, picture: Picture) -> Any:
        """None unless the same job has finished this picture as it now is."""
        stamp, result = self._entries.get(picture.name, (None, None))
        return result if stamp == picture.stamp else None

    def add(self, picture: Picture, result: object) -> None:
        self._file.write(json.dumps({"file": picture.name, "stamp": picture.stamp, "result": result}).encode() + b"\n")
        self._file.flush()


@contextmanager
def open_journal(path: Path, job: str) -> Iterator[Journal]:
    def refuse() -> None:
        raise InputError(f"another job is writing the same results, in {path.parent}") from None

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        with suppress(OSError):  # Some network file systems have no locks.
            lock(file.fileno(), before_waiting=refuse)
        yield Journal(file, job)
