"""Runs a timed build, and puts each kernel's time beside its work and its ceiling."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.core.progress import Progress
from tensorkiln.fusion.group import Group
from tensorkiln.graph.types import Dimensions
from tensorkiln.plan.planner import Planned
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.support.system import system
from tensorkiln.support.timing import repeat
from tensorkiln.tools.kernels import kernel_names
from tensorkiln.tools.profile.ceilings import Ceilings
from tensorkiln.tools.profile.timeline import TimedModel, Timeline
from tensorkiln.tools.profile.verdict import Timing, Verdict, judge
from tensorkiln.tools.profile.work import Work, count_work
from tensorkiln.tools.samples import tensors_of

_NOTABLE_STARVED_SHARE = 0.1


@dataclass(frozen=True)
class KernelProfile:
    name: str
    nodes: tuple[str, ...]
    steps: tuple[int, ...]
    calls: int
    """How many times a run calls it. The work and the times are those of all the calls."""
    work: Work
    timing: Timing
    verdict: Verdict

    @property
    def saving_seconds(self) -> float:
        return max(self.timing.seconds - self.verdict.ceiling_seconds, 0.0)

    def per_second(self, amount: float) -> float:
        """A kernel with an empty result takes no time."""
        return amount / self.timing.seconds if self.timing.seconds else 0.0


@dataclass(frozen=True)
class ArenaBlock:
    offset: int
    bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Profile:
    model: str
    inputs: tuple[Tensor, ...]
    threads: int
    runs: int
    ceilings: Ceilings
    kernels: tuple[KernelProfile, ...]
    """The one with the most to save comes first."""
    timeline: Timeline
    """The run of median length."""
    arena: tuple[ArenaBlock, ...]
    control_seconds: float
    """Between the kernels: branching, looping, and copying what a loop carries and collects."""
    starved_share: float = 0.0
    """Of the threads' time: how long they were ready to run but had no CPU."""

    @property
    def seconds(self) -> float:
        return self.control_seconds + sum(kernel.timing.seconds for kernel in self.kernels)

    @property
    def warning(self) -> str | None:
        """Why the figures should not be trusted. It goes into each report, since those are read later and elsewhere."""
        if self.starved_share <= _NOTABLE_STARVED_SHARE:
            return None
        advice = "The verdicts need an idle machine, or fewer --threads."
        return f"the threads waited for a CPU {self.starved_share:.0%} of the time. {advice}"

    @property
    def arena_bytes(self) -> int:
        return max((block.offset + block.bytes for block in self.arena), default=0)


def profile(
    compilation: Compilation,
    feed: Mapping[str, Array],
    threads: int,
    ceilings: Ceilings,
    seconds: float,
    progress: Progress,
) -> Profile:
    """`compilation` must have been built with `timed`."""
    with progress.phase("measure the model"), TimedModel(compilation, feed, threads) as model:
        start, queued = time.perf_counter(), system.seconds_queued()
        timelines = repeat(model.run, seconds)
        starved_share = (system.seconds_queued() - queued) / threads / (time.perf_counter() - start)
    return replace(analyse(compilation, feed, model.dimensions, timelines, ceilings), starved_share=starved_share)


def analyse(
    compilation: Compilation,
    feed: Mapping[str, Array],
    sizes: Mapping[str, int],
    timelines: Sequence[Timeline],
    ceilings: Ceilings,
) -> Profile:
    """`sizes` has the value of each dimension in these runs."""
    planned, graph = compilation.planned, compilation.optimized.graph
    dimensions = Dimensions({symbol: sizes[symbol.name] for symbol in planned.symbols})
    steps = steps_by_group(planned)
    works = {group: work_of(planned, numbers[-1], dimensions) for group, numbers in steps.items()}
    arena = _arena(planned, sizes, dimensions)
    model_bytes = (
        sum(work.weight_bytes for work in works.values())
        + sum(dimensions.size(value.type.bytes) for value in (*graph.inputs.values(), *graph.outputs.values()))
        + max((block.offset + block.bytes for block in arena), default=0)
    )

    calls = {group: int(timelines[0].calls[numbers[-1]]) for group, numbers in steps.items()}
    # Between two passes of a loop, only the loop's own kernels can push its weights out of the caches.
    loop_bytes = min(sum(work.bytes for group, work in works.items() if calls[group] > 1), model_bytes)

    threads = len(timelines[0].starts)
    elapsed = np.array([timeline.step_seconds for timeline in timelines])
    busy = np.array([timeline.busy_seconds for timeline in timelines]) / threads
    names, kernels = kernel_names(compilation.optimized.groups), []
    for group, numbers in steps.items():
        seconds, busy_seconds = (float(np.median(times[:, numbers].sum(axis=1))) for times in (elapsed, busy))
        idle_share = max(1 - busy_seconds / seconds, 0.0) if seconds and threads > 1 else 0.0
        count, timing = calls[group], Timing(seconds, idle_share, len(numbers))
        verdict = judge(works[group], timing, ceilings, loop_bytes if count > 1 else model_bytes, count)
        work = works[group].repeated(count)
        kernels.append(KernelProfile(names[group], group.origins, tuple(numbers), count, work, timing, verdict))
    return Profile(
        model=compilation.bundle.manifest.name,
        inputs=tensors_of(feed),
        threads=threads,
        runs=len(timelines),
        ceilings=ceilings,
        kernels=tuple(sorted(kernels, key=lambda kernel: -kernel.saving_seconds)),
        timeline=timelines[np.argsort(elapsed.sum(axis=1))[len(timelines) // 2]],
        arena=arena,
        control_seconds=float(np.median([timeline.control_seconds.sum() for timeline in timelines])),
    )


def steps_by_group(planned: Planned) -> dict[Group, list[int]]:
    steps: dict[Group, list[int]] = {}
    for number, compiled in enumerate(planned.step_groups):
        steps.setdefault(compiled.group, []).append(number)
    return steps


def work_of(planned: Planned, last_step: int, dimensions: Dimensions) -> Work:
    *read, written = planned.plan.steps[last_step].buffers
    return count_work(planned.step_groups[last_step], dimensions, in_place=written in read)


def _arena(planned: Planned, sizes: Mapping[str, int], dimensions: Dimensions) -> tuple[ArenaBlock, ...]:
    plan = planned.plan
    slots = plan.sizes.evaluate([sizes[symbol.name] for symbol in planned.symbols])
    # The flag of a run-time check lives beyond the last step, and a last loop or branch may have no steps of its own.
    end = len(plan.steps) - 1
    return tuple(
        ArenaBlock(slots[slot], dimensions.size(block.bytes), min(block.first_step, end), min(block.last_step, end))
        for block, slot in planned.allocations.items()
        if plan.steps
    )
