"""Stand-ins for glibc to link against: the few symbols that generated code uses, with their versions and no code.

A reference with no version would bind to a symbol's oldest one, which for condition variables has another ABI.
"""

import os
from dataclasses import dataclass

from tensorkiln.core.target import Target

_BASE = "GLIBC_2.2.5"  # the first on x86-64
_LIBC = {
    _BASE: "close free getpid lseek madvise memcmp memmove memset mmap munmap open posix_memalign sched_yield "
    "pthread_mutex_destroy pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock",
    "GLIBC_2.3.2": "pthread_cond_broadcast pthread_cond_destroy pthread_cond_init pthread_cond_wait",
    "GLIBC_2.14": "memcpy",
    "GLIBC_2.17": "clock_gettime",
}
_THREADS = "pthread_create pthread_join"
"""In libpthread until glibc 2.34 moved them into libc."""


@dataclass(frozen=True)
class Stub:
    soname: str
    symbols: dict[str, str]
    """Names, separated by spaces, by version."""

    @property
    def source(self) -> str:
        return "".join(f"void {name}(void) {{}}\n" for names in self.symbols.values() for name in names.split())

    @property
    def version_script(self) -> str:
        return "".join(f"{version} {{ {names.replace(' ', '; ')}; }};\n" for version, names in self.symbols.items())


def stubs_for(target: Target) -> list[Stub]:
    if target.name == "host" and _host_glibc() >= (2, 34):
        return [Stub("libc.so.6", _LIBC | {"GLIBC_2.34": _THREADS})]
    return [Stub("libc.so.6", _LIBC), Stub("libpthread.so.0", {_BASE: _THREADS})]


def _host_glibc() -> tuple[int, ...]:
    try:
        _, version = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()
        return tuple(int(part) for part in version.split(".")[:2])
    except (OSError, ValueError):
        return ()
