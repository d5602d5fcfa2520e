"""The whole pipeline, from a source model to a bundle."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorkiln.codegen.text import device_prelude, prelude
from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.bundling import assemble
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.records import recorded_choices
from tensorkiln.compiler.translation_units import CFiles, Packaging
from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.pixels import Pixels
from tensorkiln.core.progress import Progress
from tensorkiln.core.symbolic import highest
from tensorkiln.core.target import Target, find_target, find_tiers
from tensorkiln.core.techniques import CHANGE_ROUNDING, CPU_ONLY, GPU_ONLY, PRECISIONS, Technique
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.source import ModelPass, Source, default_name, import_model
from tensorkiln.fusion.arguments import split_wide_groups
from tensorkiln.fusion.fusing import fuse
from tensorkiln.fusion.group import Group, format_groups
from tensorkiln.fusion.sharing import share_kernels
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.rewrite import NearMiss, rewrite
from tensorkiln.ops.primitives.custom import External
from tensorkiln.ops.primitives.state import StatePair, declare_state
from tensorkiln.passes.pipeline import graph_passes
from tensorkiln.passes.single_precision import round_integers_directly
from tensorkiln.plan.kernels import CompiledGroup
from tensorkiln.plan.planner import Planned, make_plan
from tensorkiln.plan.storing import widening_group
from tensorkiln.plan.weights import WeightPool
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import JustCompiled, Model
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.toolchain.build import Compilers

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@dataclass(frozen=True)
class Options:
    """The arguments of `compile`, and some that only the tools use."""

    shapes: Mapping[str, Sequence[int | str | Dim]] | None = None
    constants: Mapping[str, Any] | None = None
    outputs: Sequence[str] | None = None
    name: str | None = None
    target: str = "host"
    strict_math: bool = False
    records: str | os.PathLike[str] | None = None
    state: Mapping[str, str] | None = None
    operators: CustomOperators | None = None
    passes: Sequence[ModelPass] = ()
    weights: str | None = None
    pixels: Pixels | None = None
    emit: str = "shared"
    embed_weights: bool = False
    freestanding: bool = False
    precision: str = "float32"
    without: frozenset[Technique] = frozenset()
    timed: bool = False
    """Build the library with a timer around each step."""
    incremental: bool = False
    """Give each function a file of its own: slower at first, but a later build compiles only what has changed."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """The label of a candidate to use, by group key, in the lead tier. These overrule the records."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ModelError(f"precision must be {' or '.join(PRECISIONS)}, not {self.precision!r}")
        if self.precision == "half" and not find_target(self.target).device:
            raise UnsupportedError(f"precision half needs a target for a GPU, such as cuda, and not {self.target}")

    @property
    def tiers(self) -> tuple[Target, ...]:
        lead = find_target(self.target)
        # A timeline is read by one tier's steps. And on ARM, only an operating system can say what the CPU has.
        has_one = self.timed or (self.freestanding and lead.architecture == "aarch64")
        return (lead,) if has_one else find_tiers(self.target)

    @property
    def techniques(self) -> frozenset[Technique]:
        target = find_target(self.target)
        usable = frozenset(Technique) - (CPU_ONLY if target.device else GPU_ONLY)
        usable -= {Technique.INTEGER_LAYERS} if target.device and not target.gpu.has_warps else frozenset()
        return usable - self.without - (CHANGE_ROUNDING if self.strict_math else frozenset())


@dataclass(frozen=True)
class Optimized:
    graph: Graph
    groups: list[Group]
    near_misses: list[NearMiss]
    state: list[StatePair]


@dataclass(frozen=True)
class Compilation:
    """A bundle, with what the tools need to explain its lead tier."""

    target: Target
    optimized: Optimized
    planned: Planned
    bundle: Bundle


