"""The clang and lld inside the ziglang wheel."""

import importlib.util
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tensorkiln.core.errors import ToolchainError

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


def compile_c(text: str, flags: Sequence[str]) -> bytes:
    """An object file. The only headers are the compiler's own, such as <stdint.h>."""
    headers = _binary().parent / "lib" / "include"
    return _run(
        ["clang", "-nostdinc", "-isystem", str(headers), *flags, "-c", "-x", "c", "-", "-o", "-"], text.encode()
    )


def link(files: Mapping[str, bytes], arguments: Sequence[str]) -> bytes:
    """The linker's output. `arguments` refer to `files` by name."""
    try:
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            _run(["ld.lld", *arguments, "-o", "linked"], folder=folder)
            return Path(folder, "linked").read_bytes()
    except OSError as error:
        raise ToolchainError(f"cannot write the linker's temporary files: {error}") from error


def _run(arguments: list[str], stdin: bytes = b"", folder: str | None = None) -> bytes:
    try:
        # With no environment, variables such as CPATH cannot change the result behind the cache's back.
        done = subprocess.run([_binary(), *arguments], input=stdin, capture_output=True, cwd=folder, env={})
    except OSError as error:
        raise ToolchainError(f"cannot start {_binary()}: {error.strerror}") from error
    if done.returncode != 0:
        diagnostics = done.stderr.decode(errors="replace").splitlines()[:_LINES_OF_DIAGNOSTICS]
        code = done.returncode
        outcome = f"failed with status {code}" if code > 0 else f"was killed: {signal.strsignal(-code)}"
        raise ToolchainError("\n".join([f"{arguments[0]} {outcome}", *diagnostics]))
    return done.stdout
