"""Running a compiler or a linker, and reporting its failure."""

import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tensorkiln.core.errors import ToolchainError

Files: TypeAlias = Mapping[str, bytes | memoryview]
"""Contents by file name."""

LINES_OF_DIAGNOSTICS = 20


def output_of(
    title: str, command: Sequence[str], environment: Mapping[str, str], stdin: bytes = b"", folder: str | None = None
) -> bytes:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, cwd=folder, env=environment)
    except OSError as error:
        raise ToolchainError(f"cannot start {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        diagnostics = done.stderr.decode(errors="replace").splitlines()[:LINES_OF_DIAGNOSTICS]
        code = done.returncode
        outcome = f"failed with status {code}" if code > 0 else f"was killed: {signal.strsignal(-code)}"
        raise ToolchainError("\n".join([f"{title} {outcome}", *diagnostics]))
    return done.stdout


def in_new_folder(work: Callable[[str], object], files: Files, results: Sequence[str]) -> list[bytes]:
    """Give `work` a folder that holds `files`, and return those of its files that `results` names."""
    try:
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            work(folder)
            return [Path(folder, name).read_bytes() for name in results]
    except OSError as error:
        raise ToolchainError(f"cannot write the toolchain's temporary files: {error}") from error
