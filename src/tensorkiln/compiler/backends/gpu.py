"""Kernels as OpenCL C or CUDA. The library holds them as data, beside a runtime for their driver."""

from __future__ import annotations

import textwrap
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.codegen.gpu.tables import Code, print_device_tables
from tensorkiln.codegen.text import cuda_module, device_prelude, prelude
from tensorkiln.codegen.tiers import Tier, qualified
from tensorkiln.compiler.backends.backend import Backend, LibraryCode
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.techniques import CPU_ONLY, Technique
from tensorkiln.fusion.arguments import check_arguments, split_wide_groups
from tensorkiln.fusion.group import CUTLASS, Group
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.rewrite import NearMiss, rewrite
from tensorkiln.kernel.statements import Function
from tensorkiln.passes import halves
from tensorkiln.passes.pipeline import Pass
from tensorkiln.passes.single_precision import round_integers_directly
from tensorkiln.passes.state import append_without_padding
from tensorkiln.plan.kernels import CompiledKernel
from tensorkiln.runtime.sources import c_source
from tensorkiln.selection import sides
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.toolchain import nvrtc

if TYPE_CHECKING:
    from tensorkiln.codegen.functions import CFunction
    from tensorkiln.schedules.family import KernelFamily
    from tensorkiln.selection.operands import Operands

_MOST_ELEMENTS = 2**31 - 1
"""A grid has no more blocks than this."""


class GpuBackend(Backend):
    api_file = "device_api.h"
    cmake_libraries = ("${CMAKE_DL_LIBS}",)
    has_accelerator = True
    argument_bytes: ClassVar[int]
    """The most that a kernel takes with any driver."""

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if options.freestanding:
            raise UnsupportedError("a library for a GPU opens its driver, so it cannot be freestanding")
        if options.precision == "int8":
            raise UnsupportedError("precision int8 is for CPUs; on a GPU, use half, with int8 or int4 weights")

    def precision_passes(self, options: Options) -> Sequence[Pass]:
        if options.precision != "half":
            return ()
        return (
            Pass("half", (halves.multiply_in_half, halves.window_over_halves)),
            Pass("stored_halves", (halves.read_the_stored_halves,)),
        )

    def legalize(self, graph: Graph) -> None:
        for each in graph.family():
            rewrite(each, [round_integers_directly, append_without_padding])
            for value in (value for value in each.order() if value.data is None):
                each.require(_MOST_ELEMENTS - value.type.elements, "on a GPU, a tensor must have under 2^31 elements")

    def split_groups(self, groups: Sequence[Group]) -> Sequence[Group]:
        return split_wide_groups(groups, self.argument_bytes)

    def choose_sides(self, graph: Graph, groups: Sequence[Group]) -> tuple[Sequence[Group], list[NearMiss]]:
        return sides.choose_sides(graph, groups)

    def needs_host(self, graph: Graph, groups: Sequence[Group]) -> bool:
        return sides.needs_host(graph, groups)

    def families(self, operands: Operands, techniques: Set[Technique]) -> Iterable[KernelFamily[Any]]:
        from tensorkiln.selection.gpu import gpu_family

        return [gpu_family(operands, self.target)]

    def finish_function(self, function: Function) -> Function:
        from tensorkiln.kernel.threads import for_threads

        return for_threads(function)

    def print_function(self, function: Function, family: str) -> CFunction:
        from tensorkiln.codegen.gpu.functions import device_function

        return device_function(function, family)

    def check_kernel(self, group: Group, kernel: CompiledKernel) -> None:
        for routine in kernel.routines:
            check_arguments(group, self.argument_bytes, len(routine.reads) + 1, len(routine.sizes))

    @property
    def prelude(self) -> str:
        return device_prelude(self.target.device)

    def library_code(self, tiers: Sequence[Tier], units: TranslationUnits, layout: bytes) -> LibraryCode:
        (tier,), name = tiers, units.name
        codes = self.codes(units.prelude, [*tier.functions.values()], units.compilers.progress)
        tables = c_source("device_plan.h", name) + print_device_tables(tier, name, layout, codes)
        host = tier.target.host_tier
        host_units = TranslationUnits(prelude(host), units.options, units.compilers)
        kernels = host_units.finish(Tier(host, tier.plan, qualified(tier.host_functions, name, host)))
        return LibraryCode({tier.target: kernels}, c_source(f"{self.target.device}.c", name), tables)

    @abstractmethod
    def codes(self, prelude: str, functions: Sequence[str], progress: Progress) -> list[Code]:
        """The kernels in each form that a driver may take, from the most preferred."""


class OpenClBackend(GpuBackend):
    techniques = frozenset(Technique) - CPU_ONLY - {Technique.INTEGER_LAYERS}
    header_marks = ("OPENCL",)
    argument_bytes = 1024  # A Mali takes no more.

    def codes(self, prelude: str, functions: Sequence[str], progress: Progress) -> list[Code]:
        return [Code(["\n".join([prelude, *functions]).encode()])]


class CudaBackend(GpuBackend):
    techniques = frozenset(Technique) - CPU_ONLY
    header_marks = ("CUDA",)
    argument_bytes = 4096

    def families(self, operands: Operands, techniques: Set[Technique]) -> Iterator[KernelFamily[Any]]:
        yield from super().families(operands, techniques)
        if operands.group.provider == CUTLASS:
            from tensorkiln.selection.cutlass import cutlass_family

            yield cutlass_family(operands, self.target)

    def codes(self, prelude: str, functions: Sequence[str], progress: Progress) -> list[Code]:
        """A module for each kernel, so that the cache serves every kernel that another model shares."""
        with progress.phase("compile CUDA"):
            report = partial(progress.report, "compile CUDA", total=len(functions))
            kernels = nvrtc.compile_all(
                [cuda_module(prelude, text) for text in functions], self.target, usable_cpus(), report
            )
        machine_code, text, release = [], [], nvrtc.major_release()
        for number, architecture in reversed(list(enumerate(self.target.architectures))):
            compiled = [each[number] for each in kernels]
            if architecture not in self.target.ptx_only:
                machine_code.append(Code([each.cubin for each in compiled], architecture, release, is_text=False))
            text.append(Code([each.ptx for each in compiled], architecture, release))
            progress.artifact(f"kernels.sm_{architecture}.ptx", partial(_listing, compiled))
        return machine_code + text


def _listing(kernels: Sequence[nvrtc.Compiled]) -> str:
    """Each module, after what ptxas says of it."""
    return "\n".join(textwrap.indent(each.report, "// ") + each.ptx.decode() for each in kernels)
