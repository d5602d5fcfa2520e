"""The clang and the linkers inside the ziglang wheel."""

import importlib.util
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

from tensorkiln.core.errors import ToolchainError

Files: TypeAlias = Mapping[str, bytes | memoryview]
"""Contents by file name."""

_LINES_OF_DIAGNOSTICS = 20


@cache
def _binary() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None or not (binary := Path(spec.origin).with_name("zig")).is_file():
        raise ToolchainError("compiling needs the ziglang package: reinstall tensorkiln with its dependencies")
    return binary


def identity() -> str:
    """Tells releases of the toolchain apart, without the cost of starting it."""
    return f"zig of {_binary().stat().st_size} bytes"


def resource(path: str) -> Path:
    """A file or folder that comes with the toolchain."""
    return _binary().parent / "lib" / path


def compile_c(text: str, flags: Sequence[str], files: Files | None = None) -> bytes:
    """An object file. The only headers are the compiler's own, such as <stdint.h>. The text may refer to `files`."""
    arguments = [*_clang(), *flags, "-c", "-x", "c"]
    if files:
        return run([*arguments, "source.c", "-o", "made"], {**files, "source.c": text.encode()}, ["made"])[0]
    return _run([*arguments, "-", "-o", "-"], text.encode(errors="surrogateescape"))


def preprocess(file: Path, flags: Sequence[str]) -> str:
    return _run([*_clang(), *flags, "-E", "-x", "c", str(file)]).decode(errors="surrogateescape")


def run(arguments: Sequence[str], files: Files, results: Sequence[str]) -> list[bytes]:
    """Run a tool in a new folder that holds `files`, and return those of its files that `results` names."""
    try:
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            _run(arguments, folder=folder)
            return [Path(folder, name).read_bytes() for name in results]
    except OSError as error:
        raise ToolchainError(f"cannot write the toolchain's temporary files: {error}") from error


def _clang() -> list[str]:
    return ["clang", "-nostdinc", "-isystem", str(resource("include"))]


def _run(arguments: Sequence[str], stdin: bytes = b"", folder: str | None = None) -> bytes:
    # With no other environment, variables such as CPATH cannot change the result behind the cache's back.
    settings = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), f"{folder}/cache") if folder else {}
    try:
        done = subprocess.run([_binary(), *arguments], input=stdin, capture_output=True, cwd=folder, env=settings)
    except OSError as error:
        raise ToolchainError(f"cannot start {_binary()}: {error.strerror}") from error
    if done.returncode != 0:
        diagnostics = done.stderr.decode(errors="replace").splitlines()[:_LINES_OF_DIAGNOSTICS]
        code = done.returncode
        outcome = f"failed with status {code}" if code > 0 else f"was killed: {signal.strsignal(-code)}"
        raise ToolchainError("\n".join([f"{arguments[0]} {outcome}", *diagnostics]))
    return done.stdout
