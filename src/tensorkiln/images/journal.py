"""Files that appear whole or not at all, and the record of finished pictures that lets a job resume."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tensorkiln.core.errors import InputError, RunError
from tensorkiln.images.survey import Picture

SUFFIX = ".tensorkiln-journal"
_FORMAT = {"format": "tensorkiln images journal", "version": 1}


@contextmanager
def replacing_file(path: Path) -> Iterator[IO[bytes]]:
    """The temporary name follows from the final one, so doing the work again removes what a killed job left."""
    partial = path.with_name(f".tensorkiln-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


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
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing the same results, in {path.parent}") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield Journal(file, job)