def optimize(source: Source, options: Options, progress: Progress) -> Optimized:
    with progress.phase("import"):
        graph = import_model(
            source,
            options.shapes,
            options.constants,
            options.outputs,
            options.operators,
            options.passes,
            options.pixels,
        )
        state = [] if options.state is None else declare_state(graph, options.state)
        progress.artifact("imported.txt", lambda: format_graph(graph))
    with progress.phase("optimise"):
        near_misses = []
        for step in graph_passes(options.techniques, options.weights, options.precision):
            with progress.piece("pass", step.name) as facts:
                near_misses += step.run(graph)
                facts["nodes"] = graph.node_count
            progress.artifact(f"{step.name}.txt", lambda: format_graph(graph))
        if find_target(options.target).device:
            from tensorkiln.selection.gpu import prepare_for_device  # A warm compile for a CPU needs no schedules.

            rewrite(graph, [round_integers_directly])
            prepare_for_device(graph)
        with progress.piece("pass", "fusion") as facts:
            groups, unfused = fuse(graph, bands=Technique.BAND_FUSION in options.techniques)
            if device := find_target(options.target).device:
                groups = split_wide_groups(groups, device)
            groups = share_kernels(groups, graph.unknowns)
            facts.update(nodes=graph.node_count, groups=len(groups))
        progress.artifact("fusion.txt", lambda: format_groups(graph, groups))
    return Optimized(graph, groups, near_misses + unfused, state)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """At Python's usual pace, the cycle collector spends a sixth of the time walking the growing graph."""
    usual, *older = gc.get_threshold()
    is_ours = 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS
    if is_ours:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(usual, *older)


@_collecting_rarely()
def compile_model(source: Source, options: Options, progress: Progress | None = None) -> Compilation:
    progress = progress or Progress()
    recorded = {each.tier: recorded_choices(options.records, each, options.strict_math) for each in options.tiers}
    optimized = optimize(source, options, progress)
    name = default_name(source) if options.name is None else options.name
    return compile_optimized(optimized, name, options, progress, recorded)


def compile_optimized(
    optimized: Optimized,
    name: str,
    options: Options,
    progress: Progress,
    recorded: Mapping[str, Mapping[str, str]] | None = None,
) -> Compilation:
    """Leaves `optimized` as it is, so that it can be compiled again with other choices. `recorded` is by tier."""
    forms = (options.emit, options.embed_weights, options.freestanding, options.timed, options.incremental)
    packaging = Packaging(name, options.target, *forms, outside_files(optimized.groups))
    lead = find_target(options.target)
    with Compilers(usable_cpus(), progress) as compilers:
        files = CFiles(_prelude(lead), packaging, compilers)
        files.start_runtime(options.tiers[0])
        with progress.phase("schedule"):
            needed = [*optimized.groups, widening_group()] if options.weights == "float16" else optimized.groups
            compiled = _schedule(needed, options, recorded or {}, files)
        with progress.phase("plan"):
            planned = _plan(optimized, compiled, options)
        tiers = [_tier(each, planned[each], compiled[each]) for each in options.tiers if each in planned]
        return Compilation(lead, optimized, planned[lead], assemble(tiers, files))


def _schedule(
    groups: Sequence[Group], options: Options, recorded: Mapping[str, Mapping[str, str]], files: CFiles
) -> dict[Target, list[CompiledGroup]]:
    """For the lead tier, and then for each other tier that would differ from those before it."""
    lead, progress = find_target(options.target), files.compilers.progress

    def compiler_for(target: Target, choices: Mapping[str, str]) -> KernelCompiler:
        return KernelCompiler(
            target, options.techniques, choices, progress, lambda x: files.add(target, _functions([x]))
        )

    kernels = compiler_for(lead, {**recorded.get(lead.tier, {}), **options.choices})
    compiled = {lead: kernels.compile(groups)}
    progress.artifact("loops.txt", lambda: kernels.loop_nests(compiled[lead]))
    progress.artifact("kernels.c", lambda: "\n".join([_prelude(lead), *_functions(compiled[lead]).values()]))
    for target in (target for target in options.tiers if target != lead):
        other = compiler_for(target, recorded.get(target.tier, {}))
        lower = next((compiled[each] for each in reversed(compiled) if target.extends(each)), None)
        own = other.compile_like(compiled[lead]) if lower is None else other.extend(lower)
        if lower is None or _functions(own) != _functions(lower):
            compiled[target] = own
    return compiled


