"""Users' own C files, objects and archives, which are linked into a library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.core.errors import ToolchainError
from tensorkiln.core.target import Target, find_target
from tensorkiln.toolchain import cc, glibc, zig

_HEADERS = {
    "x86_64-linux": "x86-linux-gnu generic-glibc x86-linux-any any-linux-any",
    "aarch64-linux": "aarch64-linux-gnu generic-glibc aarch64-linux-any any-linux-any",
    "armv7-linux": "arm-linux-gnu generic-glibc arm-linux-any any-linux-any",
    "riscv64-linux": "riscv-linux-gnu generic-glibc riscv-linux-any any-linux-any",
    # The toolchain has none of bionic's. For the standard functions that libc.py offers, musl's say the same.
    "aarch64-android": "aarch64-linux-musl generic-musl",
    "armv7-android": "arm-linux-musl generic-musl",
    "x86_64-android": "x86_64-linux-musl generic-musl",
    "aarch64-macos": "any-darwin-any",
    "aarch64-ios": "any-darwin-any",
    "x86_64-windows": "any-windows-any",
    "wasm32": "wasm-wasi-musl generic-musl",
    "cortex-m4": "arm-linux-musl generic-musl",
    "cortex-m55": "arm-linux-musl generic-musl",
}
_UNIVERSAL_CRT = ("-D__MSVCRT_VERSION__=0xE00", "-D__CRT__NO_INLINE")


@dataclass(frozen=True)
class Outside:
    sources: tuple[str, ...] = ()
    """Each C file with all its headers pasted in, so that its text says when it has changed."""
    binaries: tuple[tuple[str, bytes], ...] = ()
    """Each object or archive, after its suffix."""

    def __bool__(self) -> bool:
        return bool(self.sources or self.binaries)


def read_outside(files: Sequence[Path], target: Target, portable: bool = False) -> Outside:
    """A `portable` source keeps its includes of the C library's headers, for another compiler to follow."""
    try:
        binaries = tuple((file.suffix, file.read_bytes()) for file in files if file.suffix != ".c")
    except OSError as error:
        raise ToolchainError(f"cannot read {error.filename}: {error.strerror}") from error
    return Outside(tuple(_preprocess(file, target, portable) for file in files if file.suffix == ".c"), binaries)


def _preprocess(file: Path, target: Target, portable: bool) -> str:
    flags = ["-O2", *target.flags]
    if not target.triple:  # Any machine's headers will do, as long as the file cannot tell which it was.
        flags, target = [*flags, "-undef"], find_target("cortex-m4")
    if not portable and (own := cc.own_compiler(target)):
        return own.preprocess(file, flags)
    flags += [f"--target={target.triple}", *header_flags(target)]
    return zig.preprocess(file, [*flags, "-fkeep-system-includes", "-P"] if portable else flags)


def header_flags(target: Target) -> list[str]:
    """For including the C library's headers."""
    flags = [f"-isystem{zig.resource(f'libc/include/{folder}')}" for folder in _HEADERS[target.platform].split()]
    if target.system == "linux":
        flags.append(f"-D__GLIBC_MINOR__={glibc.release_for(target)[1]}")
    return [*flags, *(_UNIVERSAL_CRT if target.system == "windows" else ())]
