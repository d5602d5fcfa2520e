"""A library's C files. Each starts to compile as soon as it is complete, while the next kernels are being made."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.options import Options
from tensorkiln.core.target import Target
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain.build import Compilers, Source

# Starting clang costs about 30 ms, as much as compiling a few thousand characters of kernels.
# The files do not depend on this machine's cores, because the library's bytes must not.
_SHORTEST_FILE = 24_000
_LONGEST_FILE = 250_000
_GROWTH = 1 / 16
"""Between those, a file is complete at this share of all that came before."""


@dataclass
class _Kernels:
    """One tier's so far."""

    files: dict[str, Source] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)
    waiting: str = ""
    characters: int = 0


class TranslationUnits:
    def __init__(
        self, prelude: str, options: Options, compilers: Compilers, outside_files: Sequence[Path] = ()
    ) -> None:
        """`prelude` is what every kernel needs above it, and `outside_files` define the user's C functions."""
        assert options.name
        self.prelude, self.options, self.name, self.compilers = prelude, options, options.name, compilers
        self.outside_files = outside_files
        self._kernels = defaultdict[Target, _Kernels](_Kernels)
        self._is_compiled, self._has_runtime = options.emit != "source", False

    def start_runtime(self, file: str) -> None:
        """What a library needs whatever its model is."""
        if self._is_compiled and not self._has_runtime:
            self._has_runtime, lowest = True, self.options.tiers[0]
            self.compilers.start(self.runtime(c_source(file, self.name)), lowest)
            if self.options.emit == "shared":
                self.compilers.start_stubs(lowest, bool(self.outside_files))

    def runtime(self, text: str) -> Source:
        return replace(Source.baseline(_switches(self.options) + text), name=f"{self.name}_runtime.c")

    def finish(self, tier: Tier) -> dict[str, Source]:
        """All the files of a tier whose symbols are qualified, by name."""
        self.add(tier.target, dict(sorted(tier.functions.items())))
        self._complete_file(tier.target)
        return self._kernels[tier.target].files

    def add(self, target: Target, functions: Mapping[str, str]) -> None:
        """Definitions that the tier is sure to have, under their qualified symbols."""
        kernels = self._kernels[target]
        for symbol in [symbol for symbol in functions if symbol not in kernels.symbols]:
            kernels.symbols.add(symbol)
            kernels.waiting += f"\n{functions[symbol]}"
            enough = min(max(_GROWTH * kernels.characters, _SHORTEST_FILE), _LONGEST_FILE)
            if self.options.incremental or len(kernels.waiting) >= enough:
                self._complete_file(target)

    def _complete_file(self, target: Target) -> None:
        kernels = self._kernels[target]
        if kernels.waiting:
            name = f"{self.name}_{target.tier}_{len(kernels.files)}.c"
            kernels.files[name] = replace(Source.kernels(self.prelude + kernels.waiting, target), name=name)
            kernels.characters, kernels.waiting = kernels.characters + len(kernels.waiting), ""
            if self._is_compiled:
                self.compilers.start(kernels.files[name], target)


def _switches(options: Options) -> str:
    wanted = {
        "TIMED": options.timed,
        "FREESTANDING": options.freestanding,
        "EMBEDS_WEIGHTS": options.embed_weights,
    }
    return "".join(f"#define TK_{switch}\n" for switch, is_on in wanted.items() if is_on)
