"""Objects to a library, by each platform's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.target import Target
from tensorkiln.toolchain import cc, zig
from tensorkiln.toolchain.libc import stubs_for
from tensorkiln.toolchain.process import Files

_ELF_FLAGS = ("-Bsymbolic", "--as-needed", "--eh-frame-hdr", "--hash-style=both", "-z", "defs", "-z", "now")
_WASM_STACK_BYTES = 1 << 20


@dataclass(frozen=True)
class Link:
    """A run of a linker, but for its objects."""

    arguments: tuple[str, ...]
    results: tuple[str, ...]
    """The library's file, and then any that go with it."""
    script: str = ""
    """The content of a file that the arguments call `script`."""
    needs_libc: bool = True
    elf_flags: tuple[str, ...] = ()
    """For a shared library in ELF: those of the arguments that any linker takes."""

    def run(self, objects: Files, target: Target, with_maths: bool) -> list[bytes]:
        script = {"script": self.script.encode()}
        if self.elf_flags and (own := cc.own_compiler(target)):
            return [own.link(self.elf_flags, [*objects, "-ldl", *["-lm"] * with_maths], {**objects, **script})]
        files = {**objects, **(stubs_for(target, with_maths) if self.needs_libc else {})}
        return zig.run([*self.arguments, *files], {**files, **script}, self.results)


def shared_library(file: str, target: Target, exports: Sequence[str] | None) -> Link:
    """With no `exports`, on a platform that can be the host, every visible symbol is exported."""
    if target.system in ("linux", "android"):
        return _elf(file, target, exports)
    if target.system == "macos":
        return _mach_o(file)
    if target.system == "windows":
        return _dll(file, exports)
    assert exports
    return _wasm(file, exports)


def archive(file: str, target: Target) -> Link:
    """`L` takes in the members of other archives, and `D` leaves out times and owners."""
    kind = "darwin" if target.system in ("macos", "ios") else "gnu"
    return Link(("ar", f"--format={kind}", "qcsLD", file), (file,), needs_libc=False)


def _elf(file: str, target: Target, exports: Sequence[str] | None) -> Link:
    flags = [*_ELF_FLAGS, "-soname", file, "--version-script=script"]
    if target.architecture == "aarch64":
        flags.append("--fix-cortex-a53-843419")
    if target.system == "android":
        flags += ["-z", "max-page-size=16384", "--pack-dyn-relocs=none"]
    script = f"{{ global: {'; '.join(exports)}; local: *; }};" if exports else "{ global: *; };"
    return Link(("ld.lld", "-shared", *flags, "-o", file), (file,), script, elf_flags=tuple(flags))


def _mach_o(file: str) -> Link:
    """By Zig's own linker, which also signs the library as Apple's processors require."""
    flags = ("-dynamic", "-target", "aarch64-macos.11.0", "-OReleaseFast", "-fstrip", "-fno-compiler-rt", "-lc")
    return Link(("build-lib", *flags, "-install_name", f"@rpath/{file}", f"-femit-bin={file}"), (file,))


def _dll(file: str, exports: Sequence[str] | None) -> Link:
    imports = f"{file.removesuffix('.dll')}.lib"
    # The two names are for one function, which touches each page of a large stack frame in turn.
    flags = ("/dll", "/noentry", "/nodefaultlib", "/Brepro", "/machine:x64", "/alternatename:___chkstk_ms=__chkstk")
    script = "\n".join(["EXPORTS", *(exports or ()), ""])
    exporting = ("/def:script",) if exports else ("/lldmingw", "/export-all-symbols")
    return Link(("lld-link", *flags, *exporting, f"/out:{file}", f"/implib:{imports}"), (file, imports), script)


def _wasm(file: str, exports: Sequence[str]) -> Link:
    # With the stack first, an overflow traps instead of overwriting data.
    flags = ("--no-entry", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}", "--strip-debug")
    return Link(("wasm-ld", *flags, *(f"--export={name}" for name in exports), "-o", file), (file,))
