"""A fused group to a kernel: list the ways to compute it, take one, and lower it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorkiln.core.symbolic import Size
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.fusion.group import Group
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.lowering import Kernel, lower
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.statements import Buffer
from tensorkiln.kernel.threads import for_threads
from tensorkiln.schedules.family import KernelFamily
from tensorkiln.selection.cpu import cpu_families
from tensorkiln.selection.gpu import gpu_family
from tensorkiln.selection.operands import Operands


class Candidate(NamedTuple):
    family: KernelFamily[Any]
    config: Hashable
    cycles: float

    @property
    def label(self) -> str:
        """Names the candidate among those of its group, in every process."""
        return self.family.describe(self.config)


@dataclass(frozen=True)
class ScheduledKernel:
    candidate: Candidate
    kernel: Kernel
    input_numbers: Mapping[Buffer, int]
    """Which of the group's inputs each argument is."""
    margin: Size = 0
    """It does nothing at the sizes where this is negative."""


def candidates(operands: Operands, target: Target, techniques: Set[Technique]) -> list[Candidate]:
    found = [gpu_family(operands, target)] if target.device else cpu_families(operands, target, techniques)
    return [Candidate(family, config, family.cycles(config)) for family in found for config in family.configs()]


def schedule_group(
    group: Group, target: Target, techniques: Set[Technique], label: str | None, layouts: Mapping[int, Layout]
) -> list[ScheduledKernel]:
    """With the candidate that has this label if there is one, else the cheapest. `layouts` are for constant inputs.

    At any sizes, exactly one of the kernels does the work.
    """
    operands = Operands(group)
    options = candidates(operands, target, techniques)
    labelled = [option for option in options if option.label == label] if label else []
    candidate = min(labelled or options, key=lambda option: option.cycles)
    tensors = [operands.tensors[value] for value in group.inputs]

    def lowered(margin: Size, schedule: Schedule) -> ScheduledKernel:
        for tensor, layout in schedule.layouts.items():
            lanes = target.panel_bytes // tensor.dtype.bytes
            if lanes and tensor.is_constant and layout.panel_axis is not None and layout.panel_width % lanes:
                schedule.layouts[tensor] = replace(layout, panel_width=lanes)
        for number, layout in layouts.items():
            schedule.store_as(tensors[number], layout)
        kernel = lower(schedule)
        if target.device:
            kernel = replace(kernel, functions=tuple(map(for_threads, kernel.functions)))
        numbers = {buffer: tensors.index(tensor) for buffer, tensor in kernel.arguments.items()}
        return ScheduledKernel(candidate, kernel, numbers, margin)

    usual, specialization = (
        candidate.family.schedule(candidate.config),
        candidate.family.specialization(candidate.config),
    )
    return (
        [lowered(-1 - specialization.margin, usual), lowered(*specialization)]
        if specialization
        else [lowered(0, usual)]
    )
