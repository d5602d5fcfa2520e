"""A profile on a GPU: each kernel's time by the device's events, beside its work. There are no ceilings to judge by."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.core.progress import Progress
from tensorkiln.graph.types import Dimensions
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.support.timing import repeat, timed
from tensorkiln.tools.kernels import kernel_names
from tensorkiln.tools.profile.measure import steps_by_group, work_of
from tensorkiln.tools.profile.timeline import TimedModel, Timeline
from tensorkiln.tools.profile.trace import span, trace
from tensorkiln.tools.profile.work import Work
from tensorkiln.tools.samples import tensors_of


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
        }

    def to_trace(self) -> dict[str, Any]:
        (starts,), (ends,) = self.timeline.starts, self.timeline.ends
        steps = {step: kernel for kernel in self.kernels for step in kernel.steps if self.timeline.calls[step]}
        spans = [
            span(kernel.name, "kernel", 0, starts[n], ends[n] - starts[n], kernel.to_json())
            for n, kernel in sorted(steps.items())
        ]
        return trace(self.model, [self.device], spans)


def profile_on_device(
    compilation: Compilation, feed: Mapping[str, Array], seconds: float, progress: Progress
) -> DeviceProfile:
    """`compilation` must have been built with `timed`."""
    with progress.phase("measure the model"), TimedModel(compilation, feed, 1) as model:
        runs, device = repeat(lambda: timed(model.run), seconds), model.device_name
    planned, names = compilation.planned, kernel_names(compilation.optimized.groups)
    dimensions = Dimensions({symbol: model.dimensions[symbol.name] for symbol in planned.symbols})
    busy = np.array([timeline.busy_seconds for timeline, _ in runs])
    kernels = [
        DeviceKernel(
            names[group],
            group.origins,
            tuple(steps),
            work_of(planned, steps[-1], dimensions),
            float(np.median(busy[:, steps].sum(axis=1))),
        )
        for group, steps in steps_by_group(planned).items()
    ]
    return DeviceProfile(
        model=compilation.bundle.manifest.name,
        inputs=tensors_of(feed),
        device=device,
        run_seconds=median(took for _, took in runs),
        arena_bytes=planned.plan.sizes.evaluate([*model.dimensions.values()])[planned.plan.arena_bytes],
        kernels=tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)),
        timeline=runs[np.argsort(busy.sum(axis=1))[len(runs) // 2]][0],
    )
