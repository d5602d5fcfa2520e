"""Kernels as C, for each of a CPU's tiers of instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkiln.codegen.tables import print_tables
from tensorkiln.codegen.text import prelude
from tensorkiln.codegen.tiers import Tier, combine, qualified
from tensorkiln.compiler.backends.backend import Backend, LibraryCode
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.techniques import GPU_ONLY, Technique
from tensorkiln.kernel.instructions import FLOAT16_MULTIPLY_ADD, MATRIX_MULTIPLY_ADD
from tensorkiln.kernel.statements import Function
from tensorkiln.passes.byte_blocks import multiply_in_int8, multiply_in_int8_where_allowed
from tensorkiln.passes.pipeline import Pass
from tensorkiln.passes.scaled import FLOAT16, INT16, attend_in_half, scaled_rules
from tensorkiln.runtime.sources import c_source

if TYPE_CHECKING:
    from tensorkiln.codegen.functions import CFunction
    from tensorkiln.schedules.family import KernelFamily
    from tensorkiln.selection.operands import Operands


class CpuBackend(Backend):
    techniques = frozenset(Technique) - GPU_ONLY
    api_file = "api.h"
    runtime_file = "library.c"

    def precision_passes(self, options: Options) -> Sequence[Pass]:
        if options.precision == "int8":
            return [Pass("int8", (multiply_in_int8, attend_in_half))]
        allowed = [] if options.strict_math else [Pass("int8", (multiply_in_int8_where_allowed,))]
        return [*allowed, self._half_pass(options.techniques)] if options.precision == "half" else allowed

    def _half_pass(self, techniques: Set[Technique]) -> Pass:
        from tensorkiln.selection.estimates import layer_cycles

        # All tiers run one graph. It suits the first that has float16 arithmetic, which is what most ARM cores are.
        able = [tier for tier in self.target.bundled_tiers if FLOAT16_MULTIPLY_ADD.needs in tier.features]
        target, half = (able[0], FLOAT16) if able else (self.target, INT16)
        return Pass("half", scaled_rules(partial(layer_cycles, target, frozenset(techniques)), half))

    @property
    def integer_bands(self) -> bool:
        """Such a kernel takes a word of one row at a time, and would forgo `smmla` and Helium, which take more."""
        has_matrices = any(MATRIX_MULTIPLY_ADD.needs in tier.features for tier in self.target.bundled_tiers)
        return not (has_matrices or self.target.is_scalar)

    def stores_halves(self, options: Options) -> bool:
        return options.weights == "float16" or options.precision == "half"

    def families(self, operands: Operands, techniques: Set[Technique]) -> Iterable[KernelFamily[Any]]:
        from tensorkiln.selection.cpu import cpu_families

        return cpu_families(operands, self.target, techniques)

    def last_resort(self, operands: Operands) -> Iterator[KernelFamily[Any]]:
        from tensorkiln.selection.cpu import automatic_family

        return automatic_family(operands, self.target)

    def print_function(self, function: Function, family: str) -> CFunction:
        from tensorkiln.codegen.cpu.scalar import printer_for
        from tensorkiln.codegen.functions import c_function

        return c_function(function, family, printer_for(self.target))

    @property
    def prelude(self) -> str:
        return prelude(self.target)

    def start(self, units: TranslationUnits, functions: Mapping[str, str]) -> None:
        units.start_runtime(self.runtime_file)
        units.add(self.target, qualified(functions, units.name, self.target))

    def library_code(self, tiers: Sequence[Tier], units: TranslationUnits, layout: bytes) -> LibraryCode:
        tiers, name = combine(tiers, units.name), units.name
        tables = c_source("plan.h", name) + print_tables(tiers, name, layout)
        kernels = {tier.target: units.finish(tier) for tier in tiers}
        return LibraryCode(kernels, c_source(self.runtime_file, name), tables)
