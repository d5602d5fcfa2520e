"""The whole pipeline, from a source model to a bundle."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.bundling import assemble
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.providers import providers_for
from tensorkiln.compiler.providers.provider import Provider
from tensorkiln.compiler.records import recorded_choices
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.dtypes import F32
from tensorkiln.core.progress import Progress
from tensorkiln.core.symbolic import highest
from tensorkiln.core.target import Target, find_target
from tensorkiln.core.techniques import Technique
from tensorkiln.frontend.protocol import Frontend
from tensorkiln.frontend.source import Source, default_name, frontend_for, import_model
from tensorkiln.fusion.fusing import fuse
from tensorkiln.fusion.group import Group, format_groups
from tensorkiln.fusion.sharing import share_kernels
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.rewrite import NearMiss, RewriteLog
from tensorkiln.graph.verify import verifying_after
from tensorkiln.ops.primitives.custom import External
from tensorkiln.ops.primitives.state import StatePair
from tensorkiln.passes.growing import grow_in_place
from tensorkiln.passes.pipeline import graph_passes
from tensorkiln.passes.state import declare_state
from tensorkiln.plan.halving import widening_groups
from tensorkiln.plan.kernels import CompiledGroup
from tensorkiln.plan.planner import Planned, make_plan
from tensorkiln.plan.printer import format_plan
from tensorkiln.plan.weights import WeightPool
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.support.system import system
from tensorkiln.toolchain.build import Compilers

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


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
    backend = backend_for(find_target(options.target))
    backend.check_options(options)
    providers = providers_for(options)
    with progress.phase("import"):
        graph, near_misses = _import(source, options, providers)
        with verifying_after("import", graph):
            state = declare_state(graph, options.state)
        progress.artifact("imported.txt", lambda: format_graph(graph))
    with progress.phase("optimise"):
        log = RewriteLog(options.rewrite_budget)
        passes = graph_passes(options.techniques, options.weights, options.precision, backend.target.lanes(F32))
        for each in (*passes, *backend.precision_passes(options)):
            with progress.piece("pass", each.name) as facts:
                near_misses += each.run(graph, log)
                facts["nodes"] = graph.node_count
            progress.artifact(f"{each.name}.txt", lambda: format_graph(graph))
        progress.artifact("rewrites.txt", lambda: str(log))
        with verifying_after("legalize", graph):
            backend.legalize(graph)
            if Technique.IN_PLACE in options.techniques:
                grow_in_place(graph)
        with progress.piece("pass", "fusion") as facts, verifying_after("fusion", graph):
            cache_bytes = backend.target.l2_bytes * (Technique.LAYER_CHAINS in options.techniques)
            groups, unfused = fuse(
                graph, Technique.BAND_FUSION in options.techniques, cache_bytes, backend.integer_bands
            )
            groups = share_kernels(backend.split_groups(groups), graph.unknowns)
            facts.update(nodes=graph.node_count, groups=len(groups))
        placed, left_out = backend.choose_sides(graph, groups)
        for provider in providers:
            placed, declined = provider.take_groups(placed)
            left_out += declined
        progress.artifact("fusion.txt", lambda: format_groups(graph, placed))
    return Optimized(graph, list(placed), near_misses + unfused + left_out, state)


def _import(source: Source, options: Options, providers: Sequence[Provider]) -> tuple[Graph, list[NearMiss]]:
    def load(frontend: Frontend) -> Graph:
        return import_model(
            frontend,
            options.shapes,
            options.constants,
            options.outputs,
            options.operators,
            pixels=options.pixels,
            strict_math=options.strict_math,
            signature=options.signature,
            fixes_batch=find_target(options.target).is_bare_metal,
        )

    frontend, near_misses = frontend_for(source), []
    frontend.run_passes(options.passes)
    for provider in providers:
        frontend, left_out = provider.take_subgraphs(frontend, load)
        near_misses += left_out
    return load(frontend), near_misses


@contextmanager
def collecting_rarely() -> Iterator[None]:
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


@collecting_rarely()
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
    lead = find_target(options.target)
    with Compilers(usable_cpus(), progress) as compilers:
        backend = backend_for(lead)
        units = TranslationUnits(
            backend.prelude, replace(options.in_possible_form(), name=name), compilers, outside_files(optimized.groups)
        )
        backend.start(units, {})
        with progress.phase("schedule"):
            setup = widening_groups() if backend.stores_halves(options) else []
            compiled = _schedule([*optimized.groups, *setup], options, recorded or {}, units)
        with progress.phase("plan"):
            graph, weights, in_place = optimized.graph, WeightPool(), Technique.IN_PLACE in options.techniques
            least_memory, is_split = lead.is_bare_metal, backend.needs_host(graph, optimized.groups)
            planned = {
                target: make_plan(graph, groups, in_place, optimized.state, weights, setup, least_memory, is_split)
                for target, groups in compiled.items()
            }
            progress.artifact("plan.txt", lambda: format_plan(planned[lead]))
        tiers = [_tier(each, planned[each], compiled[each]) for each in options.tiers if each in planned]
        return Compilation(lead, optimized, planned[lead], assemble(tiers, units))


def _schedule(
    groups: Sequence[Group], options: Options, recorded: Mapping[str, Mapping[str, str]], units: TranslationUnits
) -> dict[Target, list[CompiledGroup]]:
    """For the lead tier, and then for each other tier that would differ from those before it."""
    lead, progress = find_target(options.target), units.compilers.progress

    def compiler_for(target: Target, choices: Mapping[str, str]) -> KernelCompiler:
        backend = backend_for(target)
        return KernelCompiler(
            backend, options.techniques, choices, progress, lambda x: backend.start(units, _functions([x]))
        )

    kernels = compiler_for(lead, {**recorded.get(lead.tier, {}), **options.choices})
    leading = kernels.compile([group for group in groups if not group.on_host])
    progress.artifact("loops.txt", lambda: kernels.loop_nests(leading))
    progress.artifact("kernels.c", lambda: "\n".join([units.prelude, *_functions(leading).values()]))
    host = KernelCompiler(backend_for(lead.host_tier), options.techniques, {}, progress)
    made = {each.group.output: each for each in (*leading, *host.compile([x for x in groups if x.on_host]))}
    compiled = {lead: [made[group.output] for group in groups]}
    for target in (target for target in options.tiers if target != lead):
        other = compiler_for(target, recorded.get(target.tier, {}))
        lower = next((compiled[each] for each in reversed(compiled) if target.extends(each)), None)
        own = other.compile_like(compiled[lead]) if lower is None else other.extend(lower)
        if lower is None or _functions(own) != _functions(lower):
            compiled[target] = own
    return compiled


def _tier(target: Target, planned: Planned, compiled: Sequence[CompiledGroup]) -> Tier:
    launched = [routine for each in compiled for routine in each.kernel.routines if routine.threads]
    threads = {routine.symbol: routine.threads for routine in launched}
    shared_bytes = {routine.symbol: highest(routine.scratch_bytes) for routine in launched}
    own, hosts = (_functions([x for x in compiled if x.group.on_host == side]) for side in (False, True))
    return Tier(target, planned.plan, own, threads, shared_bytes, hosts)


def _functions(compiled: Sequence[CompiledGroup]) -> dict[str, str]:
    return {routine.symbol: routine.source for each in compiled for routine in each.kernel.routines}


def outside_files(groups: Sequence[Group]) -> list[Path]:
    """Those that define the user's C functions, each once."""
    calls = (group.output.op for group in groups)
    return list(dict.fromkeys(file for op in calls if isinstance(op, External) for file in op.files))


def build(source: Source, options: Options, progress: Progress | None = None) -> Bundle:
    bundle = compile_model(source, options, progress).bundle
    system.close_unused_mappings()
    return bundle
