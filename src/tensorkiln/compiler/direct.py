"""A small graph as one plain C function: the pipeline without the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorkiln.codegen.cpu.direct import print_direct
from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.backends.cpu import CpuBackend
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize, outside_files
from tensorkiln.compiler.records import recorded_choices
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import Target, find_tiers
from tensorkiln.frontend.source import Source
from tensorkiln.plan.planner import make_plan
from tensorkiln.runtime.manifest import NAME_PATTERN
from tensorkiln.toolchain import build
from tensorkiln.toolchain.link import archive
from tensorkiln.toolchain.outside import read_outside


def direct_target(name: str) -> Target:
    """A plain function cannot ask what the processor has, so a platform's name means its lowest tier."""
    target = find_tiers(name)[0]
    if not isinstance(backend_for(target), CpuBackend):
        raise UnsupportedError(f"a plain C function runs on a CPU; for {name}, give the operator to tensorkiln.compile")
    return replace(target, panel_bytes=0)


def compile_direct(source: Source, symbol: str, target: Target) -> tuple[str, str, list[Path]]:
    """The declarations, the definitions, and the users' own files that those need."""
    if not NAME_PATTERN.fullmatch(symbol):
        raise ModelError(f"the symbol {symbol!r} must be at most 200 ASCII letters, digits and _, with no digit first")
    options = Options(target=target.name)
    optimized = optimize(source, options, Progress())
    # There is no weight pool here, from which a shared kernel would read its scalars.
    groups = [replace(group, general=None, bindings={}) for group in optimized.groups]
    choices = recorded_choices(options.records, target, options.strict_math)
    compiled = KernelCompiler(backend_for(target), options.techniques, choices).compile(groups)
    routines = {routine.symbol: f"static {routine.source}" for each in compiled for routine in each.kernel.routines}
    header, function = print_direct(make_plan(optimized.graph, compiled, in_place=True).plan, symbol)
    return header, "\n".join([prelude(target), *routines.values(), function]), outside_files(optimized.groups)


def archived(source: str, file: str, target: Target, files: Sequence[Path]) -> bytes:
    """A static library of the definitions and of the users' own files."""
    with build.Compilers() as compilers:
        sources, outside = [build.Source.kernels(source, target)], read_outside(files, target)
        return build.build_library(sources, archive(file, target), target, outside, compilers)[0]
