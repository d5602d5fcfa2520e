"""A fused group to a kernel: list the ways to compute it, take one, and lower it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorkiln.core.symbolic import Size
from tensorkiln.core.verifying import blaming
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.lowering import Kernel, lower
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.statements import Buffer, Function
from tensorkiln.schedules.family import KernelFamily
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


def schedule_group(
    operands: Operands,
    options: Sequence[Candidate],
    label: str | None,
    layouts: Mapping[int, Layout],
    finish: Callable[[Function], Function],
) -> list[ScheduledKernel]:
    """With the candidate that has this label if there is one, else the cheapest. `layouts` are for constant inputs.

    At any sizes, exactly one of the kernels does the work.
    """
    labelled = [option for option in options if option.label == label] if label else []
    candidate = min(labelled or options, key=lambda option: option.cycles)
    tensors = [operands.tensors[value] for value in operands.group.inputs]

    @blaming(f"scheduled as {candidate.label}")
    def lowered(margin: Size, schedule: Schedule) -> ScheduledKernel:
        for tensor, layout in schedule.layouts.items():
            lanes = candidate.family.target.panel_bytes // tensor.dtype.bytes
            if lanes and tensor.is_constant and layout.panel_axis is not None and layout.panel_width % lanes:
                schedule.layouts[tensor] = replace(layout, panel_width=lanes)
        for number, layout in layouts.items():
            schedule.store_as(tensors[number], layout)
        kernel = lower(schedule)
        kernel = replace(kernel, functions=tuple(map(finish, kernel.functions)))
        numbers = {buffer: tensors.index(tensor) for buffer, tensor in kernel.arguments.items()}
        return ScheduledKernel(candidate, kernel, numbers, margin)

    family, config, _ = candidate
    usual, special = family.schedule(config), family.specialization(config)
    return [lowered(-1 - special.margin, usual), lowered(*special)] if special else [lowered(0, usual)]
