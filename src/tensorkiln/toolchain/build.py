"""C sources to a library. The same sources give the same bytes, from the cache where it has them."""

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self

from tensorkiln.core.errors import ToolchainError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import DSP, HELIUM, Target
from tensorkiln.support.threads import Threads
from tensorkiln.toolchain import cc, libc, zig
from tensorkiln.toolchain.cache import Cache, key_of
from tensorkiln.toolchain.link import Link
from tensorkiln.toolchain.outside import Outside
from tensorkiln.toolchain.process import Files

_COMMON_FLAGS = ("-ffreestanding", "-fno-stack-protector", "-fvisibility=hidden")
_UNWIND_TABLES = "-fasynchronous-unwind-tables"
"""Freestanding code has none by default. Windows requires them, and debuggers and profilers read them everywhere."""
_PLAIN_MEMCPY = ("-meabi", "gnu")
"""In place of `__aeabi_memcpy` and its kin, which not every C library has."""
_FOR_FIRMWARE = ("-ffunction-sections", "-fdata-sections", "-fstack-size-section", "-fshort-enums", *_PLAIN_MEMCPY)
"""The user's linker can then drop what is never called, and footprint.py finds the frames' sizes.
The API has no enum, but the linker of arm-none-eabi-gcc warns unless they are as short as its own."""
_ARCHITECTURE_FLAGS = {
    "x86_64": ("-fPIC", _UNWIND_TABLES),
    "aarch64": ("-fPIC", _UNWIND_TABLES, "-mno-outline-atomics"),  # Those would call into the compiler's own library.
    "armv7": ("-fPIC", _UNWIND_TABLES, "-march=armv7-a", "-mfpu=vfpv3-d16", *_PLAIN_MEMCPY),
    "riscv64": ("-fPIC", _UNWIND_TABLES),
    "cortex-m4": (*DSP.flags, *_FOR_FIRMWARE),
    "cortex-m55": (*HELIUM.flags, *_FOR_FIRMWARE),
    "wasm32": ("-mbulk-memory", "-mnontrapping-fptoint", "-mno-reference-types"),
}
RESULT_FLAGS = ("-fno-math-errno", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fsigned-char")
"""Rounding is as written, integers wrap, and the arena holds different types in turn. Every compiler needs these.

In clang, comparing vectors of bytes gives `char`. Where that is unsigned, as on ARM, a mask would widen to 255, not -1.
"""
# The schedule has already decided on vectors and unrolling, which would be most of the compile time.
# And instructions stay in the schedule's order, which is known to fit the registers.
CLANG_FLAGS = ("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-mllvm", "-enable-misched=false")
GCC_FLAGS = ("-fno-tree-vectorize", "-fno-schedule-insns", "-Wno-psabi")

_UNDEFINED = re.compile(r"undefined (?:(?:hidden )?symbol: |reference to `)(\w+)")


@dataclass(frozen=True)
class Source:
    """A self-contained translation unit."""

    text: str
    flags: tuple[str, ...]
    files: Files = field(default_factory=dict)
    """What it embeds. That would crowd everything else out of the cache, so such a source is never cached."""
    name: str = "source.c"
    """For reports only."""
    is_scheduled: bool = False
    """Its loops are vectorised, unrolled and ordered already."""

    @classmethod
    def kernels(cls, text: str, target: Target) -> Self:
        return cls(text, ("-O2", *RESULT_FLAGS, *target.flags), is_scheduled=True)

    @classmethod
    def baseline(cls, text: str) -> Self:
        """Code that must run on any CPU of the architecture, if only to report that the kernels cannot."""
        return cls(text, ("-O2", "-fno-tree-vectorize", "-fno-unroll-loops"))

    @classmethod
    def data(cls, text: str, files: Files | None = None) -> Self:
        return cls(text, ("-O0",), files or {})

    @classmethod
    def outside(cls, text: str, target: Target) -> Self:
        """A user's file, which is preprocessed already."""
        return cls(text, ("-O2", "-fhosted", "-undef", "-w", *target.flags))


def arithmetic_helpers(target: Target) -> list[Source]:
    """What the compiler calls for the instructions that a CPU lacks. An archive leaves it to the user's toolchain."""
    if target.architecture != "armv7":
        return []
    return [replace(Source.baseline(Path(__file__).with_name("eabi.c").read_text()), name="eabi.c")]


class Compilers(AbstractContextManager["Compilers"]):
    """Compiles sources in the background, each once and in the order that they come, with up to `jobs` processes."""

    def __init__(self, jobs: int = 1, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._executor = Threads(jobs)
        self._objects: dict[str, Future[bytes]] = {}
        self._stubs: dict[tuple[Target, bool], Future[dict[str, bytes]]] = {}

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def start(self, source: Source, target: Target) -> Future[bytes]:
        if (key := _key(source, target)) not in self._objects or source.files:
            self._objects[key] = self._executor.submit(compile_source, source, target, self.progress)
        return self._objects[key]

    def start_stubs(self, target: Target, with_maths: bool) -> Future[dict[str, bytes]]:
        """Those of the C library. A link finds them in the cache."""
        if (target, with_maths) not in self._stubs:
            self._stubs[target, with_maths] = self._executor.submit(libc.stubs_for, target, with_maths)
        return self._stubs[target, with_maths]

    def objects(self, sources: Sequence[Source], target: Target) -> list[bytes]:
        futures = [self.start(source, target) for source in sources]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            self.progress.report("compile C", done, len(sources))
        return [future.result() for future in futures]


def build_library(
    sources: Sequence[Source], link: Link, target: Target, outside: Outside, compilers: Compilers
) -> list[bytes]:
    """The link's results. The user's files are built for `target`, so that must be the library's lowest tier."""
    progress, store = compilers.progress, Cache.default()
    sources = [*sources, *(Source.outside(text, target) for text in outside.sources)]
    sources += arithmetic_helpers(target) if link.needs_libc else []

    @cache
    def build() -> list[bytes]:
        with progress.phase("compile C"):
            stubs = [compilers.start_stubs(target, bool(outside))] if link.needs_libc else []
            objects = compilers.objects(sources, target)
            wait(stubs)
        with progress.phase("link"):
            inputs = [*((".o", content) for content in objects), *outside.binaries]
            return _link(link, {f"{n}{suffix}": content for n, (suffix, content) in enumerate(inputs)}, target, outside)

    if any(source.files for source in sources):
        return build()
    binaries = (suffix + hashlib.sha256(content).hexdigest() for suffix, content in outside.binaries)
    key = key_of(repr(link), libc.identity(target), *(_key(source, target) for source in sources), *binaries)
    return [store.get_or_make(key_of(key, file), lambda n: build()[n], n) for n, file in enumerate(link.results)]


def compile_source(source: Source, target: Target, progress: Progress | None = None) -> bytes:
    with (progress or Progress()).piece("file", source.name) as facts:
        facts.update(cached=True, characters=len(source.text))

        def make() -> bytes:
            facts["cached"] = False
            return (cc.own_compiler(target) or zig).compile_c(source.text, _flags(source, target), source.files)

        return make() if source.files else Cache.default().get_or_make(_key(source, target), make)


def _link(link: Link, objects: Files, target: Target, outside: Outside) -> list[bytes]:
    try:
        return link.run(objects, target, with_maths=bool(outside))
    except ToolchainError as error:
        symbols = dict.fromkeys(_UNDEFINED.findall(str(error)))
        if not (outside and symbols):
            raise
        names = ", ".join(name.removeprefix("_" if target.system == "macos" else "") for name in symbols)
        message = f"neither the external functions' files nor the C library for {target.platform} define {names}"
        raise ToolchainError(message) from error


def _key(source: Source, target: Target) -> str:
    return key_of(cc.identity(target), *_flags(source, target), source.text)


def _flags(source: Source, target: Target) -> tuple[str, ...]:
    own = cc.own_compiler(target)
    triple = () if own else (f"--target={target.triple}",)
    as_written = (GCC_FLAGS if own and not own.is_clang else CLANG_FLAGS) * source.is_scheduled
    return (*triple, *_COMMON_FLAGS, *_ARCHITECTURE_FLAGS[target.architecture], *as_written, *source.flags)
