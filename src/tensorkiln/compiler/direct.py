"""A small graph as one plain C function: the pipeline without the runtime."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tensorkiln.codegen.cpu.direct import print_direct
from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize, outside_files
from tensorkiln.core.errors import ModelError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import host
from tensorkiln.frontend.source import Source
from tensorkiln.plan.planner import make_plan
from tensorkiln.runtime.manifest import NAME_PATTERN


def compile_direct(source: Source, symbol: str) -> tuple[str, str, list[Path]]:
    """The declarations, the definitions, and the users' own files that those need."""
    if not NAME_PATTERN.fullmatch(symbol):
        raise ModelError(f"the symbol {symbol!r} must be at most 200 ASCII letters, digits and _, with no digit first")
    options = Options()
    optimized = optimize(source, options, Progress())
    # There is no weight pool here, from which a shared kernel would read its scalars.
    groups = [replace(group, general=None, bindings={}) for group in optimized.groups]
    compiled = KernelCompiler(backend_for(host()), options.techniques, {}).compile(groups)
    routines = {routine.symbol: f"static {routine.source}" for each in compiled for routine in each.kernel.routines}
    header, function = print_direct(make_plan(optimized.graph, compiled, in_place=True).plan, symbol)
    return header, "\n".join([prelude(), *routines.values(), function]), outside_files(optimized.groups)