def _plan(
    optimized: Optimized, compiled: Mapping[Target, Sequence[CompiledGroup]], options: Options
) -> dict[Target, Planned]:
    weights, in_place = WeightPool(), Technique.IN_PLACE in options.techniques
    halves = options.weights == "float16"
    return {
        target: make_plan(optimized.graph, groups, in_place, optimized.state, weights, groups[-1] if halves else None)
        for target, groups in compiled.items()
    }


def _prelude(target: Target) -> str:
    return device_prelude(target.device) if target.device else prelude()


def _tier(target: Target, planned: Planned, compiled: Sequence[CompiledGroup]) -> Tier:
    launched = [routine for each in compiled for routine in each.kernel.routines if routine.threads]
    threads = {routine.symbol: routine.threads for routine in launched}
    shared_bytes = {routine.symbol: highest(routine.scratch_bytes) for routine in launched}
    return Tier(target, planned.plan, _functions(compiled), threads, shared_bytes)


def _functions(compiled: Sequence[CompiledGroup]) -> dict[str, str]:
    return {routine.symbol: routine.source for each in compiled for routine in each.kernel.routines}


def outside_files(groups: Sequence[Group]) -> list[Path]:
    """Those that define the user's C functions, each once."""
    calls = (group.output.op for group in groups)
    return list(dict.fromkeys(file for op in calls if isinstance(op, External) for file in op.files))


def build(source: Source, options: Options, progress: Progress | None = None) -> Bundle:
    return compile_model(source, options, progress).bundle


def compile(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[int | str | Dim]] | None = None,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    name: str | None = None,
    target: str = "host",
    threads: int | None = None,
    strict_math: bool = False,
    records: str | os.PathLike[str] | None = None,
    state: Mapping[str, str] | None = None,
    operators: CustomOperators | None = None,
    passes: Sequence[ModelPass] = (),
    weights: str | None = None,
    pixels: Pixels | None = None,
    emit: str = "shared",
    embed_weights: bool = False,
    freestanding: bool = False,
    precision: str = "float32",
) -> Model:
    """Compile a model and open the result.

    The source is a path, `hf:ORG/REPO/FILE`, bytes, an ONNX ModelProto, a PyTorch ExportedProgram or a bound operator.

    Args:
        shapes: Input shapes by name. A size is an int, a name or a `Dim`. The default is what the model declares.
        constants: Inputs to fix at compile time.
        outputs: The names of the values to keep. The default is the model's outputs.
        name: The prefix of the C symbols. The default comes from the file's name.
        target: What to build for, such as `aarch64-android` or `cuda`. `host` is this CPU alone. A model for another
            machine can be saved, but not run.
        threads: How many threads a run uses. The default is the CPUs that the process may use.
        strict_math: Leave out the rewrites that hold only in exact arithmetic, such as Winograd convolution.
        records: A file that `tensorkiln tune` wrote. The default is the one that it writes by default.
        state: For an input such as a key-value cache, the output that takes its place in the next call.
        operators: Those made with `tensorkiln.lang`, by `domain::name` or by the name of a built-in to replace.
        passes: Functions from ModelProto to ModelProto, which are applied in order before the import.
        weights: `float16`, `int8` or `int4`, to store the large weights in that type.
        pixels: A `tensorkiln.images.Pixels`. The model then takes 8-bit pixels, and gives them if it makes a picture.
        emit: `shared` for a library that Python can run, `static` for an archive, or `source` for a CMake project.
        embed_weights: Put the weights in the library, instead of a file beside it.
        freestanding: Make a library that starts no threads, allocates nothing and opens no files.
        precision: `half` makes a GPU multiply float16 operands in its large products, and add them up in float32.
    """
    options = Options(
        shapes, constants, outputs, name, target, strict_math, records, state, operators, passes, weights, pixels
    )
    options = replace(options, emit=emit, embed_weights=embed_weights, freestanding=freestanding, precision=precision)
    return JustCompiled(build(source, options), threads)
