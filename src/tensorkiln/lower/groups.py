"""Fused groups to kernels. Groups that differ only in their tensors share one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.lowering import Kernel, lower
from tensorkiln.kernel.statements import Buffer
from tensorkiln.lower.operands import Operands, is_literal
from tensorkiln.lower.problems import problems
from tensorkiln.ops.group import Group


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    family: str
    config: Hashable
    kernel: Kernel
    input_numbers: Mapping[Buffer, int]
    """Which of a group's inputs each argument is."""
    arithmetic_share: float


@dataclass(frozen=True)
class LoweredGroup:
    group: Group
    scheduled: ScheduledKernel

    @property
    def arguments(self) -> dict[Buffer, Value]:
        inputs = self.group.inputs
        return {buffer: inputs[number] for buffer, number in self.scheduled.input_numbers.items()}


def lower_groups(groups: Sequence[Group], target: Target, techniques: Set[Technique]) -> list[LoweredGroup]:
    kernels: dict[Hashable, ScheduledKernel] = {}
    lowered = []
    for group in groups:
        if (key := _signature(group)) not in kernels:
            kernels[key] = _schedule(group, target, techniques)
        lowered.append(LoweredGroup(group, kernels[key]))
    return lowered


def _signature(group: Group) -> Hashable:
    numbers = {value: number for number, value in enumerate((*group.inputs, *group.members))}
    inputs = tuple((x.type, x.op if is_literal(x) else x.data is None) for x in group.inputs)
    members = tuple((x.op, x in group.epilogue, *map(numbers.__getitem__, x.operands)) for x in group.members)
    return inputs, members


def _schedule(group: Group, target: Target, techniques: Set[Technique]) -> ScheduledKernel:
    operands = Operands(group)
    choices = ((problem, config) for problem in problems(operands, target, techniques) for config in problem.configs())
    problem, config = min(choices, key=lambda choice: choice[0].cycles(choice[1]))
    kernel = lower(problem.schedule(config))
    numbers = {operands.tensors[value]: number for number, value in enumerate(group.inputs)}
    input_numbers = {buffer: numbers[tensor] for buffer, tensor in kernel.arguments.items()}
    return ScheduledKernel(problem.family, config, kernel, input_numbers, problem.arithmetic_share(config))
