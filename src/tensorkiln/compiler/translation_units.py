"""A library's C files. Each starts to compile as soon as it is complete, while the next kernels are being made."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorkiln.codegen.tiers import Tier, qualified
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.target import Target, find_target
from tensorkiln.runtime.manifest import EMITS, NAME_PATTERN
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain.build import Compilers, Source

# Starting clang costs about 30 ms, as much as compiling a few thousand characters of kernels.
# The files do not depend on this machine's cores, because the library's bytes must not.
_SHORTEST_FILE = 24_000
_LONGEST_FILE = 250_000
_GROWTH = 1 / 16
"""Between those, a file is complete at this share of all that came before."""


@dataclass(frozen=True)
class Packaging:
    """What to make of the code. compiler.py explains the options."""

    name: str
    target: str = "host"
    emit: str = "shared"
    embed_weights: bool = False
    freestanding: bool = False
    timed: bool = False
    incremental: bool = False
    outside_files: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if not NAME_PATTERN.fullmatch(self.name):
            rule = "at most 200 ASCII letters, digits and _, with no digit first"
            raise ModelError(f"the name {self.name!r} must be {rule}")
        if self.emit not in EMITS:
            raise UnsupportedError(f"emit must be one of {', '.join(EMITS)}, got {self.emit!r}")
        if self.freestanding and find_target(self.target).device:
            raise UnsupportedError("a library for a GPU opens its driver, so it cannot be freestanding")


@dataclass
class _Kernels:
    """One tier's so far."""

    files: dict[str, Source] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)
    waiting: str = ""
    characters: int = 0


class CFiles:
    def __init__(self, prelude: str, packaging: Packaging, compilers: Compilers) -> None:
        """`prelude` is what every kernel needs above it."""
        self.prelude, self.packaging, self.compilers = prelude, packaging, compilers
        self._kernels = defaultdict[Target, _Kernels](_Kernels)
        self._is_compiled = packaging.emit != "source" and not find_target(packaging.target).device

    def start_runtime(self, lowest: Target) -> None:
        """What a library for a CPU needs whatever its model is."""
        if self._is_compiled:
            self.compilers.start(self.runtime(c_source("library.c", self.packaging.name)), lowest)
            if self.packaging.emit == "shared":
                self.compilers.start_stubs(lowest, bool(self.packaging.outside_files))

    def runtime(self, text: str) -> Source:
        return replace(Source.baseline(_switches(self.packaging) + text), name=f"{self.packaging.name}_runtime.c")

    def add(self, target: Target, functions: Mapping[str, str]) -> None:
        """Definitions that the tier is sure to have, under their plain symbols."""
        if not target.device:
            self._add(target, qualified(functions, self.packaging.name, target))

    def finish(self, tier: Tier) -> dict[str, Source]:
        """All the files of a tier whose symbols are qualified, by name."""
        self._add(tier.target, dict(sorted(tier.functions.items())))
        self._complete_file(tier.target)
        return self._kernels[tier.target].files

    def _add(self, target: Target, functions: Mapping[str, str]) -> None:
        kernels = self._kernels[target]
        for symbol in [symbol for symbol in functions if symbol not in kernels.symbols]:
            kernels.symbols.add(symbol)
            kernels.waiting += f"\n{functions[symbol]}"
            enough = min(max(_GROWTH * kernels.characters, _SHORTEST_FILE), _LONGEST_FILE)
            if self.packaging.incremental or len(kernels.waiting) >= enough:
                self._complete_file(target)

    def _complete_file(self, target: Target) -> None:
        kernels = self._kernels[target]
        if kernels.waiting:
            name = f"{self.packaging.name}_{target.tier}_{len(kernels.files)}.c"
            kernels.files[name] = replace(Source.kernels(self.prelude + kernels.waiting, target), name=name)
            kernels.characters, kernels.waiting = kernels.characters + len(kernels.waiting), ""
            if self._is_compiled:
                self.compilers.start(kernels.files[name], target)


def _switches(packaging: Packaging) -> str:
    wanted = {
        "TIMED": packaging.timed,
        "FREESTANDING": packaging.freestanding,
        "EMBEDS_WEIGHTS": packaging.embed_weights,
    }
    return "".join(f"#define TK_{switch}\n" for switch, is_on in wanted.items() if is_on)
