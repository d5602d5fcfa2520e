"""What the compiler knows about a CPU: how to build for it, and what its cost model needs.

A platform, such as `x86_64-linux`, has tiers of instructions. A `Target` is one tier on one platform.
The host is the CPU that calls a model, and the target `host` is this machine's. A device is a GPU that a host drives.
A device takes a tier's place: `aarch64-android:opencl` has its kernels on the GPU, and the rest in the lowest tier.
CUDA's architectures may follow, as in `aarch64-linux:cuda:sm_87` or `cuda:sm_80,sm_89`.
"""

from dataclasses import dataclass, replace
from functools import cache

from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.gpu import NVIDIA, PHONE, Gpu, common_to
from tensorkiln.support.machine import Cpu, this_cpu, this_platform

_TRIPLES = {
    "x86_64-linux": "x86_64-unknown-linux-gnu",
    "aarch64-linux": "aarch64-unknown-linux-gnu",
    # All four parts: with three, LLVM does not see Android, and uses the reserved register x18.
    "aarch64-android": "aarch64-unknown-linux-android24",
    "aarch64-macos": "arm64-apple-macos11",
    "aarch64-ios": "arm64-apple-ios14",
    "x86_64-android": "x86_64-unknown-linux-android24",
    "x86_64-windows": "x86_64-pc-windows-gnu",
    "armv7-linux": "armv7a-unknown-linux-gnueabihf",
    "armv7-android": "armv7a-unknown-linux-androideabi24",
    "riscv64-linux": "riscv64-unknown-linux-gnu",
    "wasm32": "wasm32-unknown-unknown",
    "portable": "",
    "cortex-m4": "thumbv7em-unknown-none-eabihf",
    "cortex-m55": "thumbv8.1m.main-unknown-none-eabihf",
}
BARE_METAL = ("portable", "cortex-m4", "cortex-m55")
"""These assume no operating system, and little memory. Each is an architecture of its own."""
HOST_PLATFORMS = ("x86_64-linux", "aarch64-linux", "aarch64-macos", "x86_64-windows")
"""Where Python can load a library."""


def split_platform(platform: str) -> tuple[str, str]:
    """Its architecture and its operating system, which is empty for WebAssembly and for bare metal."""
    architecture, _, system = platform.partition("-")
    return (platform, "") if platform in BARE_METAL else (architecture, system)


