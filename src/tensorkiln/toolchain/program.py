"""A source to an executable that needs only the platform's C library."""

from collections.abc import Mapping, Sequence

from tensorkiln.core.target import Target
from tensorkiln.toolchain import libc, zig
from tensorkiln.toolchain.build import Source, arithmetic_helpers, compile_source
from tensorkiln.toolchain.cache import Cache, key_of

_LOADERS = {
    "x86_64-linux": "/lib64/ld-linux-x86-64.so.2",
    "aarch64-linux": "/lib/ld-linux-aarch64.so.1",
    "armv7-linux": "/lib/ld-linux-armhf.so.3",
    "riscv64-linux": "/lib/ld-linux-riscv64-lp64d.so.1",
    "aarch64-android": "/system/bin/linker64",
    "armv7-android": "/system/bin/linker",
    "x86_64-android": "/system/bin/linker64",
}
PROGRAM_PLATFORMS = (*_LOADERS, "aarch64-macos")


def build_program(source: Source, target: Target, bionic: Mapping[str, Sequence[str]]) -> bytes:
    """Except on macOS, the source defines `_start`. `bionic` has what it needs of Android's libraries, by file."""
    sources = [source, *arithmetic_helpers(target)]
    key = key_of(zig.identity(), target.triple, libc.identity(target), repr((sources, bionic, _arguments(target))))
    return Cache.default().get_or_make(key, _build, sources, target, bionic)


def _build(sources: Sequence[Source], target: Target, bionic: Mapping[str, Sequence[str]]) -> bytes:
    files = {f"{n}.o": compile_source(source, target) for n, source in enumerate(sources)}
    files |= libc.program_stubs(target, bionic)
    return zig.run([*_arguments(target), *files], files, ["made"])[0]


def _arguments(target: Target) -> list[str]:
    if target.system == "macos":
        flags = ["-target", "aarch64-macos.11.0", "-OReleaseFast", "-fstrip", "-fno-compiler-rt", "-lc"]
        return ["build-exe", *flags, "-femit-bin=made"]
    flags = ["-pie", "-dynamic-linker", _LOADERS[target.platform], "--hash-style=both", "-z", "now"]
    if target.architecture == "aarch64":
        flags.append("--fix-cortex-a53-843419")
    return ["ld.lld", *flags, "-o", "made"]
