"""What the operating system says about the machine that this process runs on."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

_APPLE_FEATURES = {"asimddp": "DotProd", "fphp": "FP16", "asimdhp": "FP16", "i8mm": "I8MM"}


@dataclass(frozen=True)
class Cpu:
    name: str
    flags: frozenset[str]
    """As Linux names them."""
    cache_bytes: dict[int, int]
    """One core's share of each data cache that is known, by level."""
    is_zen3_or_4: bool = False


def this_platform() -> str:
    """Spelled as a target is, such as `aarch64-macos`."""
    architecture, system = platform.machine().lower(), platform.system().lower()
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(architecture, architecture)
    return f"{architecture}-{'macos' if system == 'darwin' else system}"


@cache
def this_cpu() -> Cpu:
    if sys.platform == "darwin":
        return _apple_cpu()
    try:
        with open("/proc/cpuinfo") as lines:
            first = "".join(takewhile(str.strip, lines))
    except OSError:
        first = ""
    return linux_cpu(first, Path("/sys/devices/system/cpu/cpu0/cache"))


def linux_cpu(cpuinfo: str, caches: Path) -> Cpu:
    """From one CPU's paragraph of /proc/cpuinfo, and its folder of caches."""
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in cpuinfo.splitlines())}
    arm_name = " ".join(facts[key] for key in ("CPU implementer", "CPU part") if key in facts)
    name = " ".join(facts.get("model name", "").split()) or f"{platform.machine()} {arm_name}".strip()
    sizes = {level: size for level, size, _ in data_caches(caches)}
    flags = frozenset((facts.get("flags") or facts.get("Features", "")).split())
    return Cpu(name, flags, sizes, (facts.get("vendor_id"), facts.get("cpu family")) == ("AuthenticAMD", "25"))


def data_caches(caches: Path) -> Iterator[tuple[int, int, str]]:
    """From a CPU's folder of caches: the level and the bytes of each, and which CPUs share it."""
    for folder in caches.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / file).read_text().strip() for file in ("level", "type", "size"))
            sharers = folder / "shared_cpu_list"
            if kind != "Instruction":
                yield int(level), int(size.removesuffix("K")) << 10, sharers.read_text() if sharers.exists() else ""


def _apple_cpu() -> Cpu:
    def number(name: str) -> int:
        return int.from_bytes(_sysctl(name), "little")

    # Level 0 is that of the fastest cores, a cluster of which shares one L2.
    l1, l2, sharers = (number(f"hw.perflevel0.{name}") for name in ("l1dcachesize", "l2cachesize", "cpusperl2"))
    return Cpu(
        _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine(),
        frozenset(flag for flag, name in _APPLE_FEATURES.items() if number(f"hw.optional.arm.FEAT_{name}")),
        {level: size for level, size in ((1, l1), (2, l2 // max(sharers, 1))) if size},
    )


def _sysctl(name: str) -> bytes:
    """Empty where the system has no such entry."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
