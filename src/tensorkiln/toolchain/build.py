"""C sources to a shared library. The same sources give the same bytes, from the cache where it has them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Self

from tensorkiln.core.progress import Progress
from tensorkiln.core.target import Target
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.cache import Cache, key_of
from tensorkiln.toolchain.libc import Stub, stubs_for

_COMMON_FLAGS = ("-ffreestanding", "-fPIC", "-fno-stack-protector", "-fvisibility=hidden")
_KERNEL_FLAGS = (
    "-O2",
    # The schedule has already decided these, and they would be most of the compile time.
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"),
    # Instructions stay in the schedule's order, which is known to fit the registers.
    *("-mllvm", "-enable-misched=false"),
    # Rounding is as written, integers wrap, and the arena holds different types in turn.
    *("-fno-math-errno", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"),
)
_LINK_FLAGS = ("-shared", "-Bsymbolic", "--as-needed", "--eh-frame-hdr", "--hash-style=both", "-z", "defs", "-z", "now")


@dataclass(frozen=True)
class Source:
    """A self-contained translation unit."""

    text: str
    flags: tuple[str, ...]

    @classmethod
    def kernels(cls, text: str, target: Target) -> Self:
        return cls(text, (*_KERNEL_FLAGS, *target.flags))

    @classmethod
    def baseline(cls, text: str) -> Self:
        """Code that must run on any CPU of the architecture, if only to report that the kernels cannot."""
        return cls(text, ("-O2", "-fno-vectorize", "-fno-unroll-loops"))

    @classmethod
    def data(cls, text: str) -> Self:
        return cls(text, ("-O0",))


def build_library(
    sources: Sequence[Source], soname: str, target: Target, jobs: int = 1, progress: Progress | None = None
) -> bytes:
    """Compile with up to `jobs` processes, starting them in the order given, and link."""
    builder, progress = _Builder(target, Cache.default()), progress or Progress()
    stubs = stubs_for(target)
    key = key_of(soname, *_LINK_FLAGS, repr(stubs), *map(builder.object_key, sources))

    def build() -> bytes:
        with progress.phase("compile C"):
            objects = builder.compile_all(sources, jobs, lambda done: progress.report("compile C", done, len(sources)))
        with progress.phase("link"):
            files = {f"{number}.o": content for number, content in enumerate(objects)}
            files |= {stub.soname: builder.stub_library(stub) for stub in stubs}
            return zig.link(files, [*_LINK_FLAGS, "-soname", soname, *files])

    return builder.cached(key, build)


@dataclass(frozen=True)
class _Builder:
    target: Target
    cache: Cache

    def cached(self, key: str, make: Callable[[], bytes]) -> bytes:
        content = self.cache.get(key)
        if content is None:
            content = make()
            self.cache.put(key, content)
        return content

    def object_key(self, source: Source) -> str:
        return key_of(zig.identity(), *self._flags(source), source.text)

    def compile(self, source: Source) -> bytes:
        return self.cached(self.object_key(source), lambda: zig.compile_c(source.text, self._flags(source)))

    def compile_all(self, sources: Sequence[Source], jobs: int, report: Callable[[int], None]) -> list[bytes]:
        executor = ThreadPoolExecutor(jobs)
        try:
            futures = [executor.submit(self.compile, source) for source in sources]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                report(done)
            return [future.result() for future in futures]
        finally:
            executor.shutdown(cancel_futures=True)

    def stub_library(self, stub: Stub) -> bytes:
        source = Source(stub.source, ("-fvisibility=default", "-w"))

        def link() -> bytes:
            files = {"stub.o": self.compile(source), "versions": stub.version_script.encode()}
            return zig.link(files, ["-shared", "-soname", stub.soname, "--version-script=versions", "stub.o"])

        return self.cached(key_of(repr(stub), self.object_key(source)), link)

    def _flags(self, source: Source) -> tuple[str, ...]:
        return (f"--target={self.target.triple}", *_COMMON_FLAGS, *source.flags)