@dataclass(frozen=True)
class Target:
    name: str
    platform: str
    tier: str
    """The instruction set or the device, which a library checks for when it is opened."""
    lineage: tuple[str, ...]
    """The instruction sets that it includes, ending with the highest."""
    flags: tuple[str, ...]
    """For clang and gcc alike."""
    vector_bytes: int
    registers: int
    has_fma: bool = True
    by_lane: int = 0
    """If a multiply-add can take its scalar from any lane of a register: how many such scalars one load brings."""
    loads_first: bool = False
    """The engine does all of a loop body's loads before its arithmetic, so that each needs a register to wait in."""
    fma_units: float = 2
    fma_latency: int = 4
    loads_per_cycle: int = 2
    splits_vectors: bool = False
    """It works on a vector in two halves, so one of half the width takes half the time."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    device: str = ""
    """`opencl` or `cuda` if the kernels run on a GPU. The other fields then describe the host."""
    architectures: tuple[int, ...] = ()
    """For CUDA: those to compile for, from the oldest, such as 90 for sm_90."""
    ptx_only: tuple[int, ...] = ()
    """Those of them that get no machine code, so that the driver compiles their PTX."""
    panel_bytes: int = 0
    """If tiers share the weights: the widest vector among them, which must not straddle two panels."""

    @property
    def features(self) -> frozenset[str]:
        # Not a field, because a set prints in another order in each process, and a target's repr is a cache key.
        return frozenset(self.lineage)

    @property
    def bundled_tiers(self) -> tuple["Target", ...]:
        """This one and those that share its graph and its weights, from the least preferred."""
        return find_tiers(self.platform) if self.panel_bytes else (self,)

    @property
    def gpu(self) -> Gpu:
        return common_to(self.architectures) if self.architectures else PHONE

    @property
    def host_tier(self) -> "Target":
        """For a GPU: what the kernels that stay on the CPU are built for. The library makes no choice of tier."""
        return PLATFORMS[self.platform][0]

    @property
    def loads_libraries(self) -> bool:
        """Whether its library opens another, such as a driver, when it runs."""
        return bool(self.device)

    @property
    def tuning_tier(self) -> str:
        """The name that its tuning records have for it, such as `avx2` or `cuda:sm_90`."""
        return self.tier if self.name == "host" else self.name.removeprefix(f"{self.platform}:")

    @property
    def triple(self) -> str:
        return _TRIPLES[self.platform]

    @property
    def architecture(self) -> str:
        return split_platform(self.platform)[0]

    @property
    def system(self) -> str:
        return split_platform(self.platform)[1]

    @property
    def is_bare_metal(self) -> bool:
        return self.platform in BARE_METAL

    @property
    def has_shared_libraries(self) -> bool:
        return not self.is_bare_metal and self.system != "ios"

    @property
    def is_scalar(self) -> bool:
        """Its kernels have no vectors, and `vector_bytes` is the size of a float."""
        return "scalar" in self.lineage

    @property
    def at_half_width(self) -> "Target":
        """What a target that splits its vectors is to code that uses only their lower halves."""
        faster = replace(self, fma_units=2 * self.fma_units, loads_per_cycle=2 * self.loads_per_cycle)
        return replace(faster, vector_bytes=self.vector_bytes // 2, splits_vectors=False)

    def lanes(self, dtype: DType) -> int:
        return 1 if self.is_scalar else self.vector_bytes // dtype.bytes

    def extends(self, other: "Target") -> bool:
        """Whether this is the other tier, with at most some products of bytes or of float16 added."""
        return other.tier in self.lineage and other.vector_bytes == self.vector_bytes

    def is_a(self, pattern: str) -> bool:
        """Whether a name such as `avx2`, `x86_64` or `x86_64-linux` covers this target, or else `gpu` or a device's.

        The empty name covers every CPU.
        """
        if self.device:
            return pattern == self.device or (pattern == "gpu" and self.device in DEVICES)
        is_tier = any(tier.tier == pattern and self.extends(tier) for tier in _TIERS[self.architecture])
        return is_tier or pattern in ("", self.architecture, self.platform)


def _base(platform: str, tier: str, flags: str, registers: int, has_fma: bool) -> Target:
    return Target(f"{platform}:{tier}", platform, tier, (tier,), tuple(flags.split()), 16, registers, has_fma)


def _above(lower: Target, tier: str, flags: str) -> Target:
    name, lineage = f"{lower.platform}:{tier}", (*lower.lineage, tier)
    return replace(lower, name=name, tier=tier, lineage=lineage, flags=tuple(flags.split()))


_AVX2_FLAGS = "-mavx2 -mfma -mf16c"
_AVX512_FLAGS = "-mavx512f -mavx512dq -mavx512cd -mavx512bw -mavx512vl -mfma -mf16c"

SSE2 = _base("x86_64-linux", "sse2", "-march=x86-64", registers=16, has_fma=False)
AVX2 = replace(_above(SSE2, "avx2", _AVX2_FLAGS), vector_bytes=32, has_fma=True)
AVXVNNI = _above(AVX2, "avxvnni", f"{_AVX2_FLAGS} -mavxvnni")
AVX512 = replace(_above(AVX2, "avx512", _AVX512_FLAGS), vector_bytes=64, registers=32)
AVX512VNNI = _above(AVX512, "avx512vnni", f"{_AVX512_FLAGS} -mavx512vnni")
# The big cores of phones have from 256 KiB of L2.
NEON = replace(
    _base("aarch64-linux", "neon", "-march=armv8-a", registers=32, has_fma=True), l2_bytes=256 << 10, by_lane=4
)
DOTPROD = _above(NEON, "dotprod", "-march=armv8.2-a+fp16+dotprod")
I8MM = _above(DOTPROD, "i8mm", "-march=armv8.2-a+fp16+dotprod+i8mm")
# The engine assigns the registers. On x86, V8 keeps one of the sixteen for itself.
SIMD128 = replace(_base("wasm32", "simd128", "-msimd128", registers=15, has_fma=False), loads_first=True)
# Android's 32-bit ABI promises NEON, but not the fused multiply-add that came with VFPv4.
NEONV7 = replace(
    _base("armv7-linux", "neonv7", "-march=armv7-a -mfpu=neon", registers=16, has_fma=False),
    fma_units=0.5,
    loads_per_cycle=1,
    l2_bytes=256 << 10,
)
PORTABLE = replace(
    _base("portable", "scalar", "", registers=16, has_fma=False),
    vector_bytes=4,
    fma_units=1,
    fma_latency=1,
    loads_per_cycle=1,
)
DSP = replace(_above(PORTABLE, "dsp", "-mcpu=cortex-m4 -mfloat-abi=hard"), has_fma=True)
HELIUM = _above(DSP, "helium", "-mcpu=cortex-m55 -mfloat-abi=hard")
RV64GC = replace(PORTABLE, flags=("-march=rv64gc",), registers=32, has_fma=True, fma_latency=5)

_TIERS = {
    "x86_64": (SSE2, AVX2, AVXVNNI, AVX512, AVX512VNNI),
    "aarch64": (NEON, DOTPROD, I8MM),
    "armv7": (NEONV7,),
    "riscv64": (RV64GC,),
    "wasm32": (SIMD128,),
    "portable": (PORTABLE,),
    "cortex-m4": (DSP,),
    "cortex-m55": (HELIUM,),
}
_CPU_FLAGS = {
    "avx2": "avx2 fma f16c",
    "avxvnni": "avx_vnni",
    "avx512": "avx512f avx512dq avx512cd avx512bw avx512vl",
    "avx512vnni": "avx512_vnni",
    "dotprod": "asimddp fphp asimdhp",
    "i8mm": "i8mm",
}
"""What each tier adds, as Linux names it. runtime/c/cpu.h asks the same of the processor."""

PLATFORMS = {
    platform: tuple(
        replace(tier, name=f"{platform}:{tier.tier}", platform=platform) for tier in _TIERS[split_platform(platform)[0]]
    )
    for platform in _TRIPLES
}
"""Each one's tiers, from the least preferred."""
TARGETS = {target.name: target for tiers in PLATFORMS.values() for target in tiers}

