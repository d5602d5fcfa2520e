"""The machine's own gcc or clang, which the variable CC names.

It is used only where ziglang is not installed. Many people have CC set for other work, and it must not change
what they build.
"""

import os
import platform
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensorkiln.core.errors import ToolchainError
from tensorkiln.core.target import Target
from tensorkiln.support.machine import this_platform
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.process import Files, in_new_folder, output_of

_ARCHITECTURE_MACROS = {"x86_64-linux": "__x86_64__", "aarch64-linux": "__aarch64__"}


@dataclass(frozen=True)
class OwnCompiler:
    command: tuple[str, ...]
    macros: str = ""
    """Those that it predefines, which tell its kind, its release and what it builds for."""

    @property
    def identity(self) -> str:
        return repr((self.command, self.macros, platform.libc_ver()))

    @property
    def is_clang(self) -> bool:
        return self.defines("__clang__")

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    def compile_c(self, text: str, flags: Sequence[str], files: Files) -> bytes:
        source = {"source.c": text.encode(errors="surrogateescape")}
        return self._run_on([*flags, "-c", "source.c"], {**files, **source})

    def preprocess(self, file: Path, flags: Sequence[str]) -> str:
        return self.run([*flags, "-E", "-x", "c", str(file)]).decode(errors="surrogateescape")

    def link(self, linker_flags: Sequence[str], inputs: Sequence[str], files: Files) -> bytes:
        """A shared library."""
        return self._run_on(["-shared", "-pthread", *(f"-Wl,{flag}" for flag in linker_flags), *inputs], files)

    def run(self, arguments: Sequence[str], folder: str | None = None) -> bytes:
        title = f"CC ({shlex.join(self.command)})"
        return output_of(title, [*self.command, *arguments], os.environ | {"LC_ALL": "C"}, folder=folder)

    def _run_on(self, arguments: Sequence[str], files: Files) -> bytes:
        return in_new_folder(lambda folder: self.run([*arguments, "-o", "made"], folder), files, ["made"])[0]


def own_compiler(target: Target | None = None) -> OwnCompiler | None:
    """The one to use for the target, by default this machine. None leaves the work to ziglang."""
    setting, here = os.environ.get("CC", "").strip(), this_platform()
    is_native = here in _ARCHITECTURE_MACROS and (target is None or target.platform == here)
    return _named(setting) if setting and is_native and not zig.is_installed() else None


def identity(target: Target | None = None) -> str:
    """Tells apart the compilers that a target may get."""
    return own.identity if (own := own_compiler(target)) else zig.identity()


@cache
def _named(setting: str) -> OwnCompiler:
    try:
        name, *arguments = shlex.split(setting)
    except ValueError as error:
        raise ToolchainError(f"cannot read CC={setting!r} as a command: {error}") from error
    if not (program := shutil.which(name)):
        raise ToolchainError(f"CC names {name!r}, which is not a program")
    command = (str(Path(program).absolute()), *arguments)
    macros = OwnCompiler(command).run(["-dM", "-E", "-x", "c", "-"]).decode(errors="replace")
    compiler = OwnCompiler(command, "\n".join(sorted(macros.splitlines())))
    if not all(map(compiler.defines, ("__GNUC__", "__linux__", _ARCHITECTURE_MACROS[this_platform()]))):
        raise ToolchainError(f"CC must be a gcc or clang that builds for {this_platform()}, and {setting!r} is not")
    return compiler
