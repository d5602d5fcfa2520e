"""What the compiler knows about a CPU: how to build for it, and what its cost model needs."""

import platform
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import UnsupportedError


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    tier: str
    """The instruction set, which a library checks for when it is opened."""
    flags: tuple[str, ...]
    vector_bytes: int
    registers: int
    has_fma: bool = True
    fma_units: int = 2
    fma_latency: int = 4
    loads_per_cycle: int = 2
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes


def _x86(tier: str, flags: str, vector_bytes: int, registers: int, has_fma: bool = True) -> Target:
    name, triple = f"x86_64-linux:{tier}", "x86_64-unknown-linux-gnu"
    return Target(name, triple, tier, tuple(flags.split()), vector_bytes, registers, has_fma)


SSE2 = _x86("sse2", "-march=x86-64", 16, 16, has_fma=False)
AVX2 = _x86("avx2", "-mavx2 -mfma -mf16c", 32, 16)
AVX512 = _x86("avx512", "-mavx512f -mavx512dq -mavx512cd -mavx512bw -mavx512vl -mfma -mf16c", 64, 32)

TARGETS = {target.name: target for target in (SSE2, AVX2, AVX512)}


def find_target(name: str) -> Target:
    if name == "host":
        return host()
    if name not in TARGETS:
        raise UnsupportedError(f"unknown target {name!r}; the targets are host, {', '.join(TARGETS)}")
    return TARGETS[name]


@cache
def host() -> Target:
    """This machine: its best instruction tier and its cache sizes."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UnsupportedError(f"the host target needs x86-64 Linux; this is {platform.machine()} {platform.system()}")
    with open("/proc/cpuinfo") as lines:
        first_cpu = takewhile(str.strip, lines)
        facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu)}
    features = set(facts.get("flags", "").split())
    best = next((t for t in (AVX512, AVX2) if {flag.removeprefix("-m") for flag in t.flags} <= features), SSE2)
    if best is AVX512 and (facts.get("vendor_id"), facts.get("cpu family")) == ("AuthenticAMD", "25"):
        best = replace(best, fma_units=1, loads_per_cycle=1)  # Zen 4 works on a 512-bit vector in two halves.
    sizes = _data_cache_sizes()
    return replace(best, name="host", l1_bytes=sizes.get(1, best.l1_bytes), l2_bytes=sizes.get(2, best.l2_bytes))


def _data_cache_sizes() -> dict[int, int]:
    """Bytes by cache level, as far as the kernel tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes
