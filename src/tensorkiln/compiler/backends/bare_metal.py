"""A CPU with no operating system: the weights stay in flash, and all else is chosen to need little RAM."""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING

from tensorkiln.compiler.backends.cpu import CpuBackend
from tensorkiln.compiler.options import OptionError, Options
from tensorkiln.core.techniques import Technique
from tensorkiln.kernel.compact import compacted
from tensorkiln.kernel.statements import Function

if TYPE_CHECKING:
    from tensorkiln.selection.candidates import Candidate
    from tensorkiln.selection.operands import Operands

_NEGLIGIBLE_BYTES = 2048
"""With less for its copies, a window's task would mostly copy its halo."""


class BareMetalBackend(CpuBackend):
    # Winograd's filters are several times the size of the model's, and would be made in RAM.
    techniques = CpuBackend.techniques - {Technique.WINOGRAD, Technique.LAYER_CHAINS}
    runtime_file = "bare_metal.c"

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        platform = self.target.platform
        if options.weights == "float16":
            raise OptionError(f"{platform} keeps the weights in flash, and float16 ones are widened in RAM: use int8")
        if options.emit == "static" and not self.target.triple:
            raise OptionError(f"{platform} is for no one processor, so it gives only source, and no archive")

    def stores_halves(self, options: Options) -> bool:
        return False

    def candidates(self, operands: Operands, techniques: Set[Technique]) -> list[Candidate]:
        """Only those that need the least memory."""
        every = [(each, each.family.staged_bytes(each.config)) for each in super().candidates(operands, techniques)]
        most = max(min(size for _, size in every), _NEGLIGIBLE_BYTES)
        return [each for each, size in every if size <= most]

    def finish_function(self, function: Function) -> Function:
        return compacted(function)
