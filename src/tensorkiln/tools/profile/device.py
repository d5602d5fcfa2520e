"""A profile on a GPU: each kernel's time by the device's events, beside its work. There are no ceilings to judge by."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import numpy as np

from tensorkiln.compiler.partitions import partitions_of
from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.core.progress import Progress
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions
from tensorkiln.plan.plan import Verb
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.support.timing import repeat, timed
from tensorkiln.tools.kernels import kernel_names
from tensorkiln.tools.profile.measure import steps_by_group, work_of
from tensorkiln.tools.profile.timeline import TimedModel, Timeline
from tensorkiln.tools.profile.trace import span, trace
from tensorkiln.tools.profile.work import Work
from tensorkiln.tools.samples import tensors_of

_DIRECTIONS = {True: "to the GPU", False: "to the CPU"}
"""By whether the source is on the host."""


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    nodes: tuple[str, ...]
    steps: tuple[int, ...]
    work: Work
    seconds: float

    def per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0

    def to_json(self) -> dict[str, Any]:
        work = {"flops": self.work.flops, "executed_flops": self.work.executed_flops, "bytes": self.work.bytes}
        return {"name": self.name, "nodes": self.nodes, "seconds": self.seconds, **work}


@dataclass(frozen=True)
class PartitionTime:
    provider: str
    nodes: tuple[str, ...]
    seconds: float
    action: int | None
    """The number of the one that runs it, if it is a subgraph."""


@dataclass(frozen=True)
class Transfer:
    action: int
    direction: str
    calls: int
    bytes: int
    """Of one call. The time is that of all."""
    seconds: float


@dataclass(frozen=True)
class DeviceProfile:
    model: str
    inputs: tuple[Tensor, ...]
    device: str
    run_seconds: float
    """By the host's clock, so with the copies and the gaps between kernels."""
    arena_bytes: int
    kernels: tuple[DeviceKernel, ...]
    """The slowest comes first."""
    timeline: Timeline
    """The run of median length."""
    partitions: tuple[PartitionTime, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    """Those between partitions, and not the copies of the model's own inputs and outputs."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "inputs": [tensor.to_json() for tensor in self.inputs],
            "device": self.device,
            "seconds": self.seconds,
            "run_seconds": self.run_seconds,
            "arena_bytes": self.arena_bytes,
            "kernels": [kernel.to_json() for kernel in self.kernels],
            "partitions": [*map(asdict, self.partitions)],
            "transfers": [*map(asdict, self.transfers)],
        }

    def to_trace(self) -> dict[str, Any]:
        (starts,), (ends,) = self.timeline.starts, self.timeline.ends
        steps = {step: kernel for kernel in self.kernels for step in kernel.steps if self.timeline.calls[step]}
        spans = [
            span(kernel.name, "kernel", 0, starts[n], ends[n] - starts[n], kernel.to_json())
            for n, kernel in sorted(steps.items())
        ]
        others = [(each.action, each.provider, "subgraph", asdict(each)) for each in self.partitions]
        others += [(each.action, each.direction, "transfer", asdict(each)) for each in self.transfers]
        for n, name, kind, facts in others:
            if n is not None and (actions := self.timeline.actions):
                spans.append(span(name, kind, 0, actions.starts[0, n], actions.step_seconds[n], facts))
        return trace(self.model, [self.device], spans)


def profile_on_device(
    compilation: Compilation, feed: Mapping[str, Array], seconds: float, progress: Progress, threads: int = 1
) -> DeviceProfile:
    """`compilation` must have been built with `timed`."""
    with progress.phase("measure the model"), TimedModel(compilation, feed, threads) as model:
        runs, device = repeat(lambda: timed(model.run), seconds), model.device_name
    planned, names = compilation.planned, kernel_names(compilation.optimized.groups)
    dimensions = Dimensions({symbol: model.dimensions[symbol.name] for symbol in planned.symbols})
    busy = np.array([timeline.busy_seconds for timeline, _ in runs])
    middle = runs[np.argsort(busy.sum(axis=1))[len(runs) // 2]][0]
    kernels = {
        group.output: DeviceKernel(
            names[group],
            group.origins,
            tuple(steps),
            work_of(planned, steps[-1], dimensions).repeated(max(int(middle.calls[steps[-1]]), 1)),
            float(np.median(busy[:, steps].sum(axis=1))),
        )
        for group, steps in steps_by_group(planned).items()
    }
    action_seconds = np.median([timeline.actions.step_seconds for timeline, _ in runs if timeline.actions], axis=0)
    slots = planned.plan.sizes.evaluate([*model.dimensions.values()])
    return DeviceProfile(
        model=compilation.bundle.manifest.name,
        inputs=tensors_of(feed),
        device=device,
        run_seconds=median(took for _, took in runs),
        arena_bytes=slots[planned.plan.arena_bytes],
        kernels=tuple(sorted(kernels.values(), key=lambda kernel: -kernel.seconds)),
        timeline=middle,
        partitions=tuple(_partition_times(compilation, kernels, action_seconds)),
        transfers=tuple(
            Transfer(n, _DIRECTIONS[action.source.on_host], calls, slots[action.a], float(action_seconds[n]))
            for n, action in enumerate(planned.plan.actions)
            if action.is_transfer and middle.actions and (calls := int(middle.actions.calls[n]))
        ),
    )


def _partition_times(
    compilation: Compilation, kernels: Mapping[Value, DeviceKernel], action_seconds: Array
) -> Iterator[PartitionTime]:
    planned, optimized = compilation.planned, compilation.optimized
    actions = {planned.subgraphs[x.a].node: n for n, x in enumerate(planned.plan.actions) if x.verb == Verb.OFFLOAD}
    for partition in partitions_of(optimized.graph, optimized.groups, compilation.target.device):
        action, own = actions.get(partition.values[0]), (kernels[x].seconds for x in partition.values if x in kernels)
        seconds = sum(own) if action is None else float(action_seconds[action])
        yield PartitionTime(partition.provider, partition.nodes, seconds, action)
