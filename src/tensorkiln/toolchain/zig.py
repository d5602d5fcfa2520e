"""The clang and the linkers inside the ziglang wheel."""

import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tensorkiln.core.errors import ToolchainError
from tensorkiln.support.system import system
from tensorkiln.toolchain.process import Files, in_new_folder, output_of


@cache
def _find() -> Path | None:
    spec = importlib.util.find_spec("ziglang")
    binary = Path(spec.origin).with_name(f"zig{system.program_suffix}") if spec and spec.origin else None
    return binary if binary and binary.is_file() else None


def is_installed() -> bool:
    return _find() is not None


def _binary() -> Path:
    if not (binary := _find()):
        raise ToolchainError(
            "this needs the ziglang package: reinstall tensorkiln with its dependencies. Without it, Linux can build "
            "only shared libraries for its own platform, with the gcc or clang that the variable CC names"
        )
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
    return in_new_folder(lambda folder: _run(arguments, folder=folder), files, results)


def _clang() -> list[str]:
    return ["clang", "-nostdinc", "-isystem", str(resource("include"))]


def _run(arguments: Sequence[str], stdin: bytes = b"", folder: str | None = None) -> bytes:
    # With no other environment, variables such as CPATH cannot change the result behind the cache's back.
    settings = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), f"{folder}/cache") if folder else {}
    return output_of(
        arguments[0], [str(_binary()), *arguments], {**system.least_environment(), **settings}, stdin, folder
    )