DEVICES = {
    "opencl": ("x86_64-linux", "aarch64-linux", "aarch64-android", "aarch64-macos", "x86_64-windows"),
    "cuda": ("x86_64-linux", "aarch64-linux", "x86_64-windows"),
}
"""The platforms that have a driver for each."""

ASCEND = "ascend910b"
ASCEND_TARGET = Target(ASCEND, "", ASCEND, (), (), vector_bytes=256, registers=0, device=ASCEND)
"""For users' schedules alone, since no library is built for it."""
ASCEND_TAKES = f'{ASCEND} takes one operator and no model: tk.compile(op.bind(...), target="{ASCEND}", emit="source")'


def _on_device(platform: str, device: str) -> Target:
    target = replace(PLATFORMS[platform][0], name=f"{platform}:{device}", tier=device, device=device)
    # The kernels' text differs at sm_80 and at sm_90, and each of these serves all later GPUs up to the next.
    return replace(target, architectures=(75, 80, 90), ptx_only=(75,)) if device == "cuda" else target


GPU_TARGETS = {
    f"{platform}:{device}": _on_device(platform, device)
    for device, platforms in DEVICES.items()
    for platform in platforms
}


def split_architectures(name: str) -> tuple[str, tuple[int, ...]]:
    """`cuda:sm_89,sm_80` is `cuda` and (80, 89). A name that lists none stays whole."""
    plain, _, listed = str(name).rpartition(":")
    if plain.rpartition(":")[2] != "cuda":
        return name, ()
    known = {f"sm_{architecture}": architecture for architecture in NVIDIA}
    for word in listed.split(","):
        if word not in known:
            raise UnsupportedError(f"unknown architecture {word!r} in {name!r}; CUDA's are {', '.join(known)}")
    return plain, tuple(sorted({known[word] for word in listed.split(",")}))


