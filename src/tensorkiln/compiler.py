"""The whole pipeline, from a source model to a bundle."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorkiln.assemble import assemble
from tensorkiln.codegen.text import prelude
from tensorkiln.core.dim import Dim
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import Target, find_target
from tensorkiln.core.techniques import CHANGE_ROUNDING, Technique
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.source import ModelPass, Source, default_name, import_model
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.kernels import KernelCompiler
from tensorkiln.ops.custom import External
from tensorkiln.ops.group import Group, format_groups
from tensorkiln.ops.state import StatePair, declare_state
from tensorkiln.passes.fusion import fuse
from tensorkiln.passes.pipeline import graph_passes
from tensorkiln.plan.planner import Planned, make_plan
from tensorkiln.records import recorded_choices
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import Model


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
    without: frozenset[Technique] = frozenset()
    timed: bool = False
    """Build the library with a timer around each step."""
    incremental: bool = False
    """Give each function a file of its own: slower at first, but a later build compiles only what has changed."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """The label of a candidate to use, by group key. These overrule the records."""

    @property
    def techniques(self) -> frozenset[Technique]:
        return frozenset(Technique) - self.without - (CHANGE_ROUNDING if self.strict_math else frozenset())


@dataclass(frozen=True)
class Optimized:
    graph: Graph
    groups: list[Group]
    near_misses: list[NearMiss]
    state: list[StatePair]


@dataclass(frozen=True)
class Compilation:
    """A bundle, with what the tools need to explain it."""

    target: Target
    optimized: Optimized
    planned: Planned
    bundle: Bundle


def optimize(source: Source, options: Options, progress: Progress) -> Optimized:
    with progress.phase("import"):
        graph = import_model(
            source, options.shapes, options.constants, options.outputs, options.operators, options.passes
        )
        state = [] if options.state is None else declare_state(graph, options.state)
        progress.artifact("imported.txt", lambda: format_graph(graph))
    with progress.phase("optimise"):
        near_misses = []
        for step in graph_passes(options.techniques, options.weights):
            near_misses += step.run(graph)
            progress.artifact(f"{step.name}.txt", lambda: format_graph(graph))
        groups, unfused = fuse(graph, bands=Technique.BAND_FUSION in options.techniques)
        progress.artifact("fusion.txt", lambda: format_groups(graph, groups))
    return Optimized(graph, groups, near_misses + unfused, state)


def compile_model(source: Source, options: Options, progress: Progress | None = None) -> Compilation:
    progress = progress or Progress()
    recorded = recorded_choices(options.records, find_target(options.target), options.strict_math)
    optimized = optimize(source, options, progress)
    name = default_name(source) if options.name is None else options.name
    return compile_optimized(optimized, name, replace(options, choices={**recorded, **options.choices}), progress)


def compile_optimized(optimized: Optimized, name: str, options: Options, progress: Progress) -> Compilation:
    """Reads no records and leaves `optimized` as it is, so that it can be compiled again with other choices."""
    target = find_target(options.target)
    with progress.phase("schedule"):
        kernels = KernelCompiler(target, options.techniques, options.choices)
        compiled = kernels.compile(optimized.groups)
        texts = {routine.symbol: routine.source for each in compiled for routine in each.kernel.routines}
        progress.artifact("loops.txt", lambda: kernels.loop_nests(compiled))
        progress.artifact("kernels.c", lambda: "\n".join([prelude(), *texts.values()]))
    with progress.phase("plan"):
        planned = make_plan(optimized.graph, compiled, Technique.IN_PLACE in options.techniques, optimized.state)
    bundle = assemble(
        planned.plan,
        prelude(),
        texts,
        name,
        target,
        progress,
        options.timed,
        options.incremental,
        outside_files(optimized.groups),
    )
    return Compilation(target, optimized, planned, bundle)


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
) -> Model:
    """Compile a model and open the result.

    The source is a path, `hf:ORG/REPO/FILE`, bytes, an ONNX ModelProto, a PyTorch ExportedProgram or a bound operator.

    Args:
        shapes: Input shapes by name. A size is an int, a name or a `Dim`. The default is what the model declares.
        constants: Inputs to fix at compile time.
        outputs: The names of the values to keep. The default is the model's outputs.
        name: The prefix of the C symbols. The default comes from the file's name.
        target: The CPU to build for. `host` is this one alone.
        threads: How many threads a run uses. The default is the CPUs that the process may use.
        strict_math: Leave out the rewrites that hold only in exact arithmetic, such as Winograd convolution.
        records: A file that `tensorkiln tune` wrote. The default is the one that it writes by default.
        state: For an input such as a key-value cache, the output that takes its place in the next call.
        operators: Those made with `tensorkiln.lang`, by `domain::name` or by the name of a built-in to replace.
        passes: Functions from ModelProto to ModelProto, which are applied in order before the import.
        weights: `float16`, `int8` or `int4`, to store the large weights in that type.
    """
    options = Options(shapes, constants, outputs, name, target, strict_math, records, state, operators, passes, weights)
    return Model(build(source, options), threads)
