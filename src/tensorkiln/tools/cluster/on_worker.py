"""What runs on a Dask worker: it describes the machine, and keeps each client's files in a folder of their own."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.compiler.identity import compiler_identity, host_identity
from tensorkiln.compiler.records import Scope
from tensorkiln.core.target import host
from tensorkiln.support.cpus import usable_cpus


@dataclass(frozen=True)
class Machine:
    host: str | None
    cpu: str | None
    """As tuning records name it."""
    cpus: int
    free_memory: int


def identify() -> str:
    """Every release keeps this function, so that any two can tell that they differ."""
    return compiler_identity()


def describe() -> Machine:
    from tensorkiln.tools.memory import free_memory

    cpu = Scope.here(host(), False).cpu if host_identity() else None
    return Machine(host_identity(), cpu, usable_cpus(), free_memory())


def write_piece(file: str, offset: int, content: bytes) -> None:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with open(file, "r+b" if offset else "wb") as stream:
        stream.seek(offset)
        stream.write(content)


def read_piece(file: str, offset: int, size: int) -> bytes:
    with open(file, "rb") as stream:
        stream.seek(offset)
        return stream.read(size)


def list_files(folder: str) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