def find_tiers(name: str) -> tuple[Target, ...]:
    """The tiers that a target's name stands for, from the least preferred."""
    if name == "host":
        return (host(),)
    if name == ASCEND:
        raise UnsupportedError(ASCEND_TAKES)
    if name in TARGETS:
        return (TARGETS[name],)
    plain, architectures = split_architectures(name)
    if architectures:
        usual, listed = find_target(plain), ",".join(f"sm_{architecture}" for architecture in architectures)
        return (replace(usual, name=f"{usual.name}:{listed}", architectures=architectures, ptx_only=()),)
    if name in DEVICES:
        return find_tiers(f"{this_platform()}:{name}")
    if name in GPU_TARGETS:
        return (GPU_TARGETS[name],)
    if name in PLATFORMS:
        widest = max(tier.vector_bytes for tier in PLATFORMS[name])
        return tuple(replace(tier, panel_bytes=widest) for tier in PLATFORMS[name])
    if tiers := PLATFORMS.get(platform := str(name).partition(":")[0]):
        known = ", ".join(target.tier for target in (*tiers, *GPU_TARGETS.values()) if target.platform == platform)
        raise UnsupportedError(f"unknown target {name!r}; the tiers of {platform} are {known}")
    raise UnsupportedError(f"unknown target {name!r}; the targets are host, {', '.join([*PLATFORMS, *DEVICES])}")


def find_target(name: str) -> Target:
    """The lead tier, which chooses the weights' layouts for the others: the one that most machines will use."""
    tiers = find_tiers(name)
    return next((target for target in tiers if target.tier == "avx2"), tiers[0])


def check_target_pattern(pattern: str) -> None:
    targets = [*TARGETS.values(), ASCEND_TARGET, *GPU_TARGETS.values()]
    if not any(target.is_a(pattern) for target in targets):
        tiers = ", ".join([*dict.fromkeys(target.tier for target in targets), "gpu"])
        raise UnsupportedError(f"{pattern!r} is no target, architecture or instruction set, such as {tiers}")


@cache
def host() -> Target:
    """This machine: its best instruction tier and its cache sizes."""
    if (platform := this_platform()) not in HOST_PLATFORMS:
        raise UnsupportedError(f"the host target needs one of {', '.join(HOST_PLATFORMS)}, and this is {platform}")
    return best_target(platform, this_cpu())


def best_target(platform: str, cpu: Cpu) -> Target:
    best = [target for target in PLATFORMS[platform] if can_run(cpu, target)][-1]
    if "avx512" in best.features and cpu.is_zen3_or_4:
        best = replace(best, fma_units=1, loads_per_cycle=1, splits_vectors=True)
    l1, l2 = cpu.cache_bytes.get(1, best.l1_bytes), cpu.cache_bytes.get(2, best.l2_bytes)
    return replace(best, name="host", l1_bytes=l1, l2_bytes=l2)


def can_run(cpu: Cpu, target: Target) -> bool:
    """For a CPU of the target's architecture."""
    return all(cpu.flags.issuperset(_CPU_FLAGS.get(tier, "").split()) for tier in target.lineage)
