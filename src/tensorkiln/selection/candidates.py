"""A fused group to a kernel: list the ways to compute it, take one, and lower it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from tensorkiln.core.symbolic import Size
from tensorkiln.core.verifying import blaming, is_verifying
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.lowering import Kernel, lower
from tensorkiln.kernel.schedule import Schedule, ScheduleError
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


def candidates_of(families: Iterable[KernelFamily[Any]]) -> Iterator[Candidate]:
    return (Candidate(family, config, family.cycles(config)) for family in families for config in family.configs())


def schedule_group(
    operands: Operands,
    options: Sequence[Candidate],
    last_resort: Iterable[Candidate],
    label: str | None,
    layouts: Mapping[int, Layout],
    finish: Callable[[Function], Function],
) -> list[ScheduledKernel]:
    """With the candidate that has this label if there is one, else the cheapest. `layouts` are for constant inputs.

    One that cannot be scheduled gives way to the next. That is a fault of its family, so the verifier reports it.
    """
    preferred = sorted(
        options, key=lambda x: (label is not None and x.label != label, not x.family.is_preferred, x.cycles)
    )
    failures: list[tuple[Candidate, ScheduleError]] = []
    for candidate in chain(preferred, last_resort):
        try:
            kernels = _schedule(operands, candidate, layouts, finish)
        except ScheduleError as error:
            failures.append((candidate, error))
            continue
        if failures and is_verifying():
            raise AssertionError(f"{failures[0][0].label} gave way to {candidate.label}: {failures[0][1]}")
        return kernels
    raise failures[0][1]


def _schedule(
    operands: Operands, candidate: Candidate, layouts: Mapping[int, Layout], finish: Callable[[Function], Function]
) -> list[ScheduledKernel]:
    """At any sizes, exactly one of the kernels does the work."""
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
